#pragma once

#include <vector>

#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

struct Separated {
  ir::Node outputs;
  /// Tensors over the constant Params alone. The outputs take the value of number i as the Param `first_free + i`.
  ir::Nodes constants;
  ir::NodeMap<ir::Node> origin;  ///< For a tensor of the outputs, the one in the given graph whose work it does.
};

/// Cuts out the work that is the same in every call while the Params in `constant_slots` keep their values. That
/// includes packing the constant operands of products. It leaves in what would take more memory than its sources, and
/// outputs that depend on nothing else.
Separated separate_constants(const ir::Node& outputs, const std::vector<int>& constant_slots, int first_free,
                             const Target& target);

}  // namespace pellucid::schedule
