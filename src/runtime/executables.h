#pragma once

#include "pellucid/runtime/executable.h"

/// The kinds of executable.
namespace pellucid {

/// Launches compiled kernels.
ExecutablePtr make_replay(Compiled compiled, const ir::Node& outputs, Device& device, const Numerics& numerics = {});

/// Compiles the graph with the plans that are tuned or pinned at each call, and replays it.
ExecutablePtr make_planned(const ir::Node& outputs, Device& device, const ExecutableOptions& options);

/// Throws inside a ForbidCompilation.
void check_compilation_allowed(const std::string& cause);

/// Hands the tensor stage to a back end that evaluates it.
ExecutablePtr make_evaluation(const ir::Node& outputs, Device& device);

/// `inputs[slot]`. Throws unless it is on the device and has at least `elements` of that type.
const BufferPtr& checked_input(std::span<const BufferPtr> inputs, std::size_t slot, const Device& device, DType dtype,
                               std::int64_t elements);

/// The number of elements of a tensor, as an index expression.
ir::Node element_count(const ir::Node& tensor);

}  // namespace pellucid
