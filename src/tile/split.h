#pragma once

#include "tile/contraction.h"

namespace pellucid::tile {

struct ProductSize {
  std::int64_t stack;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  bool joined = false;  ///< `b` is joined side by side from tensors, of which the last may be a fringe.

  [[nodiscard]] std::int64_t tiles(const Plan& plan) const {
    return stack * divide_up(m, std::int64_t{plan.rows} * plan.cluster) * plan.cluster *
           divide_up(n - plan.fringe, plan.columns);
  }
};

/// The columns that a fringe adds to a tile's sums: the fewest that an instruction can take more.
inline constexpr int kFringeColumns = 8;
inline int summed_columns(const Plan& plan) { return plan.columns + (plan.fringe != 0 ? kFringeColumns : 0); }

/// Only two groups have the registers to hold a tile's results while they multiply the next.
inline bool can_overlap(const Plan& plan) { return plan.row_threads <= 2 && plan.fringe == 0; }

/// The shared memory that is left beside a plan's stages and their signals.
std::int64_t room_beside_stages(const Plan& plan, const Target& target);

ProductSize typical_size(const Contraction& product);

/// The plans for a row of group scope, best first.
Plans plans_for_groups(const ProductSize& size, const MatrixRow& row, const Target& target);

/// The clock cycles of a launch that only moves that many bytes, on a target with such rows.
double cycles_of_pass(double bytes, const Target& target);

/// A length of the summed axis, and the clock cycles that a product takes on such a row if each block takes that much.
struct Share {
  std::int64_t length = 0;
  double cycles = 0;
};
Share cheapest_share(const ProductSize& size, const MatrixRow& row, const Target& target);

/// How much of the summed axis one block should take: all of it, unless that leaves processors idle. A share divides
/// the axis, except on a row of group scope.
std::int64_t share_of_sum(const ProductSize& size, const MatrixRow& row, const Target& target);

/// A product in such shares, the last of which was padded with zeros, as the copy engine can take it: `k` runs over the
/// whole axis, of which each matrix of the stack takes `length` from `first` on.
struct Shares {
  Contraction product;
  Node first;
  Node length;
};

/// Any other product takes all of k.
Shares shares_of(const Contraction& product);

}  // namespace pellucid::tile
