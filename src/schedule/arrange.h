#pragma once

#include "pellucid/base/decision.h"
#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

struct Arranged {
  ir::Node outputs;
  ir::NodeMap<ir::Node> origin;  ///< For a tensor that was rewritten, the one in the given graph whose work it does.
  std::vector<Decision> decisions;
};

/// Chooses the order in which the axes of tensors lie in memory. A convolution wants its channels innermost, and what
/// is computed from its result keeps that order, so a network is transposed only where it begins and ends.
/// The result has the same values, and holds no Call{"convolution"}.
Arranged arrange(const ir::Node& outputs, const Target& target);

}  // namespace pellucid::schedule
