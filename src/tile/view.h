#pragma once

#include <optional>

#include "pellucid/target/target.h"
#include "tile/builder.h"

namespace pellucid::tile {

/// A stack of matrices that the copy engine can reach.
struct StridedView {
  Node view;
  Nodes batch;              ///< The ranges that its leading axes follow.
  bool transposed = false;  ///< Its last axis follows `row` rather than `column`.
  Node depth;               ///< For a view of windows, the columns of all its taps together.

  /// The origin of a copy that starts at that row and column.
  [[nodiscard]] Node origin(const Places& places, const Node& row, const Node& column) const;
};

/// The view that `access` (a Store, a Load, or a Load that is widened) runs over, if the engine can take it. A View
/// of windows, which find_convolution puts in the place of an operand, is its own.
std::optional<StridedView> find_view(const Node& access, const Nodes& batch, const Node& row, const Node& column,
                                     const CopyEngine& engine);

/// A shared tile in the layout that the copy engine writes and the matrix unit reads.
Node swizzled_tile(Builder& builder, DType dtype, int rows, int columns, const CopyEngine& engine, const Node& ring);

/// The shared memory that lowering takes for the CopyOuts of a block with that many rows.
constexpr int copy_out_bytes(int rows, const CopyEngine& engine) { return 2 * rows * engine.swizzle; }

}  // namespace pellucid::tile
