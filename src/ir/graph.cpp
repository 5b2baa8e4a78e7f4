#include "pellucid/ir/graph.h"

namespace pellucid::ir {

Nodes toposort(const Node& root, const NodePredicate& enter) {
  struct Frame {
    const Node* node;
    std::size_t next;
  };
  const auto open = [&](const Node& node) { return Frame{&node, !enter || enter(node) ? 0 : node.size()}; };
  Nodes order;
  NodeSet seen{root};
  std::vector<Frame> stack{open(root)};
  while (!stack.empty()) {
    Frame& top = stack.back();
    if (top.next == top.node->size()) {
      order.push_back(*top.node);
      stack.pop_back();
    } else if (const Node& source = (*top.node)[top.next++]; seen.insert(source).second) {
      stack.push_back(open(source));
    }
  }
  return order;
}

Nodes find_all(const Node& root, Op op) {
  Nodes found = toposort(root);
  std::erase_if(found, [&](const Node& node) { return !node.is(op); });
  return found;
}

Node transform(const Node& root, const std::function<Node(const Node&, Nodes)>& visit, const NodePredicate& enter) {
  NodeMap<Node> done;
  for (const Node& node : toposort(root, enter)) {
    Nodes sources = node.sources();
    if (!enter || enter(node)) {
      for (Node& source : sources) source = done.at(source);
    }
    done.emplace(node, visit(node, std::move(sources)));
  }
  return done.at(root);
}

Node substitute(const Node& root, const NodeMap<Node>& replacements) {
  const auto visit = [&](const Node& node, Nodes sources) {
    const auto found = replacements.find(node);
    return found != replacements.end() ? found->second : node.with_sources(std::move(sources));
  };
  return transform(root, visit, [&](const Node& node) { return !replacements.contains(node); });
}

}  // namespace pellucid::ir
