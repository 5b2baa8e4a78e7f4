#include "pellucid/tensor/jit.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/tensor/gradients.h"
#include "tensor/evaluate.h"
#include "tensor/replay.h"

namespace pellucid {
namespace {

constexpr std::size_t kMaxReplays = 512;

using ReplayPtr = std::shared_ptr<const Replay>;

void check_dims(const JitOptions& options) {
  std::vector<const Dim*> dims;
  for (const JitOptions::Axis& axis : options.dynamic) {
    if (axis.dim.min < 0) fail<ValueError>("jit: the extent {} cannot be as low as {}", axis.dim.name, axis.dim.min);
    dims.push_back(&axis.dim);
  }
  for (const JitOptions::Integer& integer : options.integers) dims.push_back(&integer.dim);
  for (const Dim* dim : dims) {
    const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
    const auto is_part = [&](char c) { return is_letter(c) || c == '_' || (c >= '0' && c <= '9'); };
    if (dim->name.empty() || !is_letter(dim->name.front()) || !std::ranges::all_of(dim->name, is_part)) {
      fail<ValueError>("jit: the name of a Dim is a letter and then letters, digits or '_', not '{}'", dim->name);
    }
    if (dim->min > dim->max || dim->multiple_of < 1) {
      fail<ValueError>("jit: {} cannot be a multiple of {} in [{}, {}]", dim->name, dim->multiple_of, dim->min,
                       dim->max);
    }
    for (const Dim* other : dims) {
      const bool same = dim->min == other->min && dim->max == other->max && dim->multiple_of == other->multiple_of;
      if (dim->name == other->name && !same)
        fail<ValueError>("jit: two Dims named {} have different bounds", dim->name);
    }
  }
}

}  // namespace

struct JitCache::State {
  JitOptions options;
  std::vector<ReplayPtr> replays;  ///< Oldest first, guarded by the CellLock.
  ForkSafeMutex capturing{ForkSafeMutex::Hold::Long};

  ReplayPtr find(std::span<const Argument> arguments, std::string_view key) const {
    const Numerics policy = current_numerics();
    const CellLock lock;
    for (const ReplayPtr& replay : replays) {
      if (replay->has_key(key, policy) && replay->fits(lock, arguments) && !replay->is_stale()) return replay;
    }
    return nullptr;
  }

  void drop_stale() {
    std::vector<ReplayPtr> before;  // Outlives the lock.
    std::size_t dropped = 0;
    {
      const CellLock lock;
      before = replays;
      dropped = std::erase_if(replays, [](const ReplayPtr& replay) { return replay->is_stale(); });
      if (replays.size() >= kMaxReplays) replays.erase(replays.begin());
    }
    if (dropped == 0) return;
    publish({.site = "jit",
             .op = options.name,
             .chose = "a new capture",
             .instead_of = "a replay",
             .because = "it keeps a tensor that it made, or one that it captured was replaced instead of assigned to",
             .slow_path = true});
  }

  ReplayPtr find_or_capture(std::span<const Argument> arguments, std::string_view key, const Body& body) {
    std::string with_autocast;
    if (const std::optional<DType> dtype = current_autocast())
      key = with_autocast = fmt::format("{} autocast {}", key, name_of(*dtype));
    if (ReplayPtr found = find(arguments, key)) return found;
    const std::lock_guard only_one(capturing);
    if (ReplayPtr found = find(arguments, key)) return found;
    drop_stale();
    auto replay = std::make_shared<const Replay>(Capture::run(arguments, options, body), options, std::string(key),
                                                 current_numerics());
    const CellLock lock;
    replays.push_back(replay);
    return replay;
  }
};

JitCache::JitCache(JitOptions options) : state_(std::make_unique<State>()) {
  check_dims(options);
  state_->options = std::move(options);
}

JitCache::~JitCache() = default;

std::optional<JitCache::Values> JitCache::call(std::span<const Argument> arguments, std::string_view key,
                                               const Body& body, Mode mode) {
  if (!is_eager()) return std::nullopt;
  Values results;
  if (mode == Mode::Compile) {
    state_->find_or_capture(arguments, key, body)->compile(arguments);
    return results;
  }
  Replay::Outcome outcome = Replay::Outcome::Changed;
  while (outcome == Replay::Outcome::Changed)
    outcome = state_->find_or_capture(arguments, key, body)->run(arguments, results);
  if (outcome == Replay::Outcome::Done) return results;
  publish({.site = "jit",
           .op = state_->options.name,
           .chose = "running the function itself",
           .instead_of = "a replay",
           .because = "it writes a tensor that it reaches under two names",
           .slow_path = true});
  return std::nullopt;
}

BoundGraph JitCache::bind(std::span<const Argument> arguments, std::string_view key, const Body& body) {
  const std::string& name = state_->options.name;
  if (is_capturing()) fail<ValueError>("{}: cannot be inspected inside a jitted function", name);
  BoundGraph graph;
  Replay::Outcome outcome = Replay::Outcome::Changed;
  while (outcome == Replay::Outcome::Changed)
    outcome = state_->find_or_capture(arguments, key, body)->bind(arguments, graph);
  if (outcome != Replay::Outcome::Done)
    fail<ValueError>("{}: it writes a tensor that it reaches under two names", name);
  return graph;
}

}  // namespace pellucid
