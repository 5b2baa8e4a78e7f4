#pragma once

#include "pellucid/ir/node.h"

namespace pellucid::schedule {

/// Gives attention, gelu and the norms the form that `ops` gives them, where a front end has spelled them out in
/// smaller steps. Takes and gives a tensor graph. Only roundings change, except that a score which is NaN gives NaN
/// even if the graph clears the softmax of NaNs, or replaces that score by the lowest finite number.
ir::Node recognize(const ir::Node& outputs);

}  // namespace pellucid::schedule
