#include "tensor/scalar_program.h"

namespace pellucid {

int ScalarProgram::add(const ir::Node& expression) {
  for (const ir::Node& node : ir::toposort(expression)) {
    const int target = static_cast<int>(initial_.size());
    if (!registers_.emplace(node, target).second) continue;
    initial_.push_back(node.is(ir::Op::Const) ? ir::scalar_of(node) : ir::Scalar{});
    if (node.size() == 0) continue;
    Step step{node.op(), node.dtype(), node.sources().back().dtype(), node.size(), {}, target};
    for (std::size_t i = 0; i < node.size(); ++i) step.sources.at(i) = registers_.at(node[i]);
    steps_.push_back(step);
  }
  return registers_.at(expression);
}

void ScalarProgram::run(Registers& registers) const {
  for (const Step& step : steps_) {
    const std::array values{registers[step.sources[0]], registers[step.sources[1]], registers[step.sources[2]]};
    registers[step.target] = ir::compute(step.op, step.result, step.operand, {values.data(), step.count});
  }
}

}  // namespace pellucid
