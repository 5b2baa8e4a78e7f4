#include "runtime/bad_indices.h"

namespace pellucid {
namespace {

bool keeps_a_part(ir::Node tensor) {
  while (tensor.is(ir::Op::Reshape) || tensor.is(ir::Op::Permute)) tensor = ir::Node(tensor[0]);
  return tensor.is(ir::Op::Param) || tensor.is(ir::Op::Scatter) ||
         (tensor.is(ir::Op::Update) && tensor[1].shape() != tensor.shape());
}

}  // namespace

ir::NodeMap<int> error_sources(const ir::Node& outputs) {
  ir::NodeMap<int> sources;
  for (const ir::Node& node : ir::toposort(outputs)) {
    int own = node.is(ir::Op::Param) ? static_cast<int>(node.number()) : kNoInput;
    if (node.is(ir::Op::Gather) || node.is(ir::Op::Scatter) || node.is(ir::Op::Custom)) own = kWholeCall;
    for (const ir::Node& source : node.sources()) {
      const int other = sources.at(source);
      if (other != kNoInput) own = own == kNoInput || own == other ? other : kWholeCall;
    }
    sources.emplace(node, own);
  }
  return sources;
}

bool replaces_state(const Compiled& plan, const ir::Node& outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const ir::Node& output = outputs[i];
    const bool in_place = plan.buffers[plan.outputs[i]].kind == PlannedBuffer::Kind::Input;
    if (in_place && is_float(output.dtype()) && !keeps_a_part(output)) return true;
  }
  return false;
}

}  // namespace pellucid
