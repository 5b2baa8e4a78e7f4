#pragma once

#include "backends/vulkan/memory.h"
#include "backends/vulkan/pipeline.h"

namespace pellucid::vulkan {

std::unique_ptr<LoadedModule> module_of(std::shared_ptr<const Pipeline> pipeline);

/// Records the launches once. Their arguments and grids lie in the device's memory, so an update is a small copy.
std::unique_ptr<NativeGraph> record_graph(Queue& queue, Memory& memory, std::span<const NativeGraph::Node> nodes);

}  // namespace pellucid::vulkan
