#pragma once

#include "ops/check.h"

/// Parts of a graph that the backward pass computes again, so that nothing inside them is kept for it.
namespace pellucid::gradient {

/// Marks an input of such a part.
ir::Node checkpoint_input(const ir::Node& x);

/// Call{"checkpoint"}(result, marked inputs...).
ir::Node checkpoint_result(const ir::Node& result, const ir::Nodes& inputs);

struct Recomputation {
  ir::Node result;
  ir::Nodes order;   ///< The new nodes, each after its sources.
  ir::Nodes shared;  ///< The old nodes that they use, apart from the inputs: weights, mostly.
};

/// The result of that Call, as new nodes that are computed from the same inputs once `seed` is there.
Recomputation recomputed(const ir::Node& call, const ir::Node& seed);

/// `x`, ordered after the others.
ir::Node after(const ir::Node& x, const ir::Nodes& others);

}  // namespace pellucid::gradient
