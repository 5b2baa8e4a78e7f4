#pragma once

#include "pellucid/runtime/tune.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {

/// Tunes the kernels of a graph, which runs on copies of the inputs that it writes.
inline TuneReport tune(const BoundGraph& graph, const TuneOptions& options = {}) {
  return tune([&] { run_on_copies(graph); }, options);
}

}  // namespace pellucid
