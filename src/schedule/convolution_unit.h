#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

/// A Call{"convolution"} as a channels-last product in the form that tile::find_convolution takes, so that the copy
/// engine gathers its windows. Null if the target, the type, the groups or the geometry rule that out.
ir::Node convolve_on_unit(const ir::Node& call, const Target& target);

}  // namespace pellucid::schedule
