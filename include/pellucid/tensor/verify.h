#pragma once

#include "pellucid/interp/interp.h"
#include "pellucid/runtime/verify.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {

/// Verifies one graph, such as `jit(function).bind(arguments...)`. It runs on copies of the inputs that it writes, so
/// no tensor changes, and no optimizer or random state advances.
VerifyReport verify(const BoundGraph& graph, const VerifyOptions& options = {});

/// The bounded oracle's value of each tensor that a captured function returns, computed from its inputs alone. The
/// radii hold however the graph is fused, so they add up along it. No kernel runs, and no tensor changes.
std::vector<interp::Array> oracle_results(const BoundGraph& graph);

}  // namespace pellucid
