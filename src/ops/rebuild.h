#pragma once

#include "ops/check.h"

/// A Call's definition is written in terms of its operands and their shapes. A pass that replaces the operands makes
/// the Call anew with these.
namespace pellucid::ops {

/// `operands` are all the sources after the definition.
Node rebuilt_attention(const Node& call, const Nodes& operands);

/// The operands may differ from the call's own in their batch and their channels.
Node rebuilt_convolution(const Node& call, const Node& x, const Node& other);

}  // namespace pellucid::ops
