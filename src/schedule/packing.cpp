#include "schedule/packing.h"

#include "ops/calls.h"
#include "ops/movement.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "symbolic/coordinates.h"
#include "tile/blocked_plan.h"

namespace pellucid::schedule {

using namespace ir;

Node stored(const Node& x) {
  return x.is(Op::Param) || is_stored(x) ? x : Node(Op::Call, x.type(), {x}, std::string("stored"));
}

bool is_stored(const Node& node) { return ops::is_call(node, "stored"); }

Node laid_out(const Node& terms) { return {Op::Call, terms.type(), {terms}, std::string("laid_out")}; }

bool is_laid_out(const Node& node) { return ops::is_call(node, "laid_out"); }

Node with_contiguous_rows(const Node& x) {
  Nodes at;
  for (const Node& extent : x.shape())
    at.push_back(is_constant(extent, 1) ? index(0) : range(static_cast<int>(at.size()), extent));
  const Node last = at.back();
  Node base = x;
  for (; is_view(base); base = Node(base[0])) at = source_coordinates(base, at);
  if (base.rank() == 0 || base.dtype() == DType::Index) return stored(x);
  if (last.is(Op::Range)) {
    const Node stride = stride_of(simplify(flatten(at, base.shape())), last);
    if (!stride || !is_constant(stride, 1)) return stored(x);
  }
  return viewed_like(x, stored(base));
}

Node packed(const Node& matrices, DType sum, const Target& target) {
  const Node& stack = matrices.shape()[0];
  const Node& columns = matrices.shape()[1];
  const Node& depth = matrices.shape()[2];
  const int width = columns.is(Op::Const) ? tile::panel_width(columns.number(), sum, target) : 0;
  if (width == 0) return with_contiguous_rows(matrices);
  const Node panels = simplify(ceil_div(columns, width));
  const Node whole = pad(matrices, 1, panels * width, constant(matrices.dtype(), 0));
  const Ints turn{0, 1, 3, 2};
  const Node copy = stored(ops::permute(ops::reshape(whole, {stack, panels, index(width), depth}), turn));
  return crop(ops::reshape(ops::permute(copy, turn), whole.shape()), matrices.shape());
}

}  // namespace pellucid::schedule
