#pragma once

#include "ops/math.h"

/// The gradient rules. Each gives what one source of a node gets when the node's own gradient is `seed`, which has the
/// node's type and shape. They build ordinary nodes, so a gradient has gradients too. Null stands for zero.
namespace pellucid::gradient {

using ir::Node;
using ir::Nodes;
using ir::Op;

Node arithmetic_gradient(const Node& node, std::size_t source, const Node& seed);

/// Whether the elementwise function of that name has a rule, because differentiating its definition would give NaN,
/// lose accuracy, or differ from PyTorch at a kink.
bool has_function_rule(std::string_view name);
/// For Call{name}(definition, operands...).
Node function_gradient(const Node& call, std::size_t source, const Node& seed);

/// For movement other than a Concat, writes, reductions and scans.
Node array_gradient(const Node& node, std::size_t source, const Node& seed);
/// Those of all its sources at once, since each part starts where the one before it ends.
Nodes concat_gradients(const Node& node, const Node& seed);

/// The gradients of slices that lie apart along one axis, joined in place of added. Null for any others.
Node sum_of_paddings(const Node& a, const Node& b);

inline Node only_where(const Node& condition, const Node& x) { return ir::where(condition, x, ops::like(x, 0)); }

/// `value` at each element of a tensor like `x`.
Node filled_like(const Node& x, double value);

/// For a Reduce and a Scan by Mul.
Node product_gradient(const Node& node, const Node& seed);
Node running_product_gradient(const Node& node, const Node& seed);
/// The running sums of the last axis, backwards.
Node sum_from_the_end(const Node& x);

}  // namespace pellucid::gradient
