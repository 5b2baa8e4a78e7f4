#pragma once

#include "pellucid/runtime/tune.h"
#include "runtime/trials.h"

namespace pellucid {

struct SearchLimits {
  std::function<bool()> has_time;   ///< For another round. Asked after each.
  std::function<bool()> may_go_on;  ///< Asked after each candidate.
};

/// A beam search among `plans`, which a family has ranked, for one that is right and faster than `current`.
/// Fills in `result`.
void search_plans(const DeviceProgram& current, const Target& target, const std::vector<std::string>& plans,
                  Trials& trials, const Oracle& oracle, const SearchLimits& limits, TunedKernel& result);

}  // namespace pellucid
