#include "pellucid/tensor/explain.h"

namespace pellucid {

Explanation explain(const BoundGraph& graph, const ExplainOptions& options) {
  const auto work = [&] {
    std::vector<BufferPtr> inputs = graph.inputs;
    for (const int slot : graph.options.donated) {
      inputs.at(slot) = graph.device->create_buffer(inputs.at(slot)->size(), inputs[slot]->dtype());
      inputs[slot]->copy_from(*graph.inputs[slot]);
    }
    const ExecutablePtr executable = make_executable(graph.outputs, *graph.device, graph.options);
    for (const BufferPtr& result : executable->run(inputs, graph.bindings)) result->wait();
  };
  return explain(work, options);
}

}  // namespace pellucid
