#pragma once

#include "tile/builder.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// A range's largest extent, rounded up to a multiple of `unit`.
inline int padded(const Node& range, int unit) { return static_cast<int>(round_up(range[0].max(), unit)); }

/// Deals the tiles of rows in a stack of matrices to blocks that persist, so that one tile's loads run under the end of
/// the tile before. Where the work grows or shrinks along the rows, a plan's band of two takes a tile from each end,
/// which makes every share the same amount of work.
class RowWalk {
 public:
  RowWalk(Nodes batch, const Node& row, const Plan& plan, int processors);

  /// The band for rows of uneven work.
  static int band(const Nodes& batch, const Node& row, int rows, int processors);

  [[nodiscard]] Nodes grid() const { return {ir::minimum(units_, processors_)}; }
  void run(Builder& builder, const std::function<void(const Places& batch, const Node& first_row)>& body) const;

 private:
  Nodes batch_;
  int rows_;
  int band_;
  int processors_;
  Node tiles_;
  Node runs_;  ///< Of one matrix: the tiles that a block takes together.
  Node units_;
};

}  // namespace pellucid::tile
