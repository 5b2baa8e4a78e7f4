#pragma once

#include <cmath>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"

/// Tensor-stage graphs in primitives, for tests that may not depend on the ops above the compiler.
namespace pellucid::graphs {

using ir::Node;
using ir::Nodes;
using ir::Op;

/// An extent: a number or an index expression.
struct Extent {
  Node node;
  Extent(int value) : node(ir::index(value)) {}
  Extent(const Node& value) : node(ir::simplify(value)) {}
};

inline Nodes shape(std::initializer_list<Extent> extents) {
  Nodes nodes;
  for (const Extent& extent : extents) nodes.push_back(extent.node);
  return nodes;
}

inline Node input(int slot, std::initializer_list<Extent> extents, DType dtype = DType::Float32) {
  return ir::param(slot, dtype, shape(extents));
}

inline Node reshape(const Node& x, const Nodes& to) { return {Op::Reshape, x.type(), {x, ir::tuple(to)}}; }
inline Node expand(const Node& x, const Nodes& to) { return {Op::Expand, x.type(), {x, ir::tuple(to)}}; }
inline Node widen(const Node& x) { return cast(x, widened(x.dtype())); }
inline Node narrow(const Node& x, DType dtype) { return is_half(dtype) ? Node(Op::Narrow, dtype, {x}) : x; }
inline Node exp(const Node& x) { return ir::apply(Op::Exp, {x}); }

inline Node with_axis(const Node& x, int axis) {
  Nodes to = x.shape();
  to.insert(to.begin() + axis, ir::index(1));
  return reshape(x, to);
}

/// Swaps the last two axes.
inline Node transposed(const Node& x) {
  Ints order;
  for (int axis = 0; axis < x.rank(); ++axis) order.push_back(axis);
  std::swap(order[x.rank() - 1], order[x.rank() - 2]);
  return {Op::Permute, x.type(), {x}, order};
}

inline Node reduce(Op op, const Node& x, int axis) {
  Nodes to = x.shape();
  to[axis] = ir::index(1);
  return {Op::Reduce, x.type(), {x, ir::tuple(to)}, ir::ReduceInfo{op, {axis}}};
}

inline Node iota(const Nodes& in, int axis) {
  Nodes line(in.size(), ir::index(1));
  line[axis] = in[axis];
  return expand(reshape(Node(Op::Iota, DType::Index, {ir::tuple({in[axis]})}), line), in);
}

/// In the type that it accumulates in.
inline Node matmul(const Node& a, const Node& b) {
  const int rank = a.rank();
  Nodes all = a.shape();
  all.push_back(b.shape().back());
  const Node sum =
      reduce(Op::Add, expand(with_axis(widen(a), rank), all) * expand(with_axis(widen(b), rank - 2), all), rank - 1);
  all.erase(all.end() - 2);
  return reshape(sum, all);
}

inline Node softmax(const Node& x) {
  const Node weights = exp(x - expand(reduce(Op::Max, x, x.rank() - 1), x.shape()));
  return weights / expand(reduce(Op::Add, weights, x.rank() - 1), x.shape());
}

inline Node attention(const Node& q, const Node& k, const Node& v, bool causal) {
  const int last = q.rank() - 1;
  const DType wide = widened(q.dtype());
  const Node scale = ir::constant(wide, 0.03125);
  Node scores = matmul(q, transposed(k)) * scale;
  const Nodes square = scores.shape();
  const Node keep = causal
                        ? le(iota(square, last), iota(square, last - 1) + ir::simplify(square[last] - square[last - 1]))
                        : ir::boolean(true);
  if (causal) scores = where(keep, scores, ir::constant(wide, -HUGE_VAL));
  const Node weights = exp(scores - expand(reduce(Op::Max, scores, last), square));
  const Node mixed = matmul(weights, v);
  const Node definition = mixed / expand(reduce(Op::Add, weights, last), mixed.shape());
  return narrow({Op::Call, wide, {definition, q, k, v, keep, ir::constant(wide, 0), scale}, "attention"}, q.dtype());
}

}  // namespace pellucid::graphs
