#include "runtime/bad_indices.h"

#include "schedule/order.h"

namespace pellucid {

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
    const bool in_place = plan.buffers[plan.outputs[i]].kind == PlannedBuffer::Kind::Input;
    if (in_place && schedule::replaces_floats(outputs[i])) return true;
  }
  return false;
}

}  // namespace pellucid
