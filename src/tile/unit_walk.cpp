#include "tile/unit_walk.h"

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::tile {

using namespace ir;

RowWalk::RowWalk(Nodes batch, const Node& row, const Plan& plan, int processors)
    : batch_(std::move(batch)),
      rows_(plan.rows),
      band_(plan.band),
      processors_(processors),
      tiles_(simplify(ceil_div(row[0], plan.rows))),
      runs_(simplify(ceil_div(tiles_, plan.band))),
      units_(simplify(product(extents_of(batch_)) * runs_)) {}

int RowWalk::band(const Nodes& batch, const Node& row, int rows, int processors) {
  return typical(product(extents_of(batch))) * divide_up(typical(row[0]), rows) > processors ? 2 : 1;
}

void RowWalk::run(Builder& builder, const std::function<void(const Places&, const Node&)>& body) const {
  builder.share_out(units_, [&](const Node& unit) {
    Nodes extents = extents_of(batch_);
    extents.push_back(maximum(runs_, 1));
    const Nodes at = unflatten(unit, extents);
    builder.loop(Span(tiles_, band_, at.back()).length, [&](const Node& end) {
      body(inside(batch_, at), simplify(maximum(at.back() * end + (tiles_ - 1 - at.back()) * (1 - end), 0) * rows_));
    });
  });
}

}  // namespace pellucid::tile
