#pragma once

#include "pellucid/target/target.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// Tiles any kernel whose reductions all run over the same ranges, or that has none: elementwise ops, transposes,
/// softmax, norms, and products of a matrix and a vector.
Tiled map_and_reduce(const ir::Node& kernel, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
