#pragma once

#include "schedule/merge.h"

namespace pellucid::schedule {

/// Puts a kernel of rows, and one that only sums shares of as many rows down their columns, over the ranges of a
/// tile::kTallied kernel. Such sums are the gradients of biases and scales, and would read the rows once more.
std::optional<Aligned> align_tallies(Aligned both, const Outline& rows, const Outline& sums, const Target& target);

}  // namespace pellucid::schedule
