#pragma once

#include "pellucid/runtime/explain.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {

/// Explains one graph, such as a jitted function's `bind(arguments...)`. It runs on copies of the inputs that it
/// writes, so no tensor changes.
Explanation explain(const BoundGraph& graph, const ExplainOptions& options = {});

}  // namespace pellucid
