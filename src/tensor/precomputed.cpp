#include "tensor/precomputed.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/float_environment.h"
#include "base/lasting.h"
#include "base/mappings.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/constants.h"
#include "tensor/canonical.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;

/// Values are computed in groups of about this size, after each of which the pages of their sources can go.
constexpr std::int64_t kGroupBytes = std::int64_t{16} << 20;
/// An input that differs in this many calls in a row is no constant.
constexpr int kMostChanges = 8;

/// Tells one value of a buffer from every other. Views of one buffer differ in their address.
using Stamp = std::pair<std::uint64_t, std::uintptr_t>;

Stamp stamp_of(const Buffer& buffer) { return {buffer.version(), reinterpret_cast<std::uintptr_t>(buffer.address())}; }

/// Tensors over Params that are numbered from 0, with the slot of the whole graph that each stands for.
struct Formula {
  Node graph;
  std::vector<int> slots;

  explicit Formula(Nodes tensors) {
    const Canonical canonical = number_inputs(ir::tuple(std::move(tensors)));
    graph = canonical.outputs;
    for (const Node& input : canonical.inputs) slots.push_back(static_cast<int>(input.number()));
  }
};

/// The values that some graph holds, by what they were computed from.
class SharedValues {
 public:
  static SharedValues& instance() {
    return lasting([] { return SharedValues(); });
  }

  /// The value that is held already, or else `fresh`, which may be null.
  BufferPtr share(const Formula& formula, const Numerics& numerics, const std::vector<BufferPtr>& inputs,
                  const BufferPtr& fresh) {
    std::vector<Stamp> stamps;
    for (const int slot : formula.slots) stamps.push_back(stamp_of(*inputs[slot]));
    const std::lock_guard lock(mutex_);
    const auto [first, last] = entries_.equal_range(stamps);
    for (auto entry = first; entry != last; ++entry) {
      if (entry->second.graph != formula.graph || entry->second.numerics != numerics) continue;
      if (BufferPtr held = entry->second.value.lock()) return held;
    }
    if (!fresh) return nullptr;
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.value.expired(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    entries_.emplace(std::move(stamps), Entry{formula.graph, numerics, fresh});
    return fresh;
  }

 private:
  struct Entry {
    Node graph;
    Numerics numerics;
    std::weak_ptr<Buffer> value;
  };

  ForkSafeMutex mutex_;
  std::multimap<std::vector<Stamp>, Entry> entries_;
  std::size_t sweep_at_ = 0;
};

/// Values that one executable computes.
struct Group {
  std::size_t first = 0;
  std::vector<Formula> members;
  Formula all;
  ExecutablePtr executable;
};

}  // namespace

struct Precomputed::State {
  struct Watched {
    bool read_in_calls = false;
    Stamp stamp;
    int changes = 0;
  };

  ProgramPtr program;
  std::vector<Group> groups;
  std::map<int, Watched> watched;
  std::vector<BufferPtr> values;
  bool current = false;

  void compute(const Group& group, const std::vector<BufferPtr>& inputs, const Numerics& numerics) {
    SharedValues& shared = SharedValues::instance();
    bool known = true;
    for (std::size_t i = 0; i < group.members.size(); ++i) {
      values[group.first + i] = shared.share(group.members[i], numerics, inputs, nullptr);
      known = known && values[group.first + i] != nullptr;
    }
    if (known) return;
    std::vector<BufferPtr> sources;
    for (const int slot : group.all.slots) sources.push_back(inputs[slot]);
    const std::vector<BufferPtr> results = group.executable->run(sources);
    for (std::size_t i = 0; i < results.size(); ++i)
      values[group.first + i] = shared.share(group.members[i], numerics, inputs, results[i]);
    for (const int slot : group.all.slots) {
      if (!watched.at(slot).read_in_calls) release_mapped_pages(inputs[slot]->spec().external);
    }
  }
};

Precomputed::Precomputed(Source source) : source_(std::move(source)) {}

Precomputed::~Precomputed() = default;

void Precomputed::plan() {
  Device& device = *source_.device;
  const schedule::Separated parts = [&] {
    const StandardFloats floats;
    return schedule::separate_constants(source_.graph, source_.constant_slots, source_.inputs, device.target());
  }();
  auto state = std::make_unique<State>();
  Program program{source_.graph, nullptr, source_.origins};
  if (!parts.constants.empty()) {
    program = {parts.outputs, nullptr, std::make_shared<Origins>(*source_.origins)};
    for (const auto& [node, given] : parts.origin) {
      if (const auto name = source_.origins->find(given); name != source_.origins->end())
        program.origins->emplace(node, name->second);
    }
  }
  program.executable = make_executable(program.graph, device, source_.options);

  std::int64_t total = 0;
  for (std::size_t first = 0, end = 0; first < parts.constants.size(); first = end) {
    Nodes tensors;
    std::vector<Formula> members;
    for (const std::int64_t limit = total + kGroupBytes; end < parts.constants.size() && total < limit; ++end) {
      const Node& tensor = tensors.emplace_back(parts.constants[end]);
      members.emplace_back(Nodes{tensor});
      total += ir::product(tensor.shape()).number() * size_of(tensor.dtype());
    }
    Group& group = state->groups.emplace_back(Group{first, std::move(members), Formula(std::move(tensors))});
    group.executable = make_executable(group.all.graph, device, {.numerics = source_.options.numerics});
    for (const int slot : group.all.slots) state->watched.try_emplace(slot);
  }
  for (const Node& input : ir::find_all(program.graph, ir::Op::Param)) {
    if (const auto found = state->watched.find(static_cast<int>(input.number())); found != state->watched.end())
      found->second.read_in_calls = true;
  }
  if (total != 0) {
    publish({.site = "constants",
             .op = source_.name,
             .chose = fmt::format("computing {} tensors once", parts.constants.size()),
             .instead_of = "in every call",
             .because = "they depend only on tensors that the function captures and does not write",
             .required = total});
  }
  state->values.resize(parts.constants.size());
  state->program = std::make_shared<const Program>(std::move(program));
  state_ = std::move(state);
}

Precomputed::ProgramPtr Precomputed::compile() {
  const std::lock_guard lock(mutex_);
  if (!state_) plan();
  return state_->program;
}

void Precomputed::give_up(const std::vector<int>& slots, const char* because) {
  std::erase_if(source_.constant_slots, [&](int slot) { return std::ranges::count(slots, slot) != 0; });
  publish({.site = "constants",
           .op = source_.name,
           .chose = fmt::format("reading {} captured tensors in every call", slots.size()),
           .instead_of = "work on them that is done once",
           .because = because});
  plan();
}

Precomputed::ProgramPtr Precomputed::complete(std::vector<BufferPtr>& inputs, const std::vector<int>& exposed) {
  const std::lock_guard lock(mutex_);
  if (!state_) plan();
  if (std::ranges::any_of(exposed, [&](int slot) { return state_->watched.contains(slot); }))
    give_up(exposed, "another library may write to their memory");

  std::vector<int> restless;
  for (auto& [slot, input] : state_->watched) {
    const Stamp stamp = stamp_of(*inputs[slot]);
    if (input.stamp != stamp) state_->current = false;
    input.changes = std::exchange(input.stamp, stamp) == stamp ? 0 : input.changes + 1;
    if (input.changes == kMostChanges) restless.push_back(slot);
  }
  if (!restless.empty()) {
    give_up(restless, "they change between all calls");
    for (auto& [slot, input] : state_->watched) input.stamp = stamp_of(*inputs[slot]);
  }

  if (!state_->current) {
    for (const Group& group : state_->groups) state_->compute(group, inputs, source_.options.numerics);
    state_->current = true;
  }
  inputs.insert(inputs.end(), state_->values.begin(), state_->values.end());
  return state_->program;
}

}  // namespace pellucid
