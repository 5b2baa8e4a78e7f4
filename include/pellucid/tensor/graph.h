#pragma once

#include <cstdint>
#include <vector>

#include "pellucid/runtime/executable.h"
#include "pellucid/runtime/origins.h"
#include "pellucid/tensor/tensor.h"

/// Where tensors meet the runtime: for tools, and for exchanging memory with other libraries.
namespace pellucid {

struct CallForm;

/// A graph with everything that a run of it needs: `make_executable(outputs, *device, options)->run(inputs, bindings)`.
/// Tensors still hold the inputs, so whoever runs it must copy the donated ones first.
struct BoundGraph {
  ir::Node outputs;  ///< A Tuple, over Params and Symbols.
  Device* device = nullptr;
  ExecutableOptions options;
  std::vector<BufferPtr> inputs;
  ir::Bindings bindings;
  std::shared_ptr<const Origins> origins;  ///< Null unless the graph was captured.
  std::shared_ptr<const CallForm> form;    ///< Likewise. It is for `export_function`.
};

/// Runs the graph on copies of the inputs that it writes, waits, and drops the results.
void run_on_copies(const BoundGraph& graph);

/// The graph that computes the tensors, which lie on one device.
BoundGraph bind_graph(const Tensors& tensors);

/// A tensor over memory that someone else may also see. Element `i` along an axis lies `i * stride` elements past
/// element `first` of the buffer. Without strides, it is dense and row-major.
Tensor from_buffer(const BufferPtr& buffer, const Shape& shape, const std::vector<std::int64_t>& strides = {},
                   std::int64_t first = 0);

/// Computes the tensor and gives its own memory, dense and row-major, without waiting. What is written there shows in
/// this tensor, and in no tensor that was made from it before.
BufferPtr share_buffer(const Tensor& x);

}  // namespace pellucid
