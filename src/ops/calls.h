#pragma once

#include "ops/attention.h"
#include "ops/check.h"

/// Calls that only tell the gradient rules what a part of the graph means. named() makes them only while a
/// function is differentiated, so other graphs do not pay for them.
namespace pellucid::ops {

/// While one lives, this thread builds graphs that will be differentiated.
class Differentiating {
 public:
  Differentiating();
  Differentiating(const Differentiating&) = delete;
  Differentiating& operator=(const Differentiating&) = delete;
  ~Differentiating();
};

bool is_differentiating();
/// How many gradients will be taken of what is built now, counting one that is being taken.
int differentiation_depth();

/// Call{name}(definition, arguments...) while differentiating, and otherwise the definition.
Node named(std::string_view name, const Node& definition, Nodes arguments = {});

/// `x`, as a constant to every gradient.
inline Node detached(const Node& x) { return named("stop_gradient", x); }

inline bool is_call(const Node& node, std::string_view name) {
  return node.is(Op::Call) && node.as<std::string>() == name;
}

/// Whether the node is a Call whose name selects no schedule, so that a compiler needs only its definition.
inline bool is_annotation(const Node& node) {
  return node.is(Op::Call) && !streamed_kind(node) && !is_call(node, "convolution") && !is_call(node, "stored");
}

/// Replaces each of those by its definition.
Node without_annotations(const Node& root);

}  // namespace pellucid::ops
