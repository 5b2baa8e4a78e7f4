#pragma once

#include "pellucid/ir/graph.h"

namespace pellucid::schedule {

/// Whether the op only rearranges one source by its coordinates: Reshape, Expand, After, Permute or Slice.
bool is_view(const ir::Node& node);

/// The tensor below a chain of views.
const ir::Node& under_views(const ir::Node& x);

/// `base` under the chain of views that `x` is. It has the shape of the tensor below those, and any type.
ir::Node viewed_like(const ir::Node& x, ir::Node base);

/// The same values as a view of a widened tensor before they were widened. Null for any other tensor.
ir::Node narrow_form(const ir::Node& x);

/// A tensor as the Casts and Narrows of another, with any Reshapes between them.
struct Converted {
  ir::Node source;
  ir::Nodes steps;  ///< The last comes first.

  [[nodiscard]] ir::Node applied_to(ir::Node x) const;
};

/// Looks no further than a tensor in `ends`.
Converted under_conversions(const ir::Node& x, const ir::NodeSet& ends);

/// Whether a Permute, applied to any reshape of an earlier one, puts the elements back in their order.
bool undoes(const ir::Node& later, const ir::Node& earlier);

/// Whether a view holds each element of its source exactly once.
bool is_invertible(const ir::Node& view);

/// Where in its source the element of a view at `coordinates` lies.
ir::Nodes source_coordinates(const ir::Node& view, const ir::Nodes& coordinates);

/// Where in an invertible view the element of its source at `coordinates` lies.
ir::Nodes view_coordinates(const ir::Node& view, const ir::Nodes& coordinates);

/// The coordinates of element `coordinates` of the slice that begins at `starts`.
ir::Nodes sliced_coordinates(const ir::Node& starts, const Ints& steps, const ir::Nodes& coordinates);

/// A set of axes, with one bit for each.
using AxisSet = std::uint32_t;

/// The axes along which a view may vary, if its source varies only along `source`.
AxisSet varying_axes(const ir::Node& view, AxisSet source);

/// Unlike those of `ops`, these three never fold into the view below them, which may be a tensor that is stored.
ir::Node reshape(const ir::Node& x, ir::Nodes shape);
ir::Node expand(const ir::Node& x, ir::Nodes shape);
ir::Node permute(const ir::Node& x, const Ints& order);
/// The corner of `x` that has this shape.
ir::Node crop(const ir::Node& x, const ir::Nodes& shape);
/// Extends an axis to `extent` with a constant.
ir::Node pad(const ir::Node& x, int axis, const ir::Node& extent, const ir::Node& fill);

}  // namespace pellucid::schedule
