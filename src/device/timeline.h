#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "pellucid/device/backend.h"
#include "pellucid/device/reuse.h"

namespace pellucid {

/// Whether one call had an index out of range.
enum class Outcome : std::uint8_t { Pending, Clean, Failed };
using OutcomePtr = std::shared_ptr<std::atomic<Outcome>>;

/// The calls that a value depends on, but for those that are known to be clean.
class PendingErrors {
 public:
  std::vector<OutcomePtr> calls;
};

/// How far a device's queue is known to have come, and the error words of the calls in it. It learns only from the
/// waits that happen anyway, so it adds nothing to the queue.
class Timeline final : public ReusingAllocator::Queue {
 public:
  explicit Timeline(Backend& backend) : backend_(&backend), queues_(backend.traits().queues) {}

  std::uint64_t mark() override { return queues_ ? ++marked_ : 0; }
  [[nodiscard]] bool reached(std::uint64_t mark) const override { return mark <= reached_; }
  /// Notes that a wait has ended which began after `mark` was taken.
  void reach(std::uint64_t mark);
  void synchronize();
  /// A function that waits for what is queued by now, and for no more if the back end can tell.
  [[nodiscard]] std::function<void()> wait_for_queued();

  /// An int32 of 0 that kernels can write and the host can read, lent to one call.
  class ErrorWord {
   public:
    explicit ErrorWord(Timeline& timeline);
    /// Hands the word to the timeline, so the launches of the call must be queued by then.
    ~ErrorWord();
    ErrorWord(const ErrorWord&) = delete;
    ErrorWord& operator=(const ErrorWord&) = delete;

    [[nodiscard]] void* address() const;
    /// Whether a launch that has been queued sets the word. `queue_more` keeps the device busy during the wait.
    [[nodiscard]] bool wait_and_read(const std::function<void()>& queue_more) const;
    [[nodiscard]] const OutcomePtr& outcome() const { return outcome_; }

   private:
    Timeline* timeline_;
    OutcomePtr outcome_;
    std::size_t slot_;
  };

  /// What the results of a call carry: its own outcome, which may be null, and those of its inputs.
  std::shared_ptr<const PendingErrors> errors_of(const OutcomePtr& own, std::span<const BufferPtr> inputs);
  /// Throws IndexError if one of the calls failed. Waits for them if it must.
  void check(const std::shared_ptr<const PendingErrors>& errors);

 private:
  struct InFlight {
    std::size_t slot = 0;
    std::uint64_t mark = 0;
    OutcomePtr outcome;
  };

  std::size_t take_slot();
  void allocate_words();
  void settle();
  [[nodiscard]] std::int32_t& word(std::size_t slot) const;

  Backend* backend_;
  bool queues_;
  std::atomic<std::uint64_t> marked_{0};
  std::atomic<std::uint64_t> reached_{0};

  ForkSafeMutex mutex_;
  std::atomic<std::byte*> host_words_{nullptr};
  Allocation words_;
  std::vector<std::size_t> free_slots_;
  std::deque<InFlight> in_flight_;
};

[[noreturn]] void fail_index_out_of_range();

}  // namespace pellucid
