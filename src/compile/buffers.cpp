#include "compile/buffers.h"

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/memory.h"

namespace pellucid {
namespace {

using namespace ir;
using Kind = PlannedBuffer::Kind;

class Assigner {
 public:
  Assigner(const schedule::Schedule& schedule, Compiled& compiled)
      : overwrites_(schedule.overwrites), buffers_(compiled.buffers) {}

  /// The buffer of a tensor, which is that of the first in a chain of writes in place.
  int holder(const Node& tensor, Kind kind) {
    Nodes chain{tensor};
    while (!held_.contains(chain.back()) && overwrites_.contains(chain.back()))
      chain.push_back(overwrites_.at(chain.back()));
    const Node& first = chain.back();
    const bool given = first.is(Op::Param);
    const int buffer = held_.contains(first)
                           ? held_.at(first)
                           : add({given ? Kind::Input : kind, given ? static_cast<int>(first.number()) : 0,
                                  first.dtype(), product(first.shape())});
    for (const Node& link : chain) held_.emplace(link, buffer);
    return buffer;
  }

  int workspace(const Node& slot) { return add({Kind::Temporary, 0, slot.dtype(), slot.shape()[0]}); }

  int error_word() {
    return error_word_ = error_word_ >= 0 ? error_word_ : add({Kind::ErrorWord, 0, DType::Int32, index(1)});
  }

 private:
  int add(PlannedBuffer buffer) {
    buffers_.push_back(std::move(buffer));
    return static_cast<int>(buffers_.size()) - 1;
  }

  const NodeMap<Node>& overwrites_;
  std::vector<PlannedBuffer>& buffers_;
  NodeMap<int> held_;
  int error_word_ = -1;
};

void share_scratch(Compiled& compiled) {
  std::vector<schedule::Lifetime> lifetimes;
  std::vector<int> lifetime_of(compiled.buffers.size(), -1);
  for (int launch = 0; launch < static_cast<int>(compiled.launches.size()); ++launch) {
    for (const int number : compiled.launches[launch].buffers) {
      const PlannedBuffer& buffer = compiled.buffers[number];
      if (buffer.kind != Kind::Temporary) continue;
      if (lifetime_of[number] < 0) {
        lifetime_of[number] = static_cast<int>(lifetimes.size());
        lifetimes.push_back({product({buffer.elements, index(size_of(buffer.dtype))}), launch});
      }
      lifetimes[lifetime_of[number]].last = launch;
    }
  }
  const schedule::MemoryPlan plan = schedule::plan_memory(lifetimes);
  for (std::size_t number = 0; number < lifetime_of.size(); ++number) {
    if (lifetime_of[number] < 0) continue;
    compiled.buffers[number].index = plan.regions[lifetime_of[number]].first;
    compiled.buffers[number].regions = plan.regions[lifetime_of[number]].count;
  }
  compiled.scratch_bytes = plan.region_bytes;
}

}  // namespace

void assign_buffers(const schedule::Schedule& schedule, const Node& outputs, Compiled& compiled) {
  Assigner assigner(schedule, compiled);
  for (const Node& output : outputs.sources()) compiled.outputs.push_back(assigner.holder(output, Kind::Result));
  for (std::size_t i = 0; i < schedule.steps.size(); ++i) {
    Launch& launch = compiled.launches[i];
    const Nodes& slots = compiled.kernels[launch.kernel].program.buffers;
    for (const Node& tensor : schedule.steps[i].tensors)
      launch.buffers.push_back(tensor ? assigner.holder(tensor, Kind::Temporary) : assigner.error_word());
    while (launch.buffers.size() < slots.size()) {
      launch.written.push_back(static_cast<int>(launch.buffers.size()));
      launch.buffers.push_back(assigner.workspace(slots[launch.buffers.size()]));
    }
    launch.tensors.resize(slots.size());
  }
  share_scratch(compiled);
}

}  // namespace pellucid
