#include "pellucid/tensor/jit.h"

#include "base/fail.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/tensor/gradients.h"
#include "tensor/dims.h"
#include "tensor/evaluate.h"
#include "tensor/replay.h"

namespace pellucid {
namespace {

constexpr std::size_t kMaxReplays = 512;

using ReplayPtr = std::shared_ptr<const Replay>;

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
  check_dims("jit", options);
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
