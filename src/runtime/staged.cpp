#include "runtime/staged.h"

#include <algorithm>

#include "base/abandoning.h"
#include "collectives/partition.h"
#include "collectives/world.h"
#include "device/timeline.h"
#include "pellucid/base/error.h"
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

/// The inputs that a call has written in place. After the first, stopping would leave tensors half updated, and
/// replicas that differ.
class Written {
 public:
  void add(const BufferPtr& input) {
    static const std::atomic<bool> kNever{false};
    if (!uninterrupted_) uninterrupted_.emplace(kNever);
    inputs_.push_back(input);
  }

  /// Has reading them throw IndexError, as after a bad index on a device that queues.
  void spoil() const {
    const auto failed = std::make_shared<PendingErrors>();
    failed->calls.push_back(std::make_shared<std::atomic<Outcome>>(Outcome::Failed));
    for (const BufferPtr& input : inputs_) input->set_errors(failed);
  }

 private:
  std::optional<WorkingFor> uninterrupted_;
  std::vector<BufferPtr> inputs_;
};

/// The state of one call.
class Call {
 public:
  Call(const collectives::Staging& staging, std::vector<Pieces> inputs, ir::Bindings bindings)
      : values_(std::move(inputs)), transfers_(staging.values), bindings_(std::move(bindings)) {
    values_.resize(staging.inputs);
    values_.resize(staging.values);
  }

  const Pieces& value(int number) {
    if (const auto transfer = std::move(transfers_[number])) values_[number] = transfer->finish();
    return values_[number];
  }

  void run(const collectives::Stage& stage, const std::vector<ExecutablePtr>& members,
           collectives::Communicator& communicator) {
    try {
      for (std::size_t member = 0; member < members.size(); ++member) compute(stage, members, member);
      for (const collectives::Exchange& exchange : stage.exchanges)
        transfers_[exchange.result] = communicator.start(collective_of(exchange.collective), value(exchange.operand));
    } catch (const IndexError&) {
      written_.spoil();
      throw;
    }
    for (const int expired : stage.expired) {
      value(expired);
      values_[expired].clear();
    }
  }

 private:
  void compute(const collectives::Stage& stage, const std::vector<ExecutablePtr>& members, std::size_t member) {
    // A lone device may be a member itself, in a stage of its group's.
    if (members.size() > 1) bindings_[collectives::kMemberSymbol] = {static_cast<std::int64_t>(member)};
    std::vector<BufferPtr> inputs;
    for (const int input : stage.inputs) inputs.push_back(value(input)[member]);
    std::vector<BufferPtr> results = members[member]->run(inputs, bindings_);
    for (const int slot : stage.donated) written_.add(inputs[slot]);
    for (std::size_t i = 0; i < results.size(); ++i) {
      values_[stage.results[i]].resize(members.size());
      values_[stage.results[i]][member] = std::move(results[i]);
    }
  }

  std::vector<Pieces> values_;
  std::vector<std::unique_ptr<collectives::Transfer>> transfers_;
  ir::Bindings bindings_;
  Written written_;
};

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
  Call call(staging_, std::move(inputs), bindings);
  for (std::size_t i = 0; i < executables_.size(); ++i) call.run(staging_.stages[i], executables_[i], communicator);
  std::vector<Pieces> outputs;
  for (const int output : staging_.outputs) outputs.push_back(call.value(output));
  return outputs;
}

ExecutablePtr make_staged(const ir::Node& outputs, Device& device, const ExecutableOptions& options) {
  return std::make_shared<Staged>(outputs, device, options);
}

}  // namespace pellucid
