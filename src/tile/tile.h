#pragma once

#include "pellucid/target/target.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// Recognises a kernel's family from its structure, plans it for the target, and builds it.
/// Takes a kernel that meets kernel_spec() and has that many buffer slots. The result meets tile_spec().
Tiled tile(const ir::Node& kernel, int slots, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
