#pragma once

#include <string_view>
#include <vector>

#include "tensor/cell.h"

namespace pellucid {

/// Replaces the cells' graphs by buffers, without waiting for the device. A formula that has no device yet goes to
/// `fallback`, or to the default device. It looks past any capture.
void evaluate(const std::vector<Cell*>& cells, Device* fallback = nullptr);

/// Whether this thread is outside `jit` and `grad`, where computing a tensor cuts no graph that is still being built.
bool is_eager();

/// Evaluates the tensors together, if is_eager().
void evaluate_if_eager(const Tensors& tensors);

/// The buffer that holds a tensor's value. Inside a capture, where only constants have a value, throws an error that
/// begins with `op`.
BufferPtr materialize(std::string_view op, const Tensor& x);

/// A buffer of the caller's own, with the same elements.
BufferPtr copy_of(const Buffer& buffer, Device& device);

/// Whether a kernel may overwrite the memory of a Buffer node that nothing else refers to.
bool is_writable(const ir::Node& buffer_node);

/// Records that a write could not be made in place.
void note_copy(std::string_view op, const ir::Node& buffer_node);

}  // namespace pellucid
