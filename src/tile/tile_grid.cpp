#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/contraction.h"

namespace pellucid::tile {

using namespace ir;

TileGrid::TileGrid(const Contraction& product, const Plan& plan)
    : batch(product.batch),
      plan(plan),
      rows(simplify(ceil_div(product.m[0], plan.rows * plan.cluster))),
      columns(simplify(ceil_div(product.n[0] - plan.fringe, plan.columns))),
      units(simplify(ir::product(extents_of(batch)) * rows * columns)) {}

TileGrid::Position TileGrid::locate(const Node& unit, const Node& rank) const {
  const Node down = maximum(rows, 1);
  const Node across = maximum(columns, 1);
  Nodes extents = extents_of(batch);
  extents.push_back(down * across);
  const Nodes at = unflatten(unit, extents);
  const Node first = at.back() / (across * plan.band) * plan.band;
  const Node within = at.back() % (across * plan.band);
  const Node height = Span(rows, plan.band, first / plan.band).length;
  // The last step only tells the simplifier what is true already.
  const auto bounded = [](const Node& x, const Node& extent) { return minimum(x, extent - 1); };
  return {inside(batch, at), simplify((bounded(first + within % height, down) * plan.cluster + rank) * plan.rows),
          simplify(bounded(within / height, across) * plan.columns)};
}

}  // namespace pellucid::tile
