#pragma once

#include "lower/lanes.h"

namespace pellucid::lower {

/// Replaces a pipelined program's tile ops by what each thread does for them. Blocks, loops and branches stay.
Node lower_tiles(const Node& body, const Context& context);

}  // namespace pellucid::lower
