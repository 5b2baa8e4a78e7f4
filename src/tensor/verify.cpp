#include "pellucid/tensor/verify.h"

#include "base/fail.h"
#include "base/float_environment.h"
#include "pellucid/ir/build.h"
#include "tensor/call_form.h"

namespace pellucid {

VerifyReport verify(const BoundGraph& graph, const VerifyOptions& options) {
  return verify([&] { run_on_copies(graph); }, options);
}

std::vector<interp::Array> oracle_results(const BoundGraph& graph) {
  if (!graph.form) fail<ValueError>("oracle_results: the graph is not that of a jitted function");
  ir::Nodes results;
  for (const CallForm::Output& each : graph.form->outputs) {
    if (each.output >= 0 && !each.written) results.push_back(graph.outputs[each.output]);
  }
  std::vector<std::vector<std::byte>> copies(graph.inputs.size());
  std::vector<interp::Memory> inputs(copies.size());
  for (std::size_t slot = 0; slot < copies.size(); ++slot) {
    if (!graph.inputs[slot]) continue;
    copies[slot].resize(graph.inputs[slot]->bytes());
    graph.inputs[slot]->copy_out(copies[slot].data(), copies[slot].size());
    inputs[slot].bytes = copies[slot];
  }
  const StandardFloats floats;
  return interp::run_tensor(ir::tuple(results), inputs, graph.bindings,
                            {.mode = interp::Mode::Bounded, .numerics = graph.options.numerics});
}

}  // namespace pellucid
