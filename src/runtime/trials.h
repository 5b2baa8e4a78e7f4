#pragma once

#include <optional>

#include "runtime/oracle.h"

namespace pellucid {

/// Runs other programs in the place of one launch of a call: on its real inputs, and into memory of their own.
class Trials {
 public:
  /// Make it just before that launch.
  Trials(const WatchedCall& call, std::size_t launch);

  enum class Caches : std::uint8_t { Empty, Warm };
  /// The seconds of one launch. Throws DeviceError if that is past the limit.
  double time(const DeviceProgram& program, Caches caches, std::optional<double> limit = {});

  /// What is wrong with the program's results, if anything. The oracle samples a large result, so every element is also
  /// held against that of the call's own program. Call it after that has run.
  std::optional<std::string> fault_of(const DeviceProgram& program, const Oracle& oracle);

 private:
  /// With its workspaces.
  std::vector<BufferPtr> buffers_for(const DeviceProgram& program);

  const WatchedCall& call_;
  std::size_t launch_;
  std::vector<BufferPtr> buffers_;  ///< By slot: the call's own where it only reads.
  std::vector<BufferPtr> before_;   ///< For a written slot whose old contents matter, a copy of those.
};

}  // namespace pellucid
