#pragma once

#include "pellucid/rewrite/rewrite.h"

namespace pellucid::lower {

/// An address that moves by one element from lane to lane, and the lanes for which it holds.
struct Run {
  ir::Node address;
  ir::Node gate;
};

/// Cuts an access whose lanes run through the rows of an array, such as a convolution's windows, into one contiguous
/// run for each row that they can touch. Empty if the access is not of that kind.
std::vector<Run> contiguous_runs(const ir::Node& access, const ir::Node& lane, ir::Rewriter& simplify);

}  // namespace pellucid::lower
