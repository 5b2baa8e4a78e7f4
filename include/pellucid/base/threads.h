#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

namespace pellucid {

/// The processors that this process may use: the lesser of its affinity and its cgroup's quota.
int available_processors();

/// How many threads run CPU kernels: what set_threads() chose, else PELLUCID_THREADS, else available_processors().
int thread_count();
void set_threads(int count);

/// Runs `work(0)` to `work(count - 1)` on up to `threads` new threads with large stacks, and waits. For slow jobs
/// such as compiling. Rethrows the exception of the lowest index that threw.
void run_in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& work);

/// A mutex that the child of a fork never finds locked.
class ForkSafeMutex {
 public:
  enum class Hold : std::uint8_t {
    Brief,  ///< A fork waits for it, so the child sees whole data. Its holder takes no other brief one.
    Long,   ///< It only makes threads take turns. The child gets it unlocked, whatever its holder was doing.
  };

  explicit ForkSafeMutex(Hold hold = Hold::Brief);
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;

  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  friend struct ForkHandlers;

  std::mutex mutex_;
  Hold hold_;
};

/// How many forks lie between the first process and this one. Threads and driver handles do not survive one.
std::uint32_t fork_generation();

}  // namespace pellucid
