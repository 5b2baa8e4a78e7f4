#include "pellucid/base/decisions.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <utility>

#include "base/fail.h"
#include "base/lasting.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

enum Listener : std::uint8_t { kLogUnread = 1, kLog = 2, kWindow = 4, kEachCollector = 8 };

// One word, so that publishing to nobody is one load.
std::atomic<unsigned> listeners{kLogUnread};

thread_local DecisionCollector* collector = nullptr;

/// A decision with its texts end to end, in memory that the next one at its place reuses.
class Entry {
 public:
  void assign(const Decision& decision, std::uint64_t sequence) {
    for (std::size_t i = 0; i < kTexts.size(); ++i) bounds_[i + 1] = bounds_[i] + (decision.*kTexts[i]).size();
    if (texts_.size() < bounds_.back()) {
      const auto wanted = std::exchange(bounds_, {});  // The entry stays valid if there is no memory.
      texts_.resize(wanted.back());
      bounds_ = wanted;
    }
    for (std::size_t i = 0; i < kTexts.size(); ++i) {
      std::memcpy(&texts_[bounds_[i]], (decision.*kTexts[i]).data(), bounds_[i + 1] - bounds_[i]);
    }
    required_ = decision.required;
    available_ = decision.available;
    slow_path_ = decision.slow_path;
    sequence_ = sequence;
  }

  [[nodiscard]] Decision get() const {
    Decision decision{.required = required_, .available = available_, .slow_path = slow_path_, .sequence = sequence_};
    for (std::size_t i = 0; i < kTexts.size(); ++i)
      decision.*kTexts[i] = texts_.substr(bounds_[i], bounds_[i + 1] - bounds_[i]);
    return decision;
  }

 private:
  static constexpr std::array kTexts = {&Decision::site,       &Decision::op,      &Decision::chose,
                                        &Decision::instead_of, &Decision::because, &Decision::kernel};

  std::string texts_;
  std::array<std::size_t, kTexts.size() + 1> bounds_{};
  std::optional<std::int64_t> required_;
  std::optional<std::int64_t> available_;
  bool slow_path_ = false;
  std::uint64_t sequence_ = 0;
};

struct Window {
  ForkSafeMutex mutex;
  std::vector<Entry> entries;  // A ring once it is full.
  std::size_t capacity = 0;
  std::size_t oldest = 0;
  std::uint64_t published = 0;
  std::uint64_t sequence = 0;
};

Window& window() {
  return lasting([] { return Window(); });
}

void log_line(const std::string& text) { std::fputs(("pellucid: " + text + "\n").c_str(), stderr); }

void read_log_switch() {
  try {
    if (flag_switch("PELLUCID_LOG")) listeners |= kLog;
  } catch (const ValueError& error) {
    log_line(error.what());
  }
  listeners &= ~unsigned{kLogUnread};
}

std::uint64_t append(const Decision& decision) {
  Window& w = window();
  const std::lock_guard lock(w.mutex);
  ++w.sequence;
  if (w.capacity == 0) return w.sequence;
  ++w.published;
  if (w.entries.size() < w.capacity) {
    w.entries.emplace_back().assign(decision, w.sequence);
  } else {
    w.entries[w.oldest].assign(decision, w.sequence);
    if (++w.oldest == w.capacity) w.oldest = 0;
  }
  return w.sequence;
}

[[gnu::noinline]] void deliver(const Decision& decision) noexcept {
  try {
    if ((listeners & kLogUnread) != 0) read_log_switch();
    if (listeners == 0) return;
    const std::uint64_t sequence = append(decision);
    if (listeners >= kEachCollector && collector != nullptr)
      collector->collected.emplace_back(decision).sequence = sequence;
    if ((listeners & kLog) != 0) log_line(fmt::format("#{} {}", sequence, describe(decision)));
  } catch (const std::exception&) {
    std::fputs("pellucid: a decision was lost for lack of memory\n", stderr);
  }
}

void open_window(std::size_t capacity) {
  Window& w = window();
  const std::lock_guard lock(w.mutex);
  w.entries = std::vector<Entry>();
  w.capacity = capacity;
  w.oldest = 0;
  w.published = 0;
  if (capacity == 0) {
    listeners &= ~unsigned{kWindow};
  } else {
    listeners |= kWindow;
  }
}

}  // namespace

void publish(const Decision& decision) noexcept {
  if (listeners.load(std::memory_order_relaxed) != 0) deliver(decision);
}

void record_decisions(std::size_t capacity) {
  if (capacity == 0) fail<ValueError>("record_decisions: the capacity must be at least 1");
  open_window(capacity);
}

void stop_recording_decisions() { open_window(0); }

std::vector<Decision> decisions() {
  Window& w = window();
  const std::lock_guard lock(w.mutex);
  std::vector<Decision> result;
  for (std::size_t i = 0; i < w.entries.size(); ++i)
    result.push_back(w.entries[(w.oldest + i) % w.entries.size()].get());
  return result;
}

std::uint64_t decisions_published() {
  const std::lock_guard lock(window().mutex);
  return window().published;
}

DecisionCollector::DecisionCollector() : outer_(std::exchange(collector, this)) { listeners += kEachCollector; }

DecisionCollector::~DecisionCollector() {
  listeners -= kEachCollector;
  collector = outer_;
  if (outer_ != nullptr) outer_->collected.insert(outer_->collected.end(), collected.begin(), collected.end());
}

std::string describe(const Decision& decision) {
  std::string text = decision.slow_path ? "slow path, " + decision.site : decision.site;
  if (!decision.op.empty()) text += " of " + decision.op;
  if (!decision.kernel.empty()) text += " in " + decision.kernel;
  text += ": " + decision.chose;
  if (!decision.instead_of.empty()) text += " instead of " + decision.instead_of;
  if (!decision.because.empty()) text += ", because " + decision.because;
  if (decision.required) text += fmt::format("; required {}", *decision.required);
  if (decision.available) text += fmt::format("; available {}", *decision.available);
  return text;
}

}  // namespace pellucid
