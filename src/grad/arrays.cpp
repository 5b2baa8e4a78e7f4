#include <algorithm>
#include <map>

#include "base/fail.h"
#include "grad/collectives.h"
#include "grad/rules.h"
#include "ops/collectives.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::gradient {
namespace {

using ir::eq;
using ir::index;
using ir::simplify;
using ops::like;

constexpr std::string_view kOp = "grad";

Node spread(const Node& x, const Node& over) { return ops::broadcast_to(kOp, x, over.shape()); }
Node positions(const Nodes& shape, int axis) { return ir::cast(ops::iota(shape, axis), DType::Int64); }

Node scatter(Op op, const Node& x, const Node& rows, const Node& values) {
  return {Op::Scatter, x.dtype(), {x, rows, values}, ir::ReduceInfo{op, {}}};
}

Node expand_gradient(const Node& node, const Node& seed) {
  Ints axes;
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (node[0].shape()[axis] != node.shape()[axis]) axes.push_back(axis);
  }
  return ops::convert(ops::reduce(Op::Add, ops::widen(seed), axes), seed.dtype());
}

Node slice_gradient(const Node& node, Node seed) {
  const Node& x = node[0];
  if (std::ranges::count(node.shape(), index(0)) != 0) return {};
  Nodes starts = node[1].sources();
  Ints steps = node.as<Ints>();
  std::vector<std::pair<Node, Node>> widths;
  bool dense = true;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Node& count = node.shape()[axis];
    if (steps[axis] < 0) {
      seed = ops::flip(seed, std::vector{axis});
      starts[axis] = simplify(starts[axis] + (count - 1) * steps[axis]);
      steps[axis] = -steps[axis];
    }
    widths.emplace_back(starts[axis], simplify(x.shape()[axis] - starts[axis] - count));
    dense = dense && (steps[axis] == 1 || ops::is_one(count)) && starts[axis].is(Op::Const) &&
            widths.back().second.min() >= 0;
  }
  // Padding fuses into its reader, where an Update is a kernel and a buffer.
  return dense ? ops::pad(seed, widths, like(x, 0)) : ops::update(filled_like(x, 0), seed, starts, steps);
}

Node gather_gradient(const Node& node, const Node& seed) {
  const Node& x = node[0];
  const auto axis = static_cast<int>(node.number());
  const Node extent = ops::convert(x.shape()[axis], DType::Int64);
  const Node given = ops::convert(node[1], DType::Int64);
  const Node picked = ir::where(ir::lt(given, 0), given + extent, given);
  if (ops::is_one(node.shape()[axis]))
    return only_where(eq(positions(x.shape(), axis), spread(picked, x)), spread(seed, x));

  const Node wide = ops::widen(seed);
  const auto zeros = [&](const Nodes& shape) { return ops::broadcast_to(kOp, like(wide, 0), shape); };
  const Node& line = node[1].is(Op::Expand) ? node[1][0] : node[1];
  if (line.shape() == ops::with_extent(Nodes(x.rank(), index(1)), axis, node.shape()[axis])) {
    const Node rows =
        scatter(Op::Add, zeros(ops::move_axis(x, axis, 0).shape()), ops::flatten(line), ops::move_axis(wide, axis, 0));
    return ops::convert(ops::move_axis(rows, 0, axis), x.dtype());
  }
  const Node count = ir::product(x.shape());
  Node offset = like(picked, 0);
  for (int i = 0; i < x.rank(); ++i) {
    offset = offset * ops::convert(x.shape()[i], DType::Int64) + (i == axis ? picked : positions(node.shape(), i));
  }
  // An index outside its axis must stay an error, and not land in a neighbouring row.
  offset = ir::where(ir::le(0, picked) & ir::lt(picked, extent), offset, ops::convert(count, DType::Int64));
  const Node elements = scatter(Op::Add, zeros({count}), ops::flatten(offset), ops::flatten(wide));
  return ops::convert(ops::reshape(elements, x.shape()), x.dtype());
}

Node scatter_gradient(const Node& node, std::size_t source, const Node& seed) {
  const Op op = node.as<ir::ReduceInfo>().op;
  const Node& rows = node[1];
  if (op == Op::Add) return source == 0 ? seed : ops::take(kOp, seed, rows, 0);
  if (op != Op::Store) fail<TypeError>("grad: a scatter that combines by {} has no gradient", ir::name_of(op));
  if (source == 0) return scatter(op, seed, rows, filled_like(node[2], 0));
  // Of several writes to one row, only the last reaches the result.
  const Node order = positions(rows.shape(), 0);
  const Node last = scatter(op, ops::broadcast_to(kOp, like(order, 0), {node.shape()[0]}), rows, order);
  const Node stays = ops::reshape(eq(ops::take(kOp, last, rows, 0), order),
                                  ops::with_extent(Nodes(node.rank(), index(1)), 0, rows.shape()[0]));
  return only_where(spread(stays, node[2]), ops::take(kOp, seed, rows, 0));
}

Node holds_extreme(const Node& x, const Node& extreme) { return eq(x, spread(extreme, x)) | ops::isnan(x); }

Node reduce_gradient(const Node& node, const Node& seed) {
  const Node& x = node[0];
  const auto& [op, axes] = node.as<ir::ReduceInfo>();
  if (op == Op::Add) return spread(seed, x);
  if (op != Op::Mul) {
    const Node hit = holds_extreme(x, node);
    return only_where(hit, spread(seed / ops::reduce(Op::Add, ir::cast(hit, x.dtype()), axes), x));
  }
  return product_gradient(node, seed);
}

Node scan_gradient(const Node& node, const Node& seed) {
  const Op op = node.as<ir::ReduceInfo>().op;
  if (op == Op::Add) return sum_from_the_end(seed);
  if (op != Op::Mul) fail<TypeError>("grad: a running {} has no gradient", ir::name_of(op));
  return running_product_gradient(node, seed);
}

}  // namespace

Node filled_like(const Node& x, double value) { return spread(like(x, value), x); }

Node sum_of_paddings(const Node& a, const Node& b) {
  constexpr std::size_t kMostParts = 16;
  if (!a.is(Op::Concat) || !b.is(Op::Concat) || a.number() != b.number() || a.dtype() != b.dtype() ||
      a.shape() != b.shape() || a.size() + b.size() > kMostParts)
    return {};
  const auto axis = static_cast<int>(a.number());
  std::multimap<std::int64_t, Node> given;  // By where they start.
  for (const Node& padded : {a, b}) {
    std::int64_t start = 0;
    for (const Node& part : std::span(padded.sources()).subspan(1)) {
      if (!part.shape()[axis].is(Op::Const)) return {};
      if (part != filled_like(part, 0)) given.emplace(start, part);
      start += part.shape()[axis].number();
    }
  }
  Nodes parts;
  std::int64_t end = 0;
  const auto fill_up_to = [&](std::int64_t start) {
    parts.push_back(ops::broadcast_to(kOp, like(a, 0), ops::with_extent(a.shape(), axis, index(start - end))));
  };
  for (const auto& [start, part] : given) {
    if (start < end) return {};
    fill_up_to(start);
    parts.push_back(part);
    end = start + part.shape()[axis].number();
  }
  fill_up_to(a.shape()[axis].number());
  return ops::concat(kOp, parts, axis);
}

Nodes concat_gradients(const Node& node, const Node& seed) {
  const auto axis = static_cast<int>(node.number());
  Nodes parts(1);
  Node start = index(0);
  for (const Node& part : std::span(node.sources()).subspan(1)) {
    parts.push_back(ops::slice_axis(seed, axis, start, part.shape()[axis]));
    start = simplify(start + part.shape()[axis]);
  }
  return parts;
}

Node array_gradient(const Node& node, std::size_t source, const Node& seed) {
  switch (node.op()) {
    case Op::After: return seed;
    case Op::Output:
      fail<TypeError>("grad: a custom kernel has no gradient. Give it one with custom_gradient, or use stop_gradient.");
    case Op::Reshape: return ops::reshape(seed, node[0].shape());
    case Op::Expand: return expand_gradient(node, seed);
    case Op::Permute: return ops::permute(seed, ops::inverse(node.as<Ints>()));
    case Op::Slice: return slice_gradient(node, seed);
    case Op::Gather: return gather_gradient(node, seed);
    case Op::Update:
      return source == 0 ? ops::update(seed, filled_like(node[1], 0), node[2].sources(), node.as<Ints>())
                         : ops::slice(seed, node[2].sources(), node[1].shape(), node.as<Ints>());
    case Op::Scatter: return scatter_gradient(node, source, seed);
    case Op::Reduce: return reduce_gradient(node, seed);
    case Op::Scan: return scan_gradient(node, seed);
    case Op::Copy:
    case Op::Shard: return ops::placed_like(seed, node[0]);
    case Op::AllReduce:
    case Op::AllGather:
    case Op::ReduceScatter: return collective_gradient(node, seed);
    default: fail<TypeError>("grad: {} has no gradient", ir::name_of(node.op()));
  }
}

}  // namespace pellucid::gradient
