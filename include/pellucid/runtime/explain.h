#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/switches.h"
#include "pellucid/runtime/profile.h"

namespace pellucid {

/// A kernel at one of its stages: "kernel", "tile", "program" or "source".
struct StageText {
  std::string stage;
  std::string text;
};
std::vector<StageText> stages_of(const CompiledKernel& kernel);

/// Where what the compiler claims of a kernel differs from what its program, its launch or the toolchain shows.
std::vector<std::string> contradictions(const CompiledKernel& kernel, const ProfiledLaunch& launch);
/// The same for the claims that belong to no single kernel, against the grids that a call launched.
std::vector<std::string> contradictions(const Compiled& plan, const ProfiledCall& call);

/// The best that the device was seen to do, with kernels from the same compiler.
double measured_bandwidth(Device& device);
double measured_arithmetic_peak(Device& device, DType operands);

/// All launches of one kernel at one set of shapes. Times and estimates are their sums.
struct KernelReport {
  std::string name;
  std::vector<std::string> ops;
  std::string shapes;
  std::string plan;
  std::int64_t launches = 0;
  std::int64_t blocks = 0;
  int threads = 0;
  double seconds = 0;
  double operations = 0;
  double bytes = 0;
  /// What the device was measured to do in a second, in the kernel's operand type. 0 where nothing was measured.
  double peak_operations = 0;
  double peak_bytes = 0;
  KernelStats stats;
  std::vector<std::string> contradictions;
  std::vector<StageText> stages;

  [[nodiscard]] double arithmetic_share() const;
  [[nodiscard]] double bandwidth_share() const;
};

struct LaunchReport {
  std::size_t kernel = 0;
  double seconds = 0;
  std::vector<std::size_t> reads_from;  ///< The earlier launches of its call that wrote what it uses.
  std::int64_t live_bytes = 0;          ///< Of the call's temporaries and results, while it runs.
};

/// One thing about the software or the machine that a run's speed may depend on.
struct Fact {
  std::string name;
  std::string value;
};

struct Explanation {
  std::string title;
  std::vector<Fact> versions;
  std::vector<Switch> switches;
  std::vector<KernelReport> kernels;        ///< In the order of their first launches.
  std::vector<LaunchReport> launches;       ///< In order.
  std::vector<Decision> decisions;          ///< Slow paths first.
  std::vector<std::string> contradictions;  ///< Those that belong to no single kernel.

  [[nodiscard]] double seconds() const;
};

struct ExplainOptions {
  std::string title;
  int repeats = 5;  ///< A launch's time is its median over so many runs.
  bool measure_peaks = true;
};

/// Runs `work` once to warm it up and then `repeats` times under a profile, with all its effects each time.
Explanation explain(const std::function<void()>& work, const ExplainOptions& options = {});

/// One table of the kernels, slowest first, then any contradictions, then the decisions.
std::string to_text(const Explanation& explanation);
/// One page that loads nothing and runs no script.
std::string to_html(const Explanation& explanation);
std::string to_json(const Explanation& explanation);

/// What diff_explanations() compares, in a text format with a version.
std::string to_saved(const Explanation& explanation);
/// The switches, versions, plans and decisions that differ between two saved explanations, beside the kernels whose
/// time changed. Throws FileError for text that to_saved() did not write.
std::string diff_explanations(std::string_view before, std::string_view after);

}  // namespace pellucid
