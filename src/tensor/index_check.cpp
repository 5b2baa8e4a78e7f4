#include "pellucid/tensor/index_check.h"

#include <algorithm>

#include "ops/movement.h"
#include "ops/reduce.h"
#include "pellucid/ir/graph.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tensor/builder.h"

namespace pellucid {
namespace {

using namespace ir;

constexpr std::int64_t kMostElements = 1 << 20;

bool is_quick(const Node& node) {
  if (is_float(node.dtype()) || node.is(Op::Sort)) return false;
  return node.is(Op::Expand) || node.is(Op::Reshape) || typical(product(node.shape())) <= kMostElements;
}

/// Whether any of the indices lies outside an axis, as an int32.
Node any_outside(Node indices, const Node& extent) {
  while (indices.is(Op::Expand) || indices.is(Op::Reshape) || indices.is(Op::Permute)) indices = Node(indices[0]);
  const Node wide = cast(indices, DType::Int64);
  const Node limit = cast(extent, DType::Int64);
  const Node outside = lt(wide, is_unsigned(indices.dtype()) ? constant(DType::Int64, 0) : -limit) | le(limit, wide);
  const Node row = ops::reshape(cast(outside, DType::Int32), {product(outside.shape())});
  return ops::reshape(ops::reduce(Op::Max, row, {0}), {});
}

}  // namespace

Tensor indices_fit(const Tensors& results) {
  Builder builder("indices_fit");
  Nodes roots;
  for (const Tensor& result : results) roots.push_back(builder.node(result));
  Node outside;
  for (const Node& node : toposort(tuple(roots))) {
    if (node.is(Op::Custom)) return {};
    if (!node.is(Op::Gather) && !node.is(Op::Scatter)) continue;
    const Node found = any_outside(node[1], node[0].shape()[node.is(Op::Gather) ? node.number() : 0]);
    outside = outside ? maximum(outside, found) : found;
  }
  if (!outside || !std::ranges::all_of(toposort(outside), is_quick)) return {};
  return builder.tensor(le(outside, 0));
}

}  // namespace pellucid
