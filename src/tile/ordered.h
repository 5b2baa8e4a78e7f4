#pragma once

#include "pellucid/target/target.h"
#include "tile/plan.h"

/// The family of kernels whose elements depend on their order. Each gives the same result on every run.
namespace pellucid::tile {

/// A block for each row. Its threads scan a stretch each, starting from the total of the stretches before.
Tiled scan(const ir::Node& kernel, const ir::Node& anchor, const Target& target);

/// A merge sort with a block for each row. In every pass each thread produces one stretch of the merged runs.
Tiled sort(const ir::Node& kernel, const ir::Node& anchor, int free_slot, const Target& target);

/// Walks the indices in order, in parallel over the columns, so that it needs no atomics.
Tiled scatter(const ir::Node& kernel, const Target& target);

}  // namespace pellucid::tile
