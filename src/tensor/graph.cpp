#include "pellucid/tensor/graph.h"

namespace pellucid {

void run_on_copies(const BoundGraph& graph) {
  std::vector<BufferPtr> inputs = graph.inputs;
  for (const int slot : graph.options.donated) {
    inputs.at(slot) = graph.device->create_buffer(inputs.at(slot)->size(), inputs[slot]->dtype());
    inputs[slot]->copy_from(*graph.inputs[slot]);
  }
  const ExecutablePtr executable = make_executable(graph.outputs, *graph.device, graph.options);
  const OriginsScope origins(graph.origins.get());
  for (const BufferPtr& result : executable->run(inputs, graph.bindings)) result->wait();
}

}  // namespace pellucid
