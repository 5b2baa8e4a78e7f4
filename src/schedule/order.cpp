#include "schedule/order.h"

#include <algorithm>
#include <set>

#include "pellucid/symbolic/simplify.h"
#include "schedule/launching.h"
#include "schedule/tally.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// A step that touches no more bytes takes little longer than its launch.
constexpr std::int64_t kTinyBytes = 512 << 10;
/// A step that is smaller than the largest by this factor runs as soon as it can, so that it holds no merge up.
constexpr std::int64_t kSmallShare = 1024;
/// No input is overwritten in this first part of a call's work, which a GPU does while the host reads the checks.
constexpr std::int64_t kHeadStartShare = 16;
/// Among the users of a buffer that has more, such as a learning rate, looking for partners would take quadratic time.
constexpr std::size_t kMostUsers = 16;

/// The memory of a tensor, and of those that are written over it.
struct Memory {
  std::int64_t bytes = 0;
  bool temporary = true;
  bool allocated = false;
  bool input = false;
  std::vector<int> users;
  int remaining = 0;
};

enum class Urgency : std::uint8_t { Small, Frees, InTurn };

struct Task {
  std::vector<int> memories;
  std::vector<int> successors;
  int waiting = 0;
  bool done = false;
  bool guards = false;   ///< It checks indices, and no step writes over an input before it has run.
  bool guarded = false;  ///< It writes over an input, and waits for those.
  std::int64_t bytes = 0;
  Urgency urgency = Urgency::InTurn;
};

class Orderer {
 public:
  Orderer(Schedule schedule, const Node& outputs, const Target& target)
      : given_(std::move(schedule.steps)), tasks_(given_.size()), target_(target), merger_(target) {
    result_ = std::move(schedule);
    result_.steps.clear();
    for (int task = 0; task < std::ssize(tasks_); ++task) link(task);
    bool replaces_state = false;
    for (const Node& output : outputs.sources()) {
      const int memory = memory_of(output);
      memories_[memory].temporary = false;
      replaces_state = replaces_state || (memories_[memory].input && replaces_floats(output));
    }
    // A processor learns of a bad index at no cost, and a GPU is waited for only where it matters.
    if (target.max_threads == 1 || replaces_state) check_before_overwriting();
  }

  Schedule run() {
    for (int task = 0; task < std::ssize(tasks_); ++task) rate(task);
    if (head_start_ > 0) {
      while (!ready_.empty() && head_start_ > 0) launch(with_tallies_last(next()));
      drop_guard();
    }
    while (!ready_.empty()) launch(with_tallies_last(next()));
    return std::move(result_);
  }

 private:
  int memory_of(const Node& tensor) {
    // A write of no elements has no step, so the tensor whose memory it keeps may lie several writes back.
    Node first = tensor;
    while (!numbers_.contains(first) && result_.overwrites.contains(first)) first = result_.overwrites.at(first);
    const auto same = numbers_.find(first);
    const int number = same != numbers_.end() ? same->second : static_cast<int>(memories_.size());
    if (same == numbers_.end()) {
      const bool given = first.is(Op::Param);
      memories_.push_back({typical(product(tensor.shape())) * size_of(tensor.dtype()), !given, given, given});
      history_.emplace_back();
    }
    return numbers_.emplace(tensor, number).first->second;
  }

  std::optional<int> last_writer(const Node& tensor) {
    const int memory = memory_of(tensor);
    return history_[memory].writer;
  }

  /// A step follows the last one that wrote what it touches, and those that have since read what it writes.
  void link(int number) {
    Task& task = tasks_[number];
    const Step& step = given_[number];
    std::set<int> earlier;
    for (int slot = 0; slot < std::ssize(step.tensors); ++slot) {
      task.memories.push_back(step.tensors[slot] ? memory_of(step.tensors[slot]) : -1);
      if (!step.tensors[slot]) continue;
      Memory& memory = memories_[task.memories.back()];
      auto& [writer, readers] = history_[task.memories.back()];
      if (writer) earlier.insert(*writer);
      if (std::ranges::count(step.written, slot) != 0) {
        earlier.insert(readers.begin(), readers.end());
        readers.clear();
        writer = number;
      } else {
        readers.push_back(number);
      }
      memory.users.push_back(number);
      ++memory.remaining;
      task.bytes += memory.bytes;
    }
    small_bytes_ = std::max(small_bytes_, task.bytes / kSmallShare);
    for (const Node& tensor : step.after) {
      if (const std::optional<int> writer = last_writer(tensor)) earlier.insert(*writer);
    }
    earlier.erase(number);
    for (const int other : earlier) tasks_[other].successors.push_back(number);
    task.waiting = static_cast<int>(earlier.size());
  }

  /// A call stops at a bad index if it has overwritten no input yet, so the checks go first where they can.
  /// Not a gather that is computed again, nor a scatter that follows one and is most likely its gradient: waiting for
  /// those would keep all gradients alive together.
  void check_before_overwriting() {
    std::vector<bool> late(tasks_.size());  // It overwrites an input, or follows a step that does.
    NodeSet gathers;
    for (int number = 0; number < std::ssize(tasks_); ++number) {
      Task& task = tasks_[number];
      const auto is_input = [&](int slot) { return task.memories[slot] >= 0 && memories_[task.memories[slot]].input; };
      task.guarded = std::ranges::any_of(given_[number].written, is_input);
      if (task.guarded || late[number]) {
        for (const int successor : task.successors) late[successor] = true;
      } else if (std::ranges::count(task.memories, -1) != 0) {
        task.guards = gathers.empty();
        for (const Node& node : given_[number].fused) task.guards |= node.is(Op::Gather) && gathers.insert(node).second;
        guards_left_ += task.guards ? 1 : 0;
      }
    }
    if (guards_left_ == 0) return;
    for (Task& task : tasks_) {
      task.waiting += task.guarded ? 1 : 0;
      head_start_ += target_.max_threads > 1 ? task.bytes / kHeadStartShare : 0;
    }
    guards_left_ += head_start_ > 0 ? 1 : 0;
  }

  /// The guarded steps wait for the guards as for one step, or there would be an edge for each pair.
  void drop_guard() {
    if (--guards_left_ > 0) return;
    for (int number = 0; number < std::ssize(tasks_); ++number) {
      if (!tasks_[number].guarded) continue;
      --tasks_[number].waiting;
      rate(number);
    }
  }

  [[nodiscard]] bool is_ready(int number) const { return tasks_[number].waiting == 0 && !tasks_[number].done; }

  /// Puts a step that can run among the ready ones, by what it would do to memory now.
  void rate(int number) {
    if (!is_ready(number)) return;
    Task& task = tasks_[number];
    std::int64_t taken = 0;
    std::int64_t freed = 0;
    for (const int at : task.memories) {
      if (at < 0) continue;
      const Memory& memory = memories_[at];
      if (!memory.allocated) taken += memory.bytes;
      if (memory.allocated && memory.temporary) freed += memory.bytes / memory.remaining;
    }
    ready_.erase({task.urgency, number});
    task.urgency = task.bytes <= small_bytes_ ? Urgency::Small : freed > taken ? Urgency::Frees : Urgency::InTurn;
    ready_.emplace(task.urgency, number);
  }

  [[nodiscard]] bool share_a_temporary(int first, int second) const {
    return std::ranges::any_of(tasks_[first].memories, [&](int at) {
      return at >= 0 && memories_[at].temporary && std::ranges::count(tasks_[second].memories, at) != 0;
    });
  }

  /// A step that frees memory jumps the queue, but not past one that reads what it would free. So a weight's gradient,
  /// and the update that follows at once, come right after the last use of the old weight.
  [[nodiscard]] int next() const {
    const auto [urgency, first] = *ready_.begin();
    if (urgency != Urgency::Frees) return first;
    const auto in_turn = ready_.lower_bound({Urgency::InTurn, 0});
    const int turn = in_turn == ready_.end() ? first : std::min(first, in_turn->second);
    auto other = ready_.begin();
    for (std::size_t i = 0; i < kMostUsers && other != in_turn; ++i, ++other) {
      if (other->second != turn && !share_a_temporary(other->second, turn)) return other->second;
    }
    return turn;
  }

  const Outline& outline(int number) {
    const auto [known, fresh] = outlines_.try_emplace(given_[number].kernel);
    if (fresh) known->second = outline_of(given_[number].kernel);
    return known->second;
  }

  /// A step that may take this one in as its tallies, or else this one.
  int with_tallies_last(int number) {
    if (!outline(number).sums_columns) return number;
    for (const int at : tasks_[number].memories) {
      if (at < 0 || memories_[at].users.size() > kMostUsers) continue;
      for (const int user : memories_[at].users) {
        if (is_ready(user) && may_tally(outline(user), outline(number), target_)) return user;
      }
    }
    return number;
  }

  void commit(int number) {
    Task& task = tasks_[number];
    ready_.erase({task.urgency, number});
    task.done = true;
    for (const int at : task.memories) {
      if (at < 0) continue;
      memories_[at].allocated = true;
      --memories_[at].remaining;
    }
    head_start_ -= task.bytes;
    if (task.guards) drop_guard();
    for (const int successor : task.successors) {
      --tasks_[successor].waiting;
      rate(successor);
    }
    for (const int at : task.memories) {
      if (at < 0 || memories_[at].users.size() > kMostUsers) continue;
      for (const int user : memories_[at].users) rate(user);
    }
  }

  /// Steps that can run now and touch what the launch does. On a GPU, where launches cost more, tiny ones too.
  [[nodiscard]] std::vector<int> partners(const Launching& launching, bool tiny) const {
    std::set<int> found;
    for (const int at : launching.memories()) {
      if (at < 0 || memories_[at].users.size() > kMostUsers) continue;
      for (const int user : memories_[at].users) {
        if (is_ready(user)) found.insert(user);
      }
    }
    std::vector<int> all(found.begin(), found.end());
    auto other = ready_.begin();
    for (std::size_t i = 0; tiny && i < kMostUsers && other != ready_.end() && other->first == Urgency::Small; ++i)
      all.push_back(other++->second);
    return all;
  }

  void launch(int number) {
    Launching launching(std::move(given_[number]), tasks_[number].memories);
    bool tiny = tasks_[number].bytes <= kTinyBytes && target_.max_threads > 1;
    bool guards = tasks_[number].guards;
    commit(number);
    const auto grow = [&](bool tallies) {
      for (const int partner : partners(launching, tiny)) {
        if (guards && tasks_[partner].guarded) continue;
        const bool both_tiny = tiny && tasks_[partner].bytes <= kTinyBytes;
        const auto wanted = [&](Gain gain) {
          return tallies ? gain == Gain::Tally : gain >= (both_tiny ? Gain::Launch : Gain::Loads);
        };
        if (!launching.absorb(given_[partner], tasks_[partner].memories, wanted, merger_)) continue;
        tiny = both_tiny;
        guards = guards || tasks_[partner].guards;
        commit(partner);
        return true;
      }
      return false;
    };
    for (bool grew = true; grew;) grew = grow(false) || grow(true);
    const auto is_dead = [&](int at) { return memories_[at].temporary && memories_[at].remaining == 0; };
    launching.drop_stores(is_dead);
    // What fits in the cache gains nothing, and would only make equal kernels differ.
    launching.write_over([&](int at) { return is_dead(at) && memories_[at].bytes > target_.l2_bytes; },
                         [&](int at) { return memories_[at].temporary; }, result_.overwrites);
    result_.steps.push_back(launching.take());
  }

  struct History {
    std::optional<int> writer;
    std::vector<int> readers;
  };

  std::vector<Step> given_;
  std::vector<Task> tasks_;
  const Target& target_;
  Merger merger_;
  std::int64_t small_bytes_ = kTinyBytes / 16;
  int guards_left_ = 0;
  std::int64_t head_start_ = 0;  ///< The bytes that are left of it. It counts as a guard.
  std::vector<Memory> memories_;
  std::vector<History> history_;
  NodeMap<int> numbers_;
  NodeMap<Outline> outlines_;
  std::set<std::pair<Urgency, int>> ready_;
  Schedule result_;
};

}  // namespace

Schedule order(Schedule schedule, const Node& outputs, const Target& target) {
  return Orderer(std::move(schedule), outputs, target).run();
}

bool replaces_floats(Node output) {
  while (output.is(Op::Reshape) || output.is(Op::Permute)) output = Node(output[0]);
  const bool keeps_a_part =
      output.is(Op::Param) || output.is(Op::Scatter) || (output.is(Op::Update) && output[1].shape() != output.shape());
  return is_float(output.dtype()) && !keeps_a_part;
}

}  // namespace pellucid::schedule
