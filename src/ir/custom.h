#pragma once

#include <string>
#include <vector>

#include "pellucid/ir/node.h"

/// What a Custom node holds. Its kernel is text, so that no walk over a tensor graph meets another stage's nodes.
namespace pellucid::ir {

struct CustomKernel {
  /// A Grid whose body is what each thread runs: the ops of a program inside Block, For and If, with untyped indices.
  /// The Param after those of the tensors, if there is one, is the error word.
  Node grid;
  int subgroup = 0;  ///< The width of subgroup that it was written for, or 0 if any will do.
};

/// `scalars` gives each Symbol of the grid's floats the expression that it stands for. Any other stands for itself.
Node make_custom(const CustomKernel& kernel, const std::vector<std::pair<Node, Node>>& scalars, const Nodes& tensors);

/// With the scalars put back in.
CustomKernel kernel_of(const Node& custom);

/// The slots that a custom kernel's grid writes to, ascending, with that of the error word.
std::vector<int> written_slots(const Node& grid);

Node output_of(const Node& custom, int slot);

/// The end of the last Local in a graph.
std::int64_t local_bytes_of(const Node& root);

/// The tensor whose memory a write starts from. Null unless the node is an Update, a Scatter or an Output.
Node old_value_of(const Node& tensor);

}  // namespace pellucid::ir
