#pragma once

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "pellucid/ir/node_map.h"

/// Walks over graphs. None of them recurses, so a graph may be of any depth.
namespace pellucid::ir {

using NodePredicate = std::function<bool(const Node&)>;

/// Each node that `root` reaches, once, after its sources. Nodes that `enter` refuses are listed without their sources.
Nodes toposort(const Node& root, const NodePredicate& enter = {});

/// The nodes with that op in `root`, in dependency order.
Nodes find_all(const Node& root, Op op);

/// Rebuilds a graph from the leaves up. `visit` gets each node with its new sources, and returns what replaces it.
Node transform(const Node& root, const std::function<Node(const Node& node, Nodes sources)>& visit,
               const NodePredicate& enter = {});

/// Replaces the keys by their values, all at once. It does not look into the values, nor into a replaced node.
Node substitute(const Node& root, const NodeMap<Node>& replacements);

}  // namespace pellucid::ir
