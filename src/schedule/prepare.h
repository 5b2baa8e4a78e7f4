#pragma once

#include "pellucid/base/decision.h"
#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

struct Prepared {
  ir::Node outputs;
  ir::NodeSet stored;            ///< Tensors that a family needs to find in memory.
  ir::NodeSet shares;            ///< Those of them that hold the shares of a product along their first axis.
  ir::NodeSet inlined;           ///< Tensors that a family needs to find in its own expressions.
  ir::NodeMap<ir::Node> origin;  ///< For a tensor that was rewritten, the one of the same value in the given graph.
  std::vector<Decision> decisions;
  int max_buffers = 0;           ///< As in the Target.
  bool rounds_products = false;  ///< An epilogue overlaps the next tile only if it starts by rounding the sum.
  bool launches_cost = false;    ///< A launch takes longer than a little redundant work in each block.
};

/// Rewrites a tensor graph into one that the target's families can take: calls become their definitions unless they
/// have a schedule, long reductions are split, and operands are laid out for the copy engine.
Prepared prepare(const ir::Node& outputs, const Target& target);

}  // namespace pellucid::schedule
