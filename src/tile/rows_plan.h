#pragma once

#include "tile/rows.h"

/// How the map and reduce family deals rows to blocks and threads.
namespace pellucid::tile {

/// A line of shared memory, and the vectors that a transposing block cuts it into.
inline constexpr int kBankBytes = 128;
inline constexpr int kChunks = 8;
/// What the folds of a row's reductions may take of shared memory.
inline constexpr int kFoldBytes = 4096;

/// The elements that a block takes at one step.
Layout step_layout(const Plan& plan);

Plan plan_rows(const Rows& rows, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
