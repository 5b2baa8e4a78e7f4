// Ctrl-C in work that runs without the GIL. Taking the GIL at each look would be slow, so a handler in front of
// Python's notes the signal, and the GIL is taken only once there has been one.

#include "pellucid/base/interrupts.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

#include "bindings.h"
#include "gil.h"

namespace pellucid::python {
namespace {

constexpr std::int64_t kMillisecondsBetweenLooks = 100;

std::atomic<void (*)(int)> pythons_handler{nullptr};
std::atomic<bool> signalled{false};
std::atomic<std::int64_t> next_look{0};

void note_signal(int number) {
  pythons_handler.load()(number);
  signalled = true;
}

/// `signal.signal` puts Python's handler back, as a notebook does for each cell. Any other handler is left alone.
void stand_in_front() {
  struct sigaction action{};
  if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO) != 0) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  void (*known)(int) = nullptr;
  if (!pythons_handler.compare_exchange_strong(known, action.sa_handler) && known != action.sa_handler) return;
  action.sa_handler = note_signal;
  sigaction(SIGINT, &action, nullptr);
}

void raise_if_signalled() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  if (const std::int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000; now >= next_look) {
    next_look = now + kMillisecondsBetweenLooks;
    stand_in_front();
  }
  if (!signalled || syscall(SYS_gettid) != getpid()) return;
  signalled = false;
  const AcquireGil locked;
  // A program's own handler may use the tensors of this very call, so it runs when the call has returned.
  const bool is_default = helper("_signal", "getsignal")(SIGINT).is(helper("_signal", "default_int_handler"));
  if (!is_default || PyOS_InterruptOccurred() == 0) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

/// The thread that is waited for may need the GIL, and so do all the others.
void wait_without_gil(const std::function<void()>& wait) {
  std::optional<ReleaseGil> released;
  if (holds_gil()) released.emplace();
  wait();
}

void bind_interrupts(nb::module_& /*core*/) {
  set_wait_wrapper(wait_without_gil);
  stand_in_front();
  set_interrupt_check(raise_if_signalled);
}

const Binding binding(bind_interrupts);

}  // namespace
}  // namespace pellucid::python
