#include "device/timeline.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "pellucid/device/streams.h"

namespace pellucid {
namespace {

// A program that queues more calls than this without reading anything waits once, which also bounds what a buffer
// carries.
constexpr std::size_t kSlots = 256;
constexpr std::size_t kSlotBytes = 64;

}  // namespace

void fail_index_out_of_range() {
  fail<IndexError>("an index is out of range: a tensor of indices points outside the axis that it selects from");
}

void Timeline::reach(std::uint64_t mark) {
  std::uint64_t known = reached_;
  while (known < mark && !reached_.compare_exchange_weak(known, mark)) {
  }
}

void Timeline::synchronize() {
  const std::uint64_t point = mark();
  backend_->synchronize();
  reach(point);
}

std::function<void()> Timeline::wait_for_queued() {
  if (!queues_) return [] {};
  auto* shared = dynamic_cast<SharesStreams*>(backend_);
  if (shared == nullptr) return [this] { synchronize(); };
  const std::uint64_t point = mark();
  return [this, point, wait = shared->mark()] {
    wait();
    reach(point);
  };
}

std::int32_t& Timeline::word(std::size_t slot) const {
  return *reinterpret_cast<std::int32_t*>(host_words_ + slot * kSlotBytes);
}

void Timeline::allocate_words() {
  Allocator& allocator = backend_->allocator();
  const Allocation words = allocator.allocate(kSlots * kSlotBytes, {.host = true});
  if (auto* host = static_cast<std::byte*>(allocator.host_pointer(words))) {
    std::memset(host, 0, words.bytes);
    const std::lock_guard lock(mutex_);
    if (host_words_ == nullptr) {
      words_ = words;
      for (std::size_t slot = kSlots; slot-- > 0;) free_slots_.push_back(slot);
      host_words_ = host;
      return;
    }
  }
  allocator.free(words);
  if (host_words_ == nullptr) fail<DeviceError>("the back end's allocator gives no pointer to its host memory");
}

void Timeline::settle() {
  const std::lock_guard lock(mutex_);
  for (; !in_flight_.empty() && reached(in_flight_.front().mark); in_flight_.pop_front()) {
    const InFlight& call = in_flight_.front();
    *call.outcome = std::exchange(word(call.slot), 0) == 0 ? Outcome::Clean : Outcome::Failed;
    free_slots_.push_back(call.slot);
  }
}

std::size_t Timeline::take_slot() {
  if (host_words_ == nullptr) allocate_words();
  for (;; sched_yield()) {
    settle();
    if (const std::lock_guard lock(mutex_); !free_slots_.empty()) {
      const std::size_t slot = free_slots_.back();
      free_slots_.pop_back();
      return slot;
    }
    synchronize();
  }
}

Timeline::ErrorWord::ErrorWord(Timeline& timeline)
    : timeline_(&timeline),
      outcome_(std::make_shared<std::atomic<Outcome>>(Outcome::Pending)),
      slot_(timeline.take_slot()) {}

Timeline::ErrorWord::~ErrorWord() {
  const std::lock_guard lock(timeline_->mutex_);
  timeline_->in_flight_.push_back({slot_, timeline_->mark(), outcome_});
}

bool Timeline::ErrorWord::wait_and_read(const std::function<void()>& queue_more) const {
  const std::function<void()> wait = timeline_->wait_for_queued();
  queue_more();
  wait();
  return timeline_->word(slot_) != 0;
}

void* Timeline::ErrorWord::address() const {
  return timeline_->backend_->allocator().address(timeline_->words_, slot_ * kSlotBytes);
}

std::shared_ptr<const PendingErrors> Timeline::errors_of(const OutcomePtr& own, std::span<const BufferPtr> inputs) {
  std::vector<const PendingErrors*> seen;
  for (const BufferPtr& input : inputs) {
    const PendingErrors* errors = input ? input->errors().get() : nullptr;
    if (errors != nullptr && std::ranges::find(seen, errors) == seen.end()) seen.push_back(errors);
  }
  if (!own && seen.empty()) return nullptr;

  settle();
  std::vector<OutcomePtr> calls;
  for (const PendingErrors* errors : seen) {
    const auto earlier = static_cast<std::ptrdiff_t>(calls.size());
    for (const OutcomePtr& call : errors->calls) {
      const Outcome outcome = *call;
      if (outcome == Outcome::Failed) return std::make_shared<PendingErrors>(PendingErrors{{call}});
      if (outcome == Outcome::Pending && std::count(calls.begin(), calls.begin() + earlier, call) == 0) {
        calls.push_back(call);
      }
    }
  }
  if (own && *own != Outcome::Clean) calls.push_back(own);
  return calls.empty() ? nullptr : std::make_shared<PendingErrors>(PendingErrors{std::move(calls)});
}

void Timeline::check(const std::shared_ptr<const PendingErrors>& errors) {
  if (!errors) return;
  settle();
  for (const OutcomePtr& call : errors->calls) {
    if (*call == Outcome::Pending) {
      synchronize();
      settle();
    }
    if (*call == Outcome::Failed) fail_index_out_of_range();
  }
}

}  // namespace pellucid
