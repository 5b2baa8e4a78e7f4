// Collectives among the devices of one process.

#include <algorithm>
#include <map>
#include <utility>

#include "ops/collectives.h"
#include "pellucid/ir/build.h"
#include "runtime/staged.h"

namespace pellucid {
namespace {

using collectives::Collective;
using collectives::Pieces;
using ir::Op;

/// Parts of an all-reduce start at a multiple of this many elements, which every device takes as aligned.
constexpr std::int64_t kPartStep = 256;

BufferPtr part_of(const BufferPtr& buffer, std::int64_t first, std::int64_t count) {
  return create_view(buffer, static_cast<std::size_t>(first) * size_of(buffer->dtype()), count, buffer->dtype());
}

/// The graph that combines one part from each member, in their order.
ir::Node combining(Op combine, DType dtype, int members) {
  const ir::Node elements = ir::symbol("elements", 1, std::int64_t{1} << 40);
  ir::Node total = ir::param(0, dtype, {elements});
  for (int slot = 1; slot < members; ++slot) total = ir::binary(combine, total, ir::param(slot, dtype, {elements}));
  return ir::tuple({total});
}

BufferPtr combined(const Executable& kernel, const Pieces& operands, std::int64_t first, std::int64_t count) {
  Device& device = kernel.device();
  const DType dtype = operands.front()->dtype();
  if (count == 0) return device.create_buffer(0, dtype);
  Pieces parts;
  for (const BufferPtr& operand : operands) {
    BufferPtr& part = parts.emplace_back(part_of(operand, first, count));
    if (&part->device() == &device && first % kPartStep == 0) continue;
    const BufferPtr source = std::exchange(part, device.create_buffer(count, dtype));
    part->copy_from(*source);
  }
  return kernel.run(parts, {{"elements", {count}}}).front();
}

/// The parts, one after another, on the device of each of `members`.
Pieces joined(const Pieces& parts, const Pieces& members) {
  std::int64_t size = 0;
  for (const BufferPtr& part : parts) size += part->size();
  Pieces results;
  for (const BufferPtr& member : members) {
    const BufferPtr& whole = results.emplace_back(member->device().create_buffer(size, member->dtype()));
    for (std::int64_t first = 0; const BufferPtr& part : parts) {
      part_of(whole, first, part->size())->copy_from(*part);
      first += part->size();
    }
  }
  return results;
}

class Copying final : public collectives::Communicator {
 public:
  Copying(const ir::Node& outputs, const std::vector<Device*>& members) {
    for (const ir::Node& node : ir::toposort(outputs)) {
      if ((!node.is(Op::AllReduce) && !node.is(Op::ReduceScatter)) || ops::crosses_processes(node)) continue;
      const Op combine = node.as<ir::ReduceInfo>().op;
      std::vector<ExecutablePtr>& kernels = kernels_[{combine, node.dtype()}];
      const ir::Node graph = combining(combine, node.dtype(), static_cast<int>(members.size()));
      while (kernels.size() < members.size()) kernels.push_back(make_executable(graph, *members[kernels.size()]));
    }
  }

  std::unique_ptr<collectives::Transfer> start(const Collective& collective, const Pieces& operands) override {
    return std::make_unique<collectives::Finished>(run(collective, operands));
  }

 private:
  // Each member combines one part. So the work is shared, and all members get the same bits.
  [[nodiscard]] Pieces run(const Collective& collective, const Pieces& operands) const {
    if (collective.kind == Op::AllGather) return joined(operands, operands);
    if (collective.kind == Op::Broadcast) return joined({operands.at(collective.root)}, operands);
    const std::int64_t size = operands.front()->size();
    const std::int64_t members = std::ssize(operands);
    const bool scatters = collective.kind == Op::ReduceScatter;
    const std::int64_t step = scatters ? size / members : (size / members / kPartStep + 1) * kPartStep;
    Pieces parts;
    for (const ExecutablePtr& kernel : kernels_.at({collective.combine, operands.front()->dtype()})) {
      const std::int64_t first = std::min(std::ssize(parts) * step, size);
      parts.push_back(combined(*kernel, operands, first, std::min(step, size - first)));
    }
    return scatters ? parts : joined(parts, operands);
  }

  std::map<std::pair<Op, DType>, std::vector<ExecutablePtr>> kernels_;  ///< For each member.
};

}  // namespace

std::unique_ptr<collectives::Communicator> make_copying(const ir::Node& outputs, const std::vector<Device*>& members) {
  return std::make_unique<Copying>(outputs, members);
}

}  // namespace pellucid
