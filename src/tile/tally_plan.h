#pragma once

#include "tile/rows.h"

/// How a kernel of rows that also sums down their columns deals them to blocks and threads.
namespace pellucid::tile {

struct TallySize {
  std::int64_t shares = 0;
  std::int64_t rows = 0;  ///< Of a share.
  std::int64_t width = 0;
  std::int64_t tallies = 1;
  bool whole_rows = false;  ///< The kernel also reduces each row, so blocks cannot divide the columns.
};

/// Whether a kTallied kernel has a plan that fits a block, and occupies the processors.
bool suits_tallies(const TallySize& size, const Target& target);

Plan plan_for_tallies(const Rows& rows, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
