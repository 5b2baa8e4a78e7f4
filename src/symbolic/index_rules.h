#pragma once

#include <vector>

#include "pellucid/rewrite/rewrite.h"
#include "pellucid/symbolic/linear.h"

namespace pellucid::ir {

/// The rules that bring expressions of type index, and comparisons of them, to their normal form.
std::vector<Rule> index_rules();

/// Whether a sum is known never to be negative, from bounds and from ranges staying below symbolic extents.
bool never_negative(Linear sum);

}  // namespace pellucid::ir
