#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

namespace pellucid::render::spirv {

constexpr bool may_expand(ir::Op op) {
  return (op >= ir::Op::Sqrt && op <= ir::Op::Erf) || op == ir::Op::Div || op == ir::Op::Pow || op == ir::Op::Cast;
}

/// An arithmetic node written in simpler ones over the same sources, or null where SPIR-V's own instruction is good
/// enough. Vulkan promises few digits of its functions, and has none for float64. In the result, a Div, Sqrt or Exp2
/// that carries an Accuracy stands for the hardware's instruction.
ir::Node expansion_of(const ir::Node& node, const Target& target);

}  // namespace pellucid::render::spirv
