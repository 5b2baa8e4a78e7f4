#include "backends/cuda/context.h"

#include <utility>

#include "base/fail.h"
#include "pellucid/base/threads.h"

namespace pellucid::cuda {

Context::Context(const Driver& driver, int device) : driver_(driver), generation_(fork_generation()) {
  driver_.call(driver_.cuDevicePrimaryCtxRetain, &handle_, device);
  const Current current(*this);
  driver_.call(driver_.cuStreamCreate, &stream_, kStreamNonBlocking);
}

void Context::synchronize() {
  const Current current(*this);
  driver_.call(driver_.cuStreamSynchronize, stream_);
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) fail<DeviceError>("while freeing an object, {}", std::exchange(failure_, {}));
}

void Context::order(Handle first, Handle then) {
  if (first == then) return;
  const Current current(*this);
  if (first == nullptr) return driver_.call(driver_.cuCtxSynchronize);
  const std::lock_guard lock(mutex_);
  if (ordering_ == nullptr) driver_.call(driver_.cuEventCreate, &ordering_, kEventDisableTiming);
  driver_.call(driver_.cuEventRecord, ordering_, first);
  driver_.call(driver_.cuStreamWaitEvent, then, ordering_, 0);
}

void Context::release(const std::function<void()>& work) noexcept {
  if (generation_ != fork_generation()) return;
  try {
    const Current current(*this);
    work();
  } catch (const std::exception& error) {
    keep_failure(error.what());
  }
}

void Context::keep_failure(const char* message) noexcept {
  const std::lock_guard lock(mutex_);
  if (failure_.empty()) failure_ = message;
}

Context::Current::Current(Context& context) : context_(&context) {
  if (context.generation_ != fork_generation()) {
    fail<DeviceError>(
        "CUDA was opened before this process was forked, and does not survive that. Start the process afresh.");
  }
  const Driver& driver = context.driver_;
  driver.call(driver.cuCtxGetCurrent, &previous_);
  if (previous_ != context.handle_) driver.call(driver.cuCtxSetCurrent, context.handle_);
}

Context::Current::~Current() {
  // A thread that had no context keeps ours, which spares its later calls the switch.
  if (previous_ == nullptr || previous_ == context_->handle_) return;
  if (context_->driver_.cuCtxSetCurrent.pointer(previous_) != kSuccess)
    context_->keep_failure("cuCtxSetCurrent failed");
}

Event::Event(Context& context, unsigned flags) : context_(&context) {
  context.driver().call(context.driver().cuEventCreate, &handle_, flags);
}

Event::~Event() {
  context_->release([&] { context_->driver().call(context_->driver().cuEventDestroy, handle_); });
}

}  // namespace pellucid::cuda
