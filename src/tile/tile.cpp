#include "tile/tile.h"

#include "pellucid/symbolic/simplify.h"
#include "tile/chain.h"
#include "tile/contraction.h"
#include "tile/convolution.h"
#include "tile/map_reduce.h"
#include "tile/ordered.h"
#include "tile/rows.h"
#include "tile/streaming.h"

namespace pellucid::tile {
namespace {

using namespace ir;

Tiled build(const Node& kernel, int slots, const Target& target, const Planner& planner) {
  if (kernel.as<std::string>() == "scatter") return scatter(kernel, target);
  if (kernel.as<std::string>() == kTallied) return map_and_reduce(kernel, target, planner);
  Nodes reductions;
  for (const Node& node : toposort(kernel)) {
    if (node.is(Op::Scan)) return scan(kernel, node, target);
    if (node.is(Op::Sort)) return sort(kernel, node, slots, target);
    if (node.is(Op::Attend)) return stream(kernel, target, planner);
    if (node.is(Op::Reduce)) reductions.push_back(node);
  }
  if (kernel.as<std::string>() == "attention" && !reductions.empty()) return stream(kernel, target, planner);
  if (kernel.as<std::string>() == "chain" && !reductions.empty()) return chain(kernel, target, planner);
  if (reductions.size() == 1) {
    const Nodes ranges(kernel.sources().begin() + 1, kernel.sources().end());
    std::optional<Contraction> product = find_convolution(reductions[0], ranges, kernel[0], target);
    if (!product) product = find_contraction(reductions[0], ranges, kernel[0]);
    if (product) {
      if (std::optional<Tiled> tiled = contract(*std::move(product), target, planner)) return *std::move(tiled);
    }
  }
  return map_and_reduce(kernel, target, planner);
}

}  // namespace

Tiled tile(const Node& kernel, int slots, const Target& target, const Planner& planner) {
  Tiled tiled = build(kernel, slots, target, planner);
  tiled.grid = simplify(tiled.grid);
  Decision decision{.site = "tile",
                    .op = tiled.grid.as<GridInfo>().name,
                    .chose = describe(tiled.plan),
                    .because = "it is the default plan for this shape and target"};
  if (decision.chose == planner.wanted()) {
    decision.because = "it was tuned or pinned for this kernel";
  } else if (!planner.wanted().empty()) {
    decision.instead_of = planner.wanted();
    decision.because = "its family does not offer the plan that was tuned or pinned";
    decision.slow_path = true;
  }
  tiled.decisions.push_back(std::move(decision));
  return tiled;
}

}  // namespace pellucid::tile
