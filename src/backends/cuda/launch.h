#pragma once

#include "backends/cuda/context.h"
#include "pellucid/device/backend.h"

namespace pellucid::cuda {

/// A tensor map cannot have an extent of 0, so an empty view is a single element of one of these instead.
struct EmptyViews {
  void* zeros = nullptr;  ///< For loads.
  void* sink = nullptr;   ///< For stores.
};

/// Whether a graph lets the kernel start while the one before it ends, and the next one while it ends itself.
bool starts_early(const CompiledKernel& kernel);

std::unique_ptr<LoadedModule> load_cubin(Context& context, const Binary& binary, EmptyViews empty);

/// The nodes' kernels come from load_cubin().
std::unique_ptr<NativeGraph> record_graph(Context& context, std::span<const NativeGraph::Node> nodes);

}  // namespace pellucid::cuda
