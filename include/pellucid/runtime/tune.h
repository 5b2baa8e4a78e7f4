#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pellucid/runtime/executable.h"
#include "pellucid/runtime/plans.h"

namespace pellucid {

/// One plan that the tuner tried.
struct Trial {
  std::string plan;
  int rank = 0;         ///< Its place in its family's own order, in which the default is 0.
  double seconds = 0;   ///< Of one launch from empty caches. 0 if it never ran.
  std::string dropped;  ///< Why it cannot win. Empty if nothing was found against it.
};

struct TunedKernel {
  std::string kernel;  ///< Its name before tuning.
  std::vector<std::string> ops;
  int launches = 0;
  int candidates = 0;  ///< The plans that its family offers.
  std::string plan_before;
  std::string plan;
  double seconds_before = 0;  ///< Of one launch.
  double seconds = 0;
  std::vector<Trial> trials;
};

struct TuneReport {
  std::vector<TunedKernel> kernels;  ///< The costliest first.
  double seconds = 0;                ///< That tuning took.
  bool interrupted = false;

  /// The time of all launches before, over that now.
  [[nodiscard]] double speedup() const;
};

struct TuneOptions {
  /// Seconds. No round of candidates is begun that would end past them if it took as long as the last one.
  double budget = 60;
  /// Is told the share of the budget that is spent, and the kernel in hand, at least once for each candidate.
  /// Returning false ends the search, and keeps what it has found.
  std::function<bool(double spent, const TunedKernel& kernel)> progress;
};

/// Looks for faster plans for the kernels that `work` launches on this thread, and has the process use them from then
/// on. It calls `work` twice and then once for each kernel that it tunes. Candidates write only to memory of their own.
TuneReport tune(const std::function<void()>& work, const TuneOptions& options = {});

/// Picks one of the plans that a kernel's family offers, of which the first is the default.
using PlanChooser = std::function<std::string(const std::vector<std::string>& plans)>;

/// Has the process use the chosen plan for each kernel of a graph. Nothing is run, timed or checked.
void choose_plans(const ir::Node& outputs, const Device& device, const ExecutableOptions& options,
                  const PlanChooser& choose);

std::string to_text(const TuneReport& report);

/// One line for a display of progress.
std::string progress_line(double spent, const TunedKernel& kernel);

}  // namespace pellucid
