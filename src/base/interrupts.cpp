#include "pellucid/base/interrupts.h"

#include <utility>

#include "base/abandoning.h"
#include "pellucid/base/error.h"

namespace pellucid {
namespace {

std::atomic<void (*)()> installed{nullptr};
std::atomic<void (*)(const std::function<void()>&)> wait_wrapper{nullptr};
thread_local const std::atomic<bool>* abandoned = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { installed = check; }

void check_interrupt() {
  if (abandoned != nullptr) {
    if (*abandoned) throw Error("the work was interrupted");
  } else if (void (*check)() = installed.load(std::memory_order_relaxed)) {
    check();
  }
}

void set_wait_wrapper(void (*around)(const std::function<void()>& wait)) { wait_wrapper = around; }

void wait_as_guest(const std::function<void()>& wait) {
  const auto around = wait_wrapper.load();
  around != nullptr ? around(wait) : wait();
}

WorkingFor::WorkingFor(const std::atomic<bool>& flag) : outer_(std::exchange(abandoned, &flag)) {}

WorkingFor::~WorkingFor() { abandoned = outer_; }

bool may_be_abandoned() { return abandoned != nullptr && installed != nullptr; }

bool is_abandoned() { return abandoned != nullptr && *abandoned; }

}  // namespace pellucid
