#include "pellucid/base/decisions.h"

#include <atomic>
#include <cstdio>
#include <utility>

#include "base/fail.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

enum Listener : std::uint8_t { kLogUnread = 1, kLog = 2, kWindow = 4, kEachCollector = 8 };

// One word, so that publishing to nobody is one load.
std::atomic<unsigned> listeners{kLogUnread};

thread_local DecisionCollector* collector = nullptr;

struct Window {
  ForkSafeMutex mutex;
  std::vector<Decision> entries;  // A ring once it is full. Assigning to an entry reuses its strings' memory.
  std::size_t capacity = 0;
  std::size_t oldest = 0;
  std::uint64_t published = 0;
  std::uint64_t sequence = 0;
};

Window& window() {
  static auto* const instance = new Window;
  return *instance;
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
    w.entries.emplace_back(decision).sequence = w.sequence;
  } else {
    w.entries[w.oldest] = decision;
    w.entries[w.oldest].sequence = w.sequence;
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
  w.entries = std::vector<Decision>();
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
  const auto oldest = w.entries.begin() + static_cast<std::ptrdiff_t>(w.oldest);
  std::vector<Decision> result(oldest, w.entries.end());
  result.insert(result.end(), w.entries.begin(), oldest);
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
