#pragma once

#include "schedule/merge.h"

namespace pellucid::schedule {

/// Whether `sums` reduces columns of as many elements as `rows` runs over, in shares that suit tallies. Only if `rows`
/// is launched first can it take them in.
bool may_tally(const Outline& rows, const Outline& sums, const Target& target);

/// Puts a kernel of rows, and one that only sums shares of as many rows down their columns, over the ranges of a
/// tile::kTallied kernel. Such sums are the gradients of biases and scales, and would read the rows once more.
std::optional<Aligned> align_tallies(Aligned both, const Outline& rows, const Outline& sums, const Target& target);

}  // namespace pellucid::schedule
