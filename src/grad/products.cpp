// The gradients of products, and of running products, whose factors may be zero.

#include <algorithm>

#include "grad/rules.h"
#include "ops/calls.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::gradient {
namespace {

using ir::eq;
using ir::index;
using ops::like;

/// A quotient is the fastest form, and can be mended where a factor is zero. Its own derivatives cannot, so a gradient
/// that will be differentiated again is written as a polynomial.
bool may_divide() { return ops::differentiation_depth() <= 1; }

Node scan(Op op, const Node& x) { return {Op::Scan, x.dtype(), {x}, ir::ReduceInfo{op, {}}}; }

Node reversed(const Node& x) { return ops::flip(x, std::vector{-1}); }

/// Element i of the last axis is element i + distance of `x`, or `fill` past either end.
Node shifted(const Node& x, std::int64_t distance, double fill) {
  std::vector<std::pair<Node, Node>> widths(x.rank(), {index(0), index(0)});
  (distance < 0 ? widths.back().first : widths.back().second) = index(std::abs(distance));
  return ops::slice_axis(ops::pad(x, widths, like(x, fill)), x.rank() - 1, index(std::max<std::int64_t>(distance, 0)),
                         x.shape().back());
}

Node product_before(const Node& x) { return shifted(scan(Op::Mul, x), -1, 1); }

/// For each element, the product of those that differ from it only along `axes`.
Node product_of_others(const Node& x, const Ints& axes) {
  Ints order;
  Nodes rows;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::find(axes, axis) != axes.end()) continue;
    order.push_back(axis);
    rows.push_back(x.shape()[axis]);
  }
  order.insert(order.end(), axes.begin(), axes.end());
  const Node moved = ops::permute(x, order);
  rows.push_back(ir::product({moved.shape().end() - std::ssize(axes), moved.shape().end()}));
  const Node lines = ops::reshape(moved, rows);
  const Node others = product_before(lines) * reversed(product_before(reversed(lines)));
  return ops::permute(ops::reshape(others, moved.shape()), ops::inverse(order));
}

}  // namespace

Node sum_from_the_end(const Node& x) { return reversed(scan(Op::Add, reversed(x))); }

Node product_gradient(const Node& node, const Node& seed) {
  const Node& x = node[0];
  const Ints& axes = node.as<ir::ReduceInfo>().axes;
  const auto spread = [&](const Node& y) { return ops::broadcast_to("grad", y, x.shape()); };
  if (!may_divide()) return spread(seed) * product_of_others(x, axes);
  const Node zero = eq(x, 0);
  const Node divisor = ir::where(zero, like(x, 1), x);
  const Node zeros = ops::reduce(Op::Add, ir::cast(zero, DType::Int64), axes);
  const Node others = ir::where(eq(zeros, 1), seed * ops::reduce(Op::Mul, divisor, axes), like(x, 0));
  return ir::where(zero, spread(others), spread(seed * node) / divisor);
}

Node running_product_gradient(const Node& node, const Node& seed) {
  const Node& x = node[0];
  if (!may_divide()) {
    // Solves tail[i] = seed[i] + x[i + 1] * tail[i + 1] by doubling the distance that each element has covered.
    Node tail = seed;
    Node factor = shifted(x, 1, 0);
    for (std::int64_t distance = 1; distance < x.shape().back().max(); distance *= 2) {
      const Node reaches = ir::lt(ops::iota(x.shape(), x.rank() - 1) + distance, x.shape().back());
      tail = ir::where(reaches, tail + factor * shifted(tail, distance, 0), tail);
      factor = factor * shifted(factor, distance, 0);
    }
    return product_before(x) * tail;
  }
  const Node zero = eq(x, 0);
  const Node first_zero = zero & eq(scan(Op::Add, ir::cast(zero, DType::Int64)), 1);
  const Node without_it = scan(Op::Mul, ir::where(first_zero, like(x, 1), x));
  return ir::where(first_zero, sum_from_the_end(seed * without_it),
                   sum_from_the_end(seed * node) / ir::where(zero, like(x, 1), x));
}

}  // namespace pellucid::gradient
