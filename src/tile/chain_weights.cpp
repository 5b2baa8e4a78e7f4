#include "tile/chain_weights.h"

#include "symbolic/coordinates.h"

namespace pellucid::tile {

using namespace ir;

SideLoads side_loads(const Chain& chain) {
  Nodes weights;
  for (const Chain::Mix& mix : chain.mixes) weights.push_back(mix.weight);
  SideLoads found;
  for (const Node& access : toposort(tuple(weights), [](const Node& node) { return !node.is(Op::Load); })) {
    if (!access.is(Op::Load) || is_half(access.dtype())) continue;
    if (!depends_on(access, chain.position)) {
      found.of_rows.push_back(access);
    } else if (!depends_on(access, chain.row) && size_of(access.dtype()) == 4) {
      found.of_positions.push_back(access);
    }
  }
  return found;
}

Results hold_rows(Builder& builder, const Chain& chain, const Nodes& loads, const Layout& square, const Places& batch,
                  const Node& first_row) {
  Results held;
  for (const Node& access : loads) {
    const Node tile = builder.tabulate(access.dtype(), square.reduced(1), [&](const Node& r, const Node& /*column*/) {
      return place(access, batch + Places{{chain.row, first_row + r, Edge::Clamped}});
    });
    held.emplace_back(access, [tile](const Node& r, const Node& /*column*/) { return read(tile, r, 0); });
  }
  return held;
}

void weigh(Builder& builder, const Chain& chain, const Nodes& weights, const Results& known, const Places& batch,
           const Node& first_row, const Node& start) {
  const Layout& square = layout_of(weights.front());
  const auto compute = [&](bool masks) {
    builder.map(square, [&](const Node& r, const Node& c) {
      NodeMap<Node> values;
      for (const auto& [node, value] : known) values.emplace(node, value(r, c));
      const Places at = batch + Places{{chain.row, first_row + r}, {chain.position, start + c}};
      Nodes stores;
      for (const Chain::Mix& mix : chain.mixes) {
        const Node& tile = weights[stores.size()];
        Node weight = place(mix.weight, at, values);
        if (masks) weight = chain.masked(weight, batch, first_row + r, start + c);
        stores.push_back(write(tile, r, c, cast(weight, tile.dtype())));
      }
      return statement(Op::Group, stores);
    });
  };
  // In code of its own, a mask runs among the exponentials, and before the weights are packed in pairs.
  const auto [first, limit] = chain.seen_by_all(batch, first_row, square.extent(0));
  builder.when(lt(start, first) | lt(limit, start + square.extent(1)), [&] { compute(true); }, [&] { compute(false); });
}

MapBody reader_of(const Node& tile) {
  return [tile](const Node& r, const Node& c) { return read(tile, r, c); };
}

}  // namespace pellucid::tile
