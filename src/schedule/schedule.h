#pragma once

#include <string>
#include <vector>

#include "pellucid/base/decision.h"
#include "pellucid/ir/graph.h"
#include "schedule/prepare.h"

namespace pellucid::schedule {

/// One launch of a kernel. Kernels are numbered canonically, so equal work gives the same node.
struct Step {
  ir::Node kernel;    ///< A Kernel, or a Custom over the slots.
  ir::Nodes slots;    ///< Its Params.
  ir::Nodes tensors;  ///< What each slot holds. Null for the error word.
  std::vector<int> written;
  ir::Nodes after;  ///< Tensors that must have been computed before it, although it may not read them.
  ir::Nodes fused;
  std::vector<std::string> ops;
  std::vector<Decision> decisions;
};

struct Schedule {
  std::vector<Step> steps;
  ir::NodeMap<ir::Node> overwrites;  ///< For a write that is made in place, the tensor whose memory it takes.
};

/// Splits a prepared tensor graph into kernels, in an order that respects reads and writes.
/// Each kernel meets kernel_spec().
Schedule schedule(const Prepared& graph, const std::vector<int>& donated);

}  // namespace pellucid::schedule
