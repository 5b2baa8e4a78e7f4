// The executable of a group of devices.

#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "collectives/partition.h"
#include "collectives/stored.h"
#include "device/formulas.h"
#include "ops/check.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "runtime/executables.h"
#include "runtime/profiling.h"
#include "runtime/staged.h"

namespace pellucid {
namespace {

using collectives::Given;
using collectives::Pieces;
using collectives::Split;
using ir::Node;

/// The product of the first `axes` extents.
std::int64_t count_of(const Node& tensor, int axes, const ir::Bindings& bindings) {
  std::int64_t count = 1;
  for (const Node& extent : collectives::bound_shape({tensor.shape().begin(), tensor.shape().begin() + axes}, bindings))
    count *= extent.number();
  return count;
}

std::int64_t rounds_of(const Node& tensor, Split split, const ir::Bindings& bindings) {
  return split.is_whole() ? 0 : count_of(tensor, split.axis, bindings) * split.rounds;
}

class Partitioned final : public Executable {
 public:
  Partitioned(Node outputs, Device& group, ExecutableOptions options)
      : outputs_(std::move(outputs)),
        group_(&group),
        members_(members_of(group)),
        options_(std::move(options)),
        params_(ir::find_all(outputs_, ir::Op::Param)),
        symbols_(ir::find_all(outputs_, ir::Op::Symbol)) {}

  [[nodiscard]] std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                           const ir::Bindings& bindings) const override {
    const Variant& variant = variant_for(inputs, bindings);
    const Given& given = variant.given;
    if (is_profiling()) std::ranges::for_each(variant.partition.decisions, publish);

    std::vector<Pieces> values(inputs.size());
    for (const Node& param : variant.read) {
      const auto slot = static_cast<int>(param.number());
      const Buffer& input = *inputs[slot];
      if (given[slot] && !must_copy(input, slot)) {
        values[slot] = pieces_of(input).pieces();
        continue;
      }
      const MultiBuffer copy(members_, input.size(), input.dtype(),
                             rounds_of(param, variant.partition.inputs[slot], bindings));
      values[slot] = copy.pieces();
      if (!given[slot]) copy.copy_from(input);
      for (std::size_t i = 0; given[slot] && i < members_.size(); ++i)
        copy.pieces()[i]->copy_from(*pieces_of(input).pieces()[i]);
    }
    std::vector<BufferPtr> results;
    for (Pieces& pieces : variant.stages.run(std::move(values), bindings, *variant.communicator)) {
      const std::int64_t rounds =
          rounds_of(outputs_[results.size()], variant.partition.results[results.size()], bindings);
      results.push_back(create_buffer(*group_, MultiBuffer(std::move(pieces), rounds)));
    }
    return results;
  }

  void compile(std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const { variant_for(inputs, bindings); }

  [[nodiscard]] Device& device() const override { return *group_; }
  [[nodiscard]] const Compiled* compiled() const override { return nullptr; }

 private:
  struct Variant {
    Given given;
    collectives::Partition partition;
    ir::Nodes read;  ///< The Params whose values are needed, and not only their splits.
    Stages stages;
    std::unique_ptr<collectives::Communicator> communicator;
  };

  static const Buffer& checked(std::span<const BufferPtr> inputs, const Node& param, const ir::Bindings& bindings) {
    const auto slot = static_cast<std::size_t>(param.number());
    if (slot >= inputs.size() || !inputs[slot]) fail<ValueError>("the call gives no buffer for input {}", slot);
    const Buffer& input = *inputs[slot];
    if (const std::int64_t size = count_of(param, param.rank(), bindings);
        input.size() != size || input.dtype() != param.dtype()) {
      fail<ValueError>("input {} has {} elements of {}, and the call needs {} of {}", slot, input.size(),
                       name_of(input.dtype()), size, name_of(param.dtype()));
    }
    return input;
  }

  /// The caller gives up a donated buffer, but another buffer or a tensor may hold its pieces.
  [[nodiscard]] bool must_copy(const Buffer& input, int slot) const {
    const auto is_shared = [](const BufferPtr& piece) { return piece.use_count() != 1; };
    if (std::ranges::none_of(pieces_of(input).pieces(), is_shared) || std::ranges::count(options_.donated, slot) == 0)
      return false;
    publish({.site = "donation",
             .op = fmt::format("input {}", slot),
             .chose = "a copy",
             .instead_of = "writing in place",
             .because = "something else still holds its pieces",
             .slow_path = true});
    return true;
  }

  [[nodiscard]] Decision copying(const Node& param, const Buffer& input, Split split) const {
    const bool resident = &input.device() == group_;
    return {.site = "sharding",
            .op = fmt::format("input {} {}", name_of(param.dtype()), ops::describe(param.shape())),
            .chose = split.is_whole() ? "a copy to each device" : "a copy of each piece to its device",
            .instead_of = "using it where it is",
            .because = resident ? "its pieces follow no axis that is known to divide. Give its Dim a multiple_of."
                                : "it is on " + input.device().name(),
            .slow_path = resident};
  }

  const Variant& variant_for(std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const {
    for (const Node& symbol : symbols_) checked_value(symbol, bindings);
    Given given(inputs.size());
    for (const Node& param : params_)
      given.at(param.number()) =
          collectives::split_of(checked(inputs, param, bindings), *group_, param.shape(), bindings);
    const std::lock_guard lock(mutex_);
    for (const auto& variant : variants_) {
      if (variant->given == given) return *variant;
    }
    const StandardFloats floats;
    std::vector<std::string> names;
    for (const Device* member : members_) names.push_back(member->name());
    collectives::Partition partition = collectives::partition(outputs_, given, names);
    ir::Nodes read;
    for (const Node& piece : ir::find_all(partition.outputs, ir::Op::Param)) {
      const auto slot = piece.number();
      const Node& param = read.emplace_back(*std::ranges::find(params_, slot, &Node::number));
      if (!given[slot]) partition.decisions.push_back(copying(param, *inputs[slot], partition.inputs[slot]));
    }
    const auto is_apart = [](const Device* member) { return !member->uses_host_memory(); };
    if (!ir::find_all(partition.outputs, ir::Op::Device).empty() && std::ranges::count_if(members_, is_apart) > 1) {
      partition.decisions.push_back({.site = "collective",
                                     .op = group_->name(),
                                     .chose = "copies through the host's memory",
                                     .instead_of = "NCCL",
                                     .because = "the devices belong to one process",
                                     .slow_path = true});
    }
    Stages stages(partition.outputs, members_, options_, collectives::Across::Devices);
    auto communicator = make_copying(partition.outputs, members_);
    std::ranges::for_each(partition.decisions, publish);
    return *variants_.emplace_back(std::make_unique<Variant>(
        Variant{given, std::move(partition), std::move(read), std::move(stages), std::move(communicator)}));
  }

  Node outputs_;
  Device* group_;
  std::vector<Device*> members_;
  ExecutableOptions options_;
  ir::Nodes params_;
  ir::Nodes symbols_;

  mutable ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  mutable std::vector<std::unique_ptr<const Variant>> variants_;
};

}  // namespace

void compile_for(const Executable& executable, std::span<const BufferPtr> inputs, const ir::Bindings& bindings) {
  if (const auto* partitioned = dynamic_cast<const Partitioned*>(&executable)) partitioned->compile(inputs, bindings);
}

ExecutablePtr make_partitioned(const Node& outputs, Device& group, const ExecutableOptions& options) {
  return std::make_shared<Partitioned>(outputs, group, options);
}

}  // namespace pellucid
