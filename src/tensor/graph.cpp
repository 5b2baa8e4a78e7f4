#include "pellucid/tensor/graph.h"

#include "tensor/evaluate.h"

namespace pellucid {

void run_on_copies(const BoundGraph& graph) {
  std::vector<BufferPtr> inputs = graph.inputs;
  for (const int slot : graph.options.donated) inputs.at(slot) = copy_of(*graph.inputs.at(slot), *graph.device);
  const ExecutablePtr executable = make_executable(graph.outputs, *graph.device, graph.options);
  const OriginsScope origins(graph.origins.get());
  for (const BufferPtr& result : executable->run(inputs, graph.bindings)) result->wait();
}

}  // namespace pellucid
