#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

/// The value of a Call{"convolution"} as products over tensors whose channels are innermost. Unless it is a weight's
/// gradient, the result is a view of such a tensor too.
ir::Node lower_convolution(const ir::Node& call, const Target& target);

}  // namespace pellucid::schedule
