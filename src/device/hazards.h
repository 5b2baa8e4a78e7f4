#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "pellucid/compile/compile.h"
#include "pellucid/device/graph.h"

namespace pellucid {

/// How many neighbouring steps of a replay may run at once. Up to 32 were measured, and were no faster.
inline constexpr std::size_t kOverlapWindow = 4;

/// Numbers the scratch regions, and after them the other buffers. No call lets one of those that is written share
/// memory.
LaunchGraph::Footprint footprint_of(const Launch& launch, const Compiled& plan);

/// For each of a sequence of steps, the earlier ones that it must wait for, latest first: those that touch the same
/// memory if either writes it, and all that lie at least `window` steps back. None is listed that another implies.
std::vector<std::vector<std::size_t>> find_waits(std::span<const LaunchGraph::Footprint> steps, std::size_t window);

}  // namespace pellucid
