#include "grad/collectives.h"

#include "base/fail.h"
#include "ops/collectives.h"
#include "ops/math.h"

namespace pellucid::gradient {

using ir::Node;
using ir::Op;

Node collective_gradient(const Node& node, const Node& seed) {
  const Node& x = node[0];
  const ir::Nodes group = ops::group_of(node);
  if (node.is(Op::AllGather)) return ops::reduce_scatter(Op::Add, seed, x.shape(), group);

  const Op combine = node.as<ir::ReduceInfo>().op;
  if (combine == Op::Mul) fail<TypeError>("grad: a product across devices has no gradient");
  const bool scatters = node.is(Op::ReduceScatter);
  Node total = scatters ? ops::all_gather(seed, x.shape(), group) : ops::all_reduce(Op::Add, seed, group);
  if (combine == Op::Add) return total;
  // The members that hold the extreme share its gradient.
  const Node hit = ir::eq(x, scatters ? ops::all_gather(node, x.shape(), group) : node) | ops::isnan(x);
  const Node holders = ops::all_reduce(Op::Add, ir::cast(hit, x.dtype()), group);
  return ir::where(hit, total / holders, ops::like(x, 0));
}

}  // namespace pellucid::gradient
