#pragma once

#include "ops/check.h"

/// Products. Each is Reduce{Add}(Mul(Expand(a), Expand(b))) over widened operands, which is what the scheduler
/// recognises as a contraction.
namespace pellucid::ops {

/// The product of [batch..., m, k] and [batch..., k, n] in the type that it accumulates in.
Node wide_matmul(std::string_view op, const Node& a, const Node& b);

Node matmul(const Node& a, const Node& b);
/// `bias` may be null.
Node linear(const Node& x, const Node& weight, const Node& bias);
Node vecdot(const Node& a, const Node& b, int axis);
Node tensordot(const Node& a, const Node& b, const std::vector<int>& a_axes, const std::vector<int>& b_axes);
Node einsum(std::string_view equation, const Nodes& operands);

}  // namespace pellucid::ops
