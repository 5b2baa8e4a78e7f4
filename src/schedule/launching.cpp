#include "schedule/launching.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "schedule/fuse.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

Node root_of(const Step& step) {
  const auto slot = std::ranges::find_if(step.written, [&](int each) { return bool{step.tensors[each]}; });
  return slot == step.written.end() ? Node() : step.tensors[*slot];
}

std::string_view reason_for(Gain gain) {
  if (gain == Gain::Stores) return "the second needs only the elements that the first has just computed";
  if (gain == Gain::Tally) return "the second sums down the columns of the rows that the first has at hand";
  return gain == Gain::Loads ? "they read the same elements" : "each takes less time than its launch";
}

}  // namespace

const std::optional<Merged>& Merger::operator()(const Node& first, const Step& second, const Nodes& slots) {
  const auto [known, fresh] = known_.try_emplace(tuple({first, second.kernel, tuple(slots)}));
  if (!fresh) return known->second;
  NodeMap<Node> renaming;
  for (std::size_t i = 0; i < slots.size(); ++i) renaming.emplace(second.slots[i], slots[i]);
  return known->second = merge(first, substitute(second.kernel, renaming), target_);
}

std::size_t Merger::most_slots() const {
  constexpr int kMostSlots = 32;
  return target_.max_buffers > 0 ? std::min(target_.max_buffers - 1, kMostSlots) : kMostSlots;
}

Launching::Launching(Step step, std::vector<int> memories) : step_(std::move(step)), memories_(std::move(memories)) {
  for (const Decision& decision : step_.decisions) reasons_.emplace_back(root_of(step_), decision);
}

bool Launching::writes(int slot) const { return std::ranges::count(step_.written, slot) != 0; }

bool Launching::absorb(const Step& next, const std::vector<int>& memories, const std::function<bool(Gain)>& wanted,
                       Merger& merger) {
  Nodes slots;
  int count = static_cast<int>(memories_.size());
  for (std::size_t i = 0; i < memories.size(); ++i) {
    const auto same = std::ranges::find(memories_, memories[i]);
    slots.push_back(same != memories_.end() ? step_.slots[same - memories_.begin()]
                                            : param(count++, next.slots[i].dtype(), next.slots[i].shape()));
  }
  if (std::cmp_greater(count, merger.most_slots())) return false;
  const std::optional<Merged>& merged = merger(step_.kernel, next, slots);
  if (!merged || !wanted(merged->gain)) return false;

  step_.kernel = merged->kernel;
  for (int i = 0; i < std::ssize(slots); ++i) {
    const auto slot = static_cast<int>(slots[i].number());
    if (slot == std::ssize(memories_)) {
      memories_.push_back(memories[i]);
      step_.slots.push_back(slots[i]);
      step_.tensors.push_back(next.tensors[i]);
    }
    if (std::ranges::count(next.written, i) == 0 || writes(slot)) continue;
    step_.written.push_back(slot);
    step_.tensors[slot] = next.tensors[i];
  }
  step_.fused.insert(step_.fused.end(), next.fused.begin(), next.fused.end());
  for (const std::string& op : next.ops) {
    if (std::ranges::count(step_.ops, op) == 0) step_.ops.push_back(op);
  }
  for (const Decision& decision : next.decisions) reasons_.emplace_back(root_of(next), decision);
  const Decision decision{.site = "fusion",
                          .op = "neighbouring kernels",
                          .chose = "one launch",
                          .instead_of = "a launch for each",
                          .because = std::string(reason_for(merged->gain))};
  if (std::ranges::none_of(reasons_, [&](const auto& given) { return given.second.because == decision.because; }))
    reasons_.emplace_back(Node(), decision);
  merged_ = true;
  return true;
}

void Launching::remove_slot(int slot, const Node& replacement) {
  NodeMap<Node> renaming;
  const Nodes old = step_.slots;
  for (int i = slot + 1; i < std::ssize(old); ++i)
    renaming.emplace(old[i], step_.slots[i] = param(i - 1, old[i].dtype(), old[i].shape()));
  if (replacement) renaming.emplace(old[slot], step_.slots[replacement.number()]);
  step_.kernel = substitute(step_.kernel, renaming);
  step_.slots.erase(step_.slots.begin() + slot);
  step_.tensors.erase(step_.tensors.begin() + slot);
  memories_.erase(memories_.begin() + slot);
  std::erase(step_.written, slot);
  for (int& other : step_.written) other -= other > slot ? 1 : 0;
}

void Launching::drop_stores(const Memories& is_dead) {
  if (!merged_) return;
  for (int slot = static_cast<int>(memories_.size()); slot-- > 0;) {
    const Node tensor = step_.tensors[slot];
    if (!tensor || !writes(slot) || is_write(tensor) || !is_dead(memories_[slot])) continue;
    Nodes sources = step_.kernel.sources();
    Nodes stores = sources[0].sources();
    std::erase_if(stores, [&](const Node& access) { return access[0][0] == step_.slots[slot]; });
    if (stores.empty()) continue;
    sources[0] = statement(Op::Group, stores);
    step_.kernel = step_.kernel.with_sources(sources);
    remove_slot(slot, {});
    std::erase_if(reasons_, [&](const auto& reason) { return reason.first == tensor; });
  }
  step_.decisions.clear();
  for (const auto& [tensor, decision] : reasons_) step_.decisions.push_back(decision);
}

void Launching::write_over(const Memories& may_take, const Memories& may_move, NodeMap<Node>& overwrites) {
  for (int input = static_cast<int>(memories_.size()); input-- > 0;) {
    if (memories_[input] < 0 || writes(input) || !may_take(memories_[input])) continue;
    if (outline_of(step_.kernel).kind > Outline::Kind::Tallied) return;
    const auto output = std::ranges::find_if(step_.written, [&](int slot) {
      const Node& tensor = step_.tensors[slot];
      return tensor && !is_write(tensor) && !overwrites.contains(tensor) && may_move(memories_[slot]) &&
             may_share(step_.kernel, step_.slots[input], step_.slots[slot]);
    });
    if (output == step_.written.end()) continue;
    overwrites.emplace(step_.tensors[*output], step_.tensors[input]);
    step_.decisions.push_back({.site = "in_place",
                               .op = std::string(name_of(step_.tensors[*output].op())),
                               .chose = "the memory of an operand",
                               .instead_of = "memory of its own",
                               .because = "nothing reads that operand later, and it is larger than the cache"});
    remove_slot(input, Node(step_.slots[*output]));
  }
}

}  // namespace pellucid::schedule
