#pragma once

#include "ops/check.h"

namespace pellucid::gradient {

/// The gradient of a collective's operand. What is differentiated is the sum of all members' results, so each member
/// gets what its operand adds to that sum.
ir::Node collective_gradient(const ir::Node& node, const ir::Node& seed);

}  // namespace pellucid::gradient
