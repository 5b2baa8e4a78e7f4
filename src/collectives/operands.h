#pragma once

#include <span>

#include "pellucid/ir/graph.h"

/// A tensor graph as data flow, for the passes that cut it up.
namespace pellucid::collectives {

using ir::Node;
using ir::Nodes;
using ir::Op;

/// The tensors that a node computes with: no shape, start, device, or definition of a Call that has a schedule.
std::span<const Node> operands_of(const Node& node);

/// The same op over other operands, with a result of that shape.
Node with_operands(const Node& node, const Nodes& operands, const Nodes& shape);

/// The tensors that a Tuple of outputs needs, each after its operands.
Nodes tensors_of(const Node& outputs);

/// Whether the node only says where to find its elements in its first operand.
bool is_view(const Node& node);

/// For a symbolic shape, at the size that plans are made for.
double bytes_of(const Node& tensor);

}  // namespace pellucid::collectives
