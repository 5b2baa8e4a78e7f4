#pragma once

#include <functional>

#include "schedule/merge.h"
#include "schedule/schedule.h"

namespace pellucid::schedule {

/// Merges each distinct pair of kernels once, so that twelve layers cost what one does.
class Merger {
 public:
  explicit Merger(const Target& target) : target_(target) {}

  /// `slots` takes the place of the second kernel's own.
  const std::optional<Merged>& operator()(const ir::Node& first, const Step& second, const ir::Nodes& slots);
  [[nodiscard]] std::size_t most_slots() const;

 private:
  const Target& target_;
  ir::NodeMap<std::optional<Merged>> known_;
};

/// A step that is about to be launched, and may still take others in. A memory is a number that is equal for the slots
/// which hold the same buffer, and negative for the error word.
class Launching {
 public:
  using Memories = std::function<bool(int)>;

  Launching(Step step, std::vector<int> memories);

  [[nodiscard]] const std::vector<int>& memories() const { return memories_; }

  /// Takes in a step that could run next, if the gain is wanted.
  bool absorb(const Step& next, const std::vector<int>& memories, const std::function<bool(Gain)>& wanted,
              Merger& merger);
  /// Leaves out the results that only the steps which it took in have read.
  void drop_stores(const Memories& is_dead);
  /// Writes results over the inputs that it may take, and notes that in `overwrites`.
  void write_over(const Memories& may_take, const Memories& may_move, ir::NodeMap<ir::Node>& overwrites);

  Step take() { return std::move(step_); }

 private:
  [[nodiscard]] bool writes(int slot) const;
  void remove_slot(int slot, const ir::Node& replacement);

  Step step_;
  std::vector<int> memories_;
  /// Why a result is stored, for each of the steps that it is made of.
  std::vector<std::pair<ir::Node, Decision>> reasons_;
  bool merged_ = false;
};

}  // namespace pellucid::schedule
