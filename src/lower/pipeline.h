#pragma once

#include "lower/storage.h"

namespace pellucid::lower {

/// Turns a sequential program's rings into what the hardware offers.
///
/// Rings that the copy engine fills get a producer: an extra group of threads that runs the program's loops with
/// only its Produce statements, ahead of the other groups, and meets them at signals. In the result a ring's Tile has
/// its stage as a second source, and a CopyIn has its signal as a fourth. Other rings are left to run_ahead().
Node pipeline(const Node& grid, Storage& storage, const Target& target);

}  // namespace pellucid::lower
