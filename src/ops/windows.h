#pragma once

#include "ops/check.h"
#include "pellucid/symbolic/simplify.h"

/// Sliding windows, written as views.
namespace pellucid::ops {

/// The axes before it are the batch and the channels.
inline constexpr int kFirstSpatial = 2;

/// Element j of window p is element p * stride + j * dilation - before of the axis, or padding if there is none.
struct Sweep {
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  Node before;  ///< May be negative.
  Node kernel;
  Node windows;

  [[nodiscard]] Node span() const { return ir::simplify((kernel - 1) * dilation + 1); }
  [[nodiscard]] Node length() const { return ir::simplify((windows - 1) * stride + span()); }
};
using Sweeps = std::vector<Sweep>;

/// The elements of an axis from -before on, `length` of them, with `fill` for those that it does not have.
Node frame(const Node& x, int axis, const Node& before, const Node& length, const Node& fill);

/// Replaces an axis by two: the element of a window, and the window.
Node unfold(const Node& x, int axis, const Sweep& sweep, const Node& fill);

/// `x` written into a buffer of zeros that holds every window, with the sweeps changed to fit. They run over the axes
/// from `first` on. Each element is read once for each place in the kernel, so it is better stored than recomputed
/// behind a test for the border.
Node with_stored_padding(const Node& x, int first, Sweeps& sweeps);

/// The extents after the channels.
Nodes spatial(const Node& x);
/// The number of windows along each axis.
Nodes counts_of(const Sweeps& sweeps);
Nodes joined(Nodes first, const Nodes& second);

}  // namespace pellucid::ops
