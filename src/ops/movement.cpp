#include "ops/movement.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;
using ir::tuple;

Nodes origin(int rank) { return {static_cast<std::size_t>(rank), index(0)}; }

void check_not_empty(std::string_view op, const Node& x, const Node& indices, int axis) {
  if (x.shape()[axis].min() > 0) return;
  require(
      ir::lt(0, x.shape()[axis]) | ir::eq(ir::product(indices.shape()), 0),
      [&] { return fmt::format("{}: axis {} of {} has no element to take", op, axis, describe(x.shape())); },
      Assumption::Error::Index);
}

}  // namespace

Node reshape(const Node& x, const Nodes& shape) {
  const Node& source = x.is(Op::Reshape) ? x[0] : x;
  return source.shape() == shape ? source : Node(Op::Reshape, x.dtype(), {source, tuple(shape)});
}

Node permute(const Node& x, const Ints& order) {
  Ints whole = order;
  if (x.is(Op::Permute)) {
    for (std::int64_t& axis : whole) axis = x.as<Ints>()[axis];
  }
  const Node& source = x.is(Op::Permute) ? x[0] : x;
  return std::ranges::is_sorted(whole) ? source : Node(Op::Permute, x.dtype(), {source}, whole);
}

Node slice(const Node& x, const Nodes& starts, const Nodes& shape, Ints steps) {
  steps.resize(shape.size(), 1);
  if (shape == x.shape() && starts == origin(x.rank()) && steps == Ints(shape.size(), 1)) return x;
  return {Op::Slice, x.dtype(), {x, tuple(starts), tuple(shape)}, std::move(steps)};
}

Node slice_axis(const Node& x, int axis, const Node& start, const Node& extent) {
  return slice(x, with_extent(origin(x.rank()), axis, ir::simplify(start)),
               with_extent(x.shape(), axis, ir::simplify(extent)));
}

Node update(const Node& x, const Node& value, const Nodes& starts, Ints steps) {
  if (slice(x, starts, value.shape(), steps) == x) return value;
  if (std::ranges::count(value.shape(), index(0)) != 0) return x;
  return {Op::Update, x.dtype(), {x, value, tuple(starts)}, std::move(steps)};
}

Node gather(const Node& x, const Node& indices, int axis) {
  return {Op::Gather, x.dtype(), {x, indices}, std::int64_t{axis}};
}

Node iota(const Nodes& shape, int axis) {
  const Node line(Op::Iota, DType::Index, {tuple({shape[axis]})});
  return broadcast_to("iota", reshape(line, with_extent(Nodes(shape.size(), index(1)), axis, shape[axis])), shape);
}

Node unsqueeze(const Node& x, int axis) {
  Nodes shape = x.shape();
  shape.insert(shape.begin() + axis, index(1));
  check_shape("expand_dims", shape);
  return reshape(x, shape);
}

Node flatten(const Node& x) { return reshape(x, {ir::product(x.shape())}); }

Node move_axis(const Node& x, int from, int to) { return move_axes(x, std::vector{from}, std::vector{to}); }

Nodes with_extent(Nodes shape, int axis, Node extent) {
  shape.at(axis) = std::move(extent);
  return shape;
}

Nodes split_extent(const Nodes& shape, int axis, const Node& outer, const Node& inner) {
  Nodes result = with_extent(shape, axis, inner);
  result.insert(result.begin() + axis, outer);
  return result;
}

Ints inverse(const Ints& order) {
  Ints result(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) result[order[i]] = static_cast<std::int64_t>(i);
  return result;
}

Nodes broadcast_shapes(std::string_view op, const std::vector<Nodes>& shapes) {
  Nodes result;
  for (const Nodes& shape : shapes) {
    if (shape.size() > result.size()) result.insert(result.begin(), shape.size() - result.size(), index(1));
    for (std::size_t i = 0; i < shape.size(); ++i) {
      Node& extent = result[result.size() - shape.size() + i];
      if (is_one(extent)) extent = shape[i];
      if (is_one(shape[i]) || agree(op, extent, shape[i])) continue;
      std::string all;
      for (const Nodes& each : shapes) all += (all.empty() ? "" : " and ") + describe(each);
      fail<ValueError>("{}: shapes {} do not broadcast", op, all);
    }
  }
  return result;
}

Node broadcast_to(std::string_view op, const Node& x, const Nodes& shape) {
  if (x.shape() == shape) return x;
  check_shape(op, shape);
  bool fits = x.shape().size() <= shape.size();
  Nodes own = x.shape();
  if (fits) own.insert(own.begin(), shape.size() - own.size(), index(1));
  Nodes agreed = own;
  for (std::size_t i = 0; fits && i < shape.size(); ++i) {
    if (is_one(own[i])) continue;
    fits = agree(op, own[i], shape[i]);
    agreed[i] = shape[i];
  }
  if (!fits) fail<ValueError>("{}: cannot broadcast {} to {}", op, describe(x.shape()), describe(shape));
  // The slice takes everything. It only respells extents that are assumed to be equal.
  const Node source = slice(reshape(x, own), origin(static_cast<int>(own.size())), agreed);
  if (agreed == shape) return source;
  return {Op::Expand, x.dtype(), {source.is(Op::Expand) ? source[0] : source, tuple(shape)}};
}

Node checked_reshape(const Node& x, Nodes shape) {
  const auto message = [&x, given = shape] {
    return fmt::format("reshape: cannot reshape {} to {}", describe(x.shape()), describe(given));
  };
  const Node count = ir::product(x.shape());
  if (const auto unknown = std::ranges::find(shape, index(-1)); unknown != shape.end()) {
    *unknown = index(1);
    if (std::ranges::count(shape, index(-1)) != 0) fail<ValueError>("{}: only one extent may be -1", message());
    check_shape("reshape", shape);
    const Node rest = ir::product(shape);
    if (rest.max() == 0) fail<ValueError>("{}: the missing extent could be anything", message());
    const Node quotient = ir::exact_quotient(count, rest);
    *unknown = ir::simplify(quotient ? quotient : count / rest);
  }
  check_shape("reshape", shape);
  require(ir::eq(ir::simplify(ir::product(shape) - count), 0), message);
  return reshape(x, shape);
}

Node permute_dims(const Node& x, const std::vector<int>& axes) {
  if (std::ssize(axes) != x.rank()) {
    fail<ValueError>("permute_dims: {} axes are given for the shape {}", axes.size(), describe(x.shape()));
  }
  return permute(x, normal_axes("permute_dims", axes, x.rank()));
}

Node swap_axes(std::string_view op, const Node& x, int first, int second) {
  Ints order = normal_axes(op, {}, x.rank());
  std::swap(order[normal_axis(op, first, x.rank())], order[normal_axis(op, second, x.rank())]);
  return permute(x, order);
}

Node move_axes(const Node& x, const AxisList& sources, const AxisList& destinations) {
  const Ints from = normal_axes("moveaxis", sources, x.rank());
  const Ints to = normal_axes("moveaxis", destinations, x.rank());
  if (from.size() != to.size()) fail<ValueError>("moveaxis: {} sources, but {} destinations", from.size(), to.size());
  Ints order(x.rank(), -1);
  for (std::size_t i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(from, axis) == 0) *std::ranges::find(order, -1) = axis;
  }
  return permute(x, order);
}

Node expand_dims(const Node& x, const std::vector<int>& axes) {
  Ints positions = normal_axes("expand_dims", axes, x.rank() + static_cast<int>(axes.size()));
  std::ranges::sort(positions);
  Node result = x;
  for (const std::int64_t axis : positions) result = unsqueeze(result, static_cast<int>(axis));
  return result;
}

Node squeeze(const Node& x, const AxisList& axes) {
  const Ints dropped = normal_axes("squeeze", axes, x.rank());
  Nodes shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Node& extent = x.shape()[axis];
    const bool named = std::ranges::count(dropped, axis) != 0;
    if (named && is_one(extent)) continue;
    if (named && axes) fail<ValueError>("squeeze: axis {} of {} is not of extent 1", axis, describe(x.shape()));
    shape.push_back(extent);
  }
  return reshape(x, shape);
}

Node flip(const Node& x, const AxisList& axes) {
  Nodes starts = origin(x.rank());
  Ints steps(x.rank(), 1);
  for (const std::int64_t axis : normal_axes("flip", axes, x.rank())) {
    if (x.shape()[axis].max() <= 1) continue;
    starts[axis] = ir::simplify(x.shape()[axis] - 1);
    steps[axis] = -1;
  }
  return slice(x, starts, x.shape(), steps);
}

Node roll(const Node& x, const Ints& shifts, const AxisList& axes) {
  const std::vector<int> list = axes.value_or(std::vector{0});
  if (shifts.size() != 1 && shifts.size() != list.size()) {
    fail<ValueError>("roll: {} shifts are given for {} axes", shifts.size(), list.size());
  }
  Node result = axes ? x : flatten(x);
  for (std::size_t i = 0; i < list.size(); ++i) {
    const int axis = normal_axis("roll", list[i], result.rank());
    const Node extent = result.shape()[axis];
    const Node wrapped = index(shifts[shifts.size() == 1 ? 0 : i]) % extent;
    const Node tail = slice_axis(result, axis, extent - wrapped, wrapped);
    result = concat("roll", {tail, slice_axis(result, axis, index(0), extent - wrapped)}, axis);
  }
  return reshape(result, x.shape());
}

Node tile(const Node& x, Nodes repetitions) {
  check_shape("tile", repetitions);
  Node result = x;
  while (result.rank() < std::ssize(repetitions)) result = unsqueeze(result, 0);
  repetitions.insert(repetitions.begin(), result.rank() - repetitions.size(), index(1));
  for (int axis = 0; axis < result.rank(); ++axis) {
    if (is_one(repetitions[axis])) continue;
    const Node spread = unsqueeze(result, axis);
    result = reshape(broadcast_to("tile", spread, with_extent(spread.shape(), axis, repetitions[axis])),
                     with_extent(result.shape(), axis, ir::product({result.shape()[axis], repetitions[axis]})));
  }
  return result;
}

Node repeat(const Node& x, const Node& count, int axis) {
  axis = normal_axis("repeat", axis, x.rank());
  const Node spread = unsqueeze(x, axis + 1);
  return reshape(broadcast_to("repeat", spread, with_extent(spread.shape(), axis + 1, count)),
                 with_extent(x.shape(), axis, ir::product({x.shape()[axis], count})));
}

Node concat(std::string_view op, const Nodes& parts, int axis) {
  if (parts.empty()) fail<ValueError>("{}: needs at least one tensor", op);
  const Node& first = parts.front();
  axis = normal_axis(op, axis, first.rank());
  Nodes sources(1);
  ir::Linear total;
  for (const Node& part : parts) {
    bool fits = part.rank() == first.rank();
    for (int i = 0; fits && i < part.rank(); ++i) fits = i == axis || agree(op, part.shape()[i], first.shape()[i]);
    if (!fits) {
      fail<ValueError>("{}: shapes {} and {} differ outside axis {}", op, describe(first.shape()),
                       describe(part.shape()), axis);
    }
    const Node& extent = part.shape()[axis];
    if (extent.max() == 0) continue;
    sources.push_back(broadcast_to(op, part, with_extent(first.shape(), axis, extent)));
    total.add(ir::Linear::of(extent));
  }
  if (sources.size() <= 2) return sources.size() == 2 ? sources[1] : first;
  sources[0] = tuple(with_extent(first.shape(), axis, ir::simplify(total.node())));
  check_shape(op, sources[0].sources());
  return {Op::Concat, first.dtype(), std::move(sources), std::int64_t{axis}};
}

Node stack(const Nodes& parts, int axis) {
  Nodes spread;
  for (const Node& part : parts) {
    const auto same = [](const Node& a, const Node& b) { return agree("stack", a, b); };
    if (!std::ranges::equal(part.shape(), parts[0].shape(), same)) {
      fail<ValueError>("stack: shapes {} and {} differ", describe(parts[0].shape()), describe(part.shape()));
    }
    spread.push_back(unsqueeze(part, normal_axis("stack", axis, part.rank() + 1)));
  }
  return concat("stack", spread, axis);
}

Node pad(const Node& x, const std::vector<std::pair<Node, Node>>& widths, const Node& value) {
  if (std::ssize(widths) != x.rank()) {
    fail<ValueError>("pad: {} pairs of widths are given for the shape {}", widths.size(), describe(x.shape()));
  }
  if (value.rank() != 0) fail<ValueError>("pad: the value has the shape {}, and not none", describe(value.shape()));
  Node result = x;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    const auto border = [&](const Node& width) {
      return broadcast_to("pad", value, with_extent(result.shape(), axis, width));
    };
    result = concat("pad", {border(widths[axis].first), result, border(widths[axis].second)}, axis);
  }
  return result;
}

void check_indices(std::string_view op, const Node& indices) {
  if (!is_integer(indices.dtype())) fail<TypeError>("{}: indices are integers, not {}", op, name_of(indices.dtype()));
}

Node take(std::string_view op, const Node& x, const Node& indices, int axis) {
  check_indices(op, indices);
  axis = normal_axis(op, axis, x.rank());
  check_not_empty(op, x, indices, axis);
  Nodes shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  check_shape(op, shape);
  const Node count = ir::product(indices.shape());
  const Node line = reshape(indices, with_extent(Nodes(x.rank(), index(1)), axis, count));
  return reshape(gather(x, broadcast_to(op, line, with_extent(x.shape(), axis, count)), axis), shape);
}

Node take_along_axis(const Node& x, const Node& indices, int axis) {
  const std::string_view op = "take_along_axis";
  check_indices(op, indices);
  axis = normal_axis(op, axis, x.rank());
  if (indices.rank() != x.rank()) {
    fail<ValueError>("{}: {} and the indices {} differ in rank", op, describe(x.shape()), describe(indices.shape()));
  }
  check_not_empty(op, x, indices, axis);
  const Nodes shape = broadcast_shapes(op, {with_extent(x.shape(), axis, index(1)), indices.shape()});
  return gather(broadcast_to(op, x, with_extent(shape, axis, x.shape()[axis])), broadcast_to(op, indices, shape), axis);
}

}  // namespace pellucid::ops
