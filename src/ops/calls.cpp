#include "ops/calls.h"

#include "ops/collectives.h"
#include "pellucid/ir/graph.h"

namespace pellucid::ops {
namespace {

thread_local int depth = 0;

}  // namespace

Differentiating::Differentiating() { ++depth; }

Differentiating::~Differentiating() { --depth; }

bool is_differentiating() { return depth > 0; }

int differentiation_depth() { return depth; }

Node named(std::string_view name, const Node& definition, Nodes arguments) {
  if (depth == 0) return definition;
  arguments.insert(arguments.begin(), definition);
  return {Op::Call, definition.dtype(), std::move(arguments), std::string(name)};
}

Node without_annotations(const Node& root) {
  return ir::transform(root, [](const Node& node, Nodes sources) {
    // A placement is for the pass that partitions a graph, which removes it.
    return is_annotation(node) && !is_placed_like(node) ? sources[0] : node.with_sources(std::move(sources));
  });
}

}  // namespace pellucid::ops
