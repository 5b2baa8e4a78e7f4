#include "tile/tile.h"

#include "pellucid/symbolic/simplify.h"
#include "tile/contraction.h"
#include "tile/map_reduce.h"
#include "tile/ordered.h"
#include "tile/streaming.h"

namespace pellucid::tile {
namespace {

using namespace ir;

Tiled build(const Node& kernel, int slots, const Target& target) {
  if (kernel.as<std::string>() == "scatter") return scatter(kernel, target);
  Nodes reductions;
  for (const Node& node : toposort(kernel)) {
    if (node.is(Op::Scan)) return scan(kernel, node, target);
    if (node.is(Op::Sort)) return sort(kernel, node, slots, target);
    if (node.is(Op::Attend)) return stream(kernel, node, target);
    if (node.is(Op::Reduce)) reductions.push_back(node);
  }
  if (reductions.size() == 1) {
    const Nodes ranges(kernel.sources().begin() + 1, kernel.sources().end());
    if (auto product = find_contraction(reductions[0], ranges, kernel[0])) return contract(*std::move(product), target);
  }
  return map_and_reduce(kernel, target);
}

}  // namespace

Tiled tile(const Node& kernel, int slots, const Target& target) {
  Tiled tiled = build(kernel, slots, target);
  tiled.grid = simplify(tiled.grid);
  tiled.decisions.push_back({.site = "tile",
                             .op = tiled.grid.as<GridInfo>().name,
                             .chose = describe(tiled.plan),
                             .because = "it is the default plan for this shape and target"});
  return tiled;
}

}  // namespace pellucid::tile
