#pragma once

#include "ir/custom.h"
#include "pellucid/target/target.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// Fits a user's kernel to the target. Where a block has one thread, the stretches between the kernel's barriers each
/// become a loop over its threads. Throws ValueError if it was written for subgroups of another width.
Tiled fit_custom(const ir::CustomKernel& kernel, const Target& target);

}  // namespace pellucid::tile
