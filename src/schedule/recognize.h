#pragma once

#include "pellucid/ir/node.h"

namespace pellucid::schedule {

/// Gives attention, gelu and the norms the form that `ops` gives them, where a front end has spelled them out in
/// smaller steps. Takes and gives a tensor graph. Only roundings change.
ir::Node recognize(const ir::Node& outputs);

}  // namespace pellucid::schedule
