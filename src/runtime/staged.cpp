#include "runtime/staged.h"

#include <algorithm>

#include "collectives/partition.h"
#include "collectives/world.h"
#include "runtime/executables.h"

namespace pellucid {
namespace {

using collectives::Pieces;
using ir::Op;

collectives::Collective collective_of(const ir::Node& node) {
  collectives::Collective collective{node.op()};
  if (collective.combines()) collective.combine = node.as<ir::ReduceInfo>().op;
  if (node.is(Op::Broadcast)) collective.root = static_cast<int>(node.number());
  return collective;
}

std::int64_t elements_of(const ir::Node& tensor, const ir::Bindings& bindings) {
  std::int64_t count = 1;
  for (const ir::Node& extent : tensor.shape())
    count *= extent.is(Op::Const) ? extent.number() : ir::evaluate(extent, bindings).integer();
  return count;
}

class Staged final : public Executable {
 public:
  Staged(const ir::Node& outputs, Device& device, const ExecutableOptions& options)
      : device_(&device),
        params_(ir::find_all(outputs, Op::Param)),
        stages_(outputs, {&device}, options, collectives::Across::Processes) {}

  [[nodiscard]] std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                           const ir::Bindings& bindings) const override {
    std::vector<Pieces> values(inputs.size());
    for (const ir::Node& param : params_) {
      const std::int64_t size = elements_of(param, bindings);
      const BufferPtr& input = checked_input(inputs, param.number(), *device_, param.dtype(), size);
      values[param.number()] = {input->size() == size ? input : create_view(input, 0, size, param.dtype())};
    }
    std::vector<BufferPtr> results;
    for (const Pieces& result : stages_.run(std::move(values), bindings, collectives::world()))
      results.push_back(result.front());
    return results;
  }

  [[nodiscard]] Device& device() const override { return *device_; }
  [[nodiscard]] const Compiled* compiled() const override { return nullptr; }

 private:
  Device* device_;
  ir::Nodes params_;
  Stages stages_;
};

}  // namespace

Stages::Stages(const ir::Node& outputs, const std::vector<Device*>& members, const ExecutableOptions& options,
               collectives::Across across)
    : staging_(collectives::cut_into_stages(outputs, options.donated, across)) {
  for (const collectives::Stage& stage : staging_.stages) {
    std::vector<ExecutablePtr>& executables = executables_.emplace_back();
    if (stage.results.empty()) continue;
    ExecutableOptions own = options;
    own.donated = stage.donated;
    for (Device* member : members) executables.push_back(make_executable(stage.outputs, *member, own));
  }
}

std::vector<Pieces> Stages::run(std::vector<Pieces> inputs, const ir::Bindings& bindings,
                                collectives::Communicator& communicator) const {
  std::vector<Pieces> values = std::move(inputs);
  values.resize(staging_.inputs);
  values.resize(staging_.values);
  std::vector<std::unique_ptr<collectives::Transfer>> transfers(values.size());
  const auto value = [&](int number) -> const Pieces& {
    if (const auto transfer = std::move(transfers[number])) values[number] = transfer->finish();
    return values[number];
  };

  ir::Bindings own = bindings;
  for (std::size_t number = 0; number < executables_.size(); ++number) {
    const collectives::Stage& stage = staging_.stages[number];
    const std::size_t members = executables_[number].size();
    for (std::size_t member = 0; member < members; ++member) {
      // A lone device may be a member itself, in a stage of its group's.
      if (members > 1) own[collectives::kMemberSymbol] = {static_cast<std::int64_t>(member)};
      std::vector<BufferPtr> buffers;
      for (const int input : stage.inputs) buffers.push_back(value(input)[member]);
      buffers = executables_[number][member]->run(buffers, own);
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        values[stage.results[i]].resize(members);
        values[stage.results[i]][member] = std::move(buffers[i]);
      }
    }
    for (const collectives::Exchange& exchange : stage.exchanges)
      transfers[exchange.result] = communicator.start(collective_of(exchange.collective), value(exchange.operand));
    for (const int expired : stage.expired) {
      value(expired);
      values[expired].clear();
    }
  }
  std::vector<Pieces> outputs;
  for (const int output : staging_.outputs) outputs.push_back(value(output));
  return outputs;
}

ExecutablePtr make_staged(const ir::Node& outputs, Device& device, const ExecutableOptions& options) {
  return std::make_shared<Staged>(outputs, device, options);
}

}  // namespace pellucid
