#pragma once

#include "tile/view.h"

namespace pellucid::tile {

/// What each segment of an operand starts at a multiple of, along the sum and along its other axis. No step of a
/// product then lies in two.
inline constexpr int kSegmentDepth = 64;
inline constexpr int kSegmentWidth = 256;
inline constexpr std::size_t kMostSegments = 8;

/// An operand of a product as the copy engine reads it: one view, or one for each of the tensors that it is joined
/// from.
struct Segments {
  std::vector<StridedView> views;  ///< All are transposed, or none.
  Ints starts;
  bool along_sum = false;

  [[nodiscard]] bool transposed() const { return views.front().transposed; }
  [[nodiscard]] DType dtype() const { return views.front().view.dtype(); }
  /// Whether tiles of that extent across the sum each lie in one segment.
  [[nodiscard]] bool suit(int extent) const;
  /// Copies the step with that corner into a tile, from the segment that holds it. `how` is the CopyIn's argument.
  [[nodiscard]] Node copy_in(const Node& tile, const Places& batch, const Node& side, const Node& k,
                             const ir::Argument& how) const;
};

std::optional<Segments> find_segments(const Node& operand, const Nodes& batch, const Node& side, const Node& k,
                                      const CopyEngine& engine);

}  // namespace pellucid::tile
