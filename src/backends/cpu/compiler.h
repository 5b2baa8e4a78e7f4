#pragma once

#include <string>
#include <vector>

#include "pellucid/base/threads.h"
#include "pellucid/device/backend.h"

namespace pellucid::cpu {

struct InstructionSet {
  std::string target;
  std::vector<std::string> flags;
};

/// Those of this processor's architecture, best first. Each flag "-mNAME" asks for the feature of that name.
std::vector<InstructionSet> known_instruction_sets();
/// Those that this processor and its operating system have, best first.
std::vector<InstructionSet> instruction_sets();

/// What every kernel is compiled with, beside the flags of its instruction set.
std::vector<std::string> code_flags();

/// A C compiler with gcc's options, which makes a shared library of each batch.
class CCompiler final : public Renderer {
 public:
  /// `program` is a name on PATH, or a path.
  CCompiler(std::string program, InstructionSet instructions);

  [[nodiscard]] std::string name() const override { return program_; }
  [[nodiscard]] Target target() const override;
  [[nodiscard]] Verdict probe() const override;
  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] std::size_t batch_limit() const override { return 64; }
  [[nodiscard]] Binary compile(const std::string& source) const override;
  [[nodiscard]] KernelStats stats(std::string_view report, std::string_view entry) const override;

 private:
  struct Found {
    std::string path;
    std::string version;
    std::string problem;
  };
  [[nodiscard]] Found find() const;

  std::string program_;
  Target target_;
  std::vector<std::string> flags_;
  mutable ForkSafeMutex mutex_;
  mutable Found found_;
};

}  // namespace pellucid::cpu
