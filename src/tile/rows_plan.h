#pragma once

#include "tile/rows.h"

/// How the map and reduce family deals rows to blocks and threads.
namespace pellucid::tile {

/// A line of shared memory, and the vectors that a transposing block cuts it into.
inline constexpr int kBankBytes = 128;
inline constexpr int kChunks = 8;

/// The elements that a block takes at one step.
Layout step_layout(const Plan& plan);

Plan plan_rows(const Rows& rows, const Target& target, const Planner& planner);

struct TallySize {
  std::int64_t shares = 0;
  std::int64_t rows = 0;  ///< Of a share.
  std::int64_t width = 0;
  std::int64_t tallies = 1;
  bool whole_rows = false;  ///< The kernel also reduces each row, so blocks cannot divide the columns.
};

/// Whether a kTallied kernel has a plan that fits a block, and occupies the processors.
bool suits_tallies(const TallySize& size, const Target& target);

}  // namespace pellucid::tile
