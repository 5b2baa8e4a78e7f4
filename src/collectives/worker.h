#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

namespace pellucid::collectives {

/// Runs jobs in order, on a thread that lasts as long as the process. So a Worker is never destroyed.
class Worker {
 public:
  /// Without a thread, a job runs when it is posted.
  explicit Worker(bool with_thread);

  std::future<void> post(std::function<void()> job);

 private:
  [[noreturn]] void work();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::packaged_task<void()>> jobs_;
  bool has_thread_;
};

}  // namespace pellucid::collectives
