#include "grad/checkpoint.h"

#include <atomic>

#include "ops/calls.h"
#include "pellucid/ir/graph.h"

namespace pellucid::gradient {

using ir::Node;
using ir::Nodes;

Node checkpoint_input(const Node& x) {
  static std::atomic<std::int64_t> count{0};
  return ops::named("checkpoint_input", x, {ir::index(count++)});
}

Node checkpoint_result(const Node& result, const Nodes& inputs) { return ops::named("checkpoint", result, inputs); }

Recomputation recomputed(const Node& call, const Node& seed) {
  ir::NodeMap<Node> later;
  for (const Node& input : std::span(call.sources()).subspan(1)) later.emplace(input, after(input, {seed}));
  Recomputation again;
  ir::NodeSet fresh;
  const auto visit = [&](const Node& node, Nodes sources) {
    Node made = later.contains(node) ? later.at(node) : node.with_sources(std::move(sources));
    if (made != node && fresh.insert(made).second) again.order.push_back(made);
    return made;
  };
  again.result = ir::transform(call[0], visit, [&](const Node& node) { return !later.contains(node); });
  ir::NodeSet listed;
  for (const Node& node : again.order) {
    for (Node source : node.is(ir::Op::After) ? Nodes{} : node.sources()) {
      if (fresh.contains(source) || later.contains(source)) continue;
      // The gradient of a broadcast goes straight to its source.
      while (source.is(ir::Op::Expand)) source = Node(source[0]);
      if (listed.insert(source).second) again.shared.push_back(source);
    }
  }
  return again;
}

Node after(const Node& x, const Nodes& others) {
  if (x.rank() == 0 || others.empty()) return x;
  Nodes sources{x};
  sources.insert(sources.end(), others.begin(), others.end());
  return {ir::Op::After, x.type(), std::move(sources)};
}

}  // namespace pellucid::gradient
