#pragma once

#include <atomic>
#include <memory>

namespace pellucid {

/// What `make` gave when this lambda was first passed here. It stands in for a static variable, with two differences.
/// The value is never destroyed, since another thread may be in a call while the process exits. And threads that come
/// together each make one, of which one stays, since the child of a fork would wait for ever for a thread to finish.
template <class Make>
auto& lasting(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<Value*> kept{nullptr};
  Value* value = kept.load(std::memory_order_acquire);
  if (value != nullptr) [[likely]]
    return *value;
  std::unique_ptr<Value> fresh(new Value(make()));  // NOLINT(modernize-make-unique): a Value need not be movable.
  return kept.compare_exchange_strong(value, fresh.get()) ? *fresh.release() : *value;
}

}  // namespace pellucid
