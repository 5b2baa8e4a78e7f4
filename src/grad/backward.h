#pragma once

#include <functional>

#include "ops/check.h"

/// Reverse-mode differentiation of tensor-stage graphs. Its functions are for use inside an ops::Differentiating.
namespace pellucid::gradient {

/// `x` under an identity of its own. Nodes are interned, so without one a gradient could not tell an argument from
/// another tensor with the same value.
ir::Node variable(const ir::Node& x);

/// Whether any variable is among the node's sources, however far down.
bool has_variable(const ir::Node& root);

/// Gives the gradients of a Call's sources from its own, in the order of the sources. Null stands for zero.
using CustomRule = std::function<ir::Nodes(const ir::Node& call, const ir::Node& seed)>;

/// Call{"custom"}(definition, index, arguments...), whose gradients come from the CustomRule that `gradients` gets.
ir::Node custom(const ir::Node& definition, std::int64_t index, const ir::Nodes& arguments);

/// The gradient of a float without axes with respect to each of the variables.
ir::Nodes gradients(const ir::Node& output, const ir::Nodes& variables, const CustomRule& custom_rule);

}  // namespace pellucid::gradient
