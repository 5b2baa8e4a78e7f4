#pragma once

#include "pellucid/runtime/verify.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {

/// Verifies one graph, such as `jit(function).bind(arguments...)`. It runs on copies of the inputs that it writes, so
/// no tensor changes, and no optimizer or random state advances.
VerifyReport verify(const BoundGraph& graph, const VerifyOptions& options = {});

}  // namespace pellucid
