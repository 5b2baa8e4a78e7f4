#pragma once

#include <utility>

#include "ops/check.h"

namespace pellucid::ops {

// ---- Primitives. They trust their arguments, and leave out nodes that would change nothing.

Node reshape(const Node& x, const Nodes& shape);
Node permute(const Node& x, const Ints& order);
/// Without steps, all are 1.
Node slice(const Node& x, const Nodes& starts, const Nodes& shape, Ints steps = {});
Node slice_axis(const Node& x, int axis, const Node& start, const Node& extent);
Node update(const Node& x, const Node& value, const Nodes& starts, Ints steps);
Node gather(const Node& x, const Node& indices, int axis);
/// The position along `axis` of each element of `shape`, as an index.
Node iota(const Nodes& shape, int axis);
Node unsqueeze(const Node& x, int axis);
Node flatten(const Node& x);
Node move_axis(const Node& x, int from, int to);

/// `shape` with one extent replaced.
Nodes with_extent(Nodes shape, int axis, Node extent);
/// `shape` with one extent replaced by two.
Nodes split_extent(const Nodes& shape, int axis, const Node& outer, const Node& inner);
/// The order that undoes a permutation.
Ints inverse(const Ints& order);

// ---- Checked ops

Nodes broadcast_shapes(std::string_view op, const std::vector<Nodes>& shapes);
Node broadcast_to(std::string_view op, const Node& x, const Nodes& shape);
/// One extent may be -1.
Node checked_reshape(const Node& x, Nodes shape);
Node permute_dims(const Node& x, const std::vector<int>& axes);
Node swap_axes(std::string_view op, const Node& x, int first, int second);
Node move_axes(const Node& x, const AxisList& sources, const AxisList& destinations);
Node expand_dims(const Node& x, const std::vector<int>& axes);
Node squeeze(const Node& x, const AxisList& axes);
Node flip(const Node& x, const AxisList& axes);
Node roll(const Node& x, const Ints& shifts, const AxisList& axes);
Node tile(const Node& x, Nodes repetitions);
Node repeat(const Node& x, const Node& count, int axis);
/// The parts have one type.
Node concat(std::string_view op, const Nodes& parts, int axis);
Node stack(const Nodes& parts, int axis);
/// `value` has no axes, and the type of `x`.
Node pad(const Node& x, const std::vector<std::pair<Node, Node>>& widths, const Node& value);
Node take(std::string_view op, const Node& x, const Node& indices, int axis);
Node take_along_axis(const Node& x, const Node& indices, int axis);

/// Throws TypeError unless `indices` holds integers.
void check_indices(std::string_view op, const Node& indices);

}  // namespace pellucid::ops
