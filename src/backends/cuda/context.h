#pragma once

#include <mutex>
#include <string>

#include "backends/cuda/driver.h"

namespace pellucid::cuda {

/// One GPU's primary context, which other libraries in the process share, and our one stream in it.
class Context {
 public:
  Context(const Driver& driver, int device);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] Handle stream() const { return stream_; }

  /// Waits for the stream. Also throws what a release() has failed with since.
  void synchronize();

  /// Makes what `then` is given from now on wait for what `first` holds. For a null `first`, waits for every stream.
  void order(Handle first, Handle then);

  /// For a destructor: does `work` in the context, and keeps its failure for the next synchronize().
  void release(const std::function<void()>& work) noexcept;

  /// Makes the context current for a scope, and then puts back the one that the thread had.
  class Current {
   public:
    explicit Current(Context& context);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    Context* context_;
    Handle previous_ = nullptr;
  };

 private:
  void keep_failure(const char* message) noexcept;

  Driver driver_;
  Handle handle_ = nullptr;
  Handle stream_ = nullptr;
  Handle ordering_ = nullptr;  ///< An event. A wait is for the record that it held then, so one serves all.
  std::uint32_t generation_;
  std::mutex mutex_;
  std::string failure_;
};

class Event {
 public:
  Event(Context& context, unsigned flags);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  /// These need the context to be current.
  void record() const { context_->driver().call(context_->driver().cuEventRecord, handle_, context_->stream()); }
  void wait() const { context_->driver().call(context_->driver().cuEventSynchronize, handle_); }
  [[nodiscard]] Handle get() const { return handle_; }

 private:
  Context* context_;
  Handle handle_ = nullptr;
};

}  // namespace pellucid::cuda
