#include "compile/requirements.h"

#include <fmt/core.h>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid {

using namespace ir;

std::vector<Requirement> requirements_of(const Node& outputs) {
  std::vector<Requirement> requirements;
  NodeSet seen;
  Rewriter simplify(simplify_rules());
  for (const Node& node : toposort(outputs)) {
    if (!node.is(Op::Slice) && !node.is(Op::Update)) continue;
    const bool reads = node.is(Op::Slice);
    for (int axis = 0; axis < node.rank(); ++axis) {
      const Node& extent = node[0].shape()[axis];
      const Node& count = (reads ? node : node[1]).shape()[axis];
      const Node& first = node[reads ? 1 : 2][axis];
      const Node last = first + (count - 1) * node.as<Ints>()[axis];
      const Node inside = le(0, first) & lt(first, extent) & le(0, last) & lt(last, extent);
      const Node condition = simplify(le(0, count) & (le(count, 0) | inside));
      if (is_constant(condition, 1) || !seen.insert(condition).second) continue;
      requirements.push_back(
          {condition, fmt::format("{} reaches outside axis {} of its tensor", reads ? "a slice" : "a write", axis)});
    }
  }
  return requirements;
}

}  // namespace pellucid
