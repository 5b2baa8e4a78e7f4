#pragma once

#include "pellucid/ir/scalar.h"

/// Passes that make graphs of equal structure the same node, so that they share an executable.
namespace pellucid {

struct Canonical {
  ir::Node outputs;
  ir::Nodes inputs;  ///< The Buffer or Param that each slot stands for.
};

/// Replaces Buffers and Params by Params that are numbered in the order in which the graph reaches them.
Canonical number_inputs(const ir::Node& outputs);

/// Replaces by symbols those numbers and slice positions that have kept changing between graphs that are otherwise
/// equal, and adds their values to `bindings`. So a loop over `data[i:i + n]` or `x * rate` stops compiling.
ir::Node lift_changing_constants(const ir::Node& outputs, ir::Bindings& bindings);

}  // namespace pellucid
