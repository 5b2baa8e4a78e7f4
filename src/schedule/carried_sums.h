#pragma once

#include "schedule/arrange.h"

namespace pellucid::schedule {

/// Lets a product also sum one of its operands, by giving the other a column of ones. So the gradient of a bias leaves
/// with that of its weight, and costs no pass over memory. It does so where the target's cost model sees a gain.
Arranged carry_sums(Arranged graph, const Target& target);

}  // namespace pellucid::schedule
