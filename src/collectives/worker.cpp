#include "collectives/worker.h"

#include "base/thread.h"

namespace pellucid::collectives {

Worker::Worker(bool with_thread) : has_thread_(with_thread && start_thread([this] { work(); })) {}

std::future<void> Worker::post(std::function<void()> job) {
  std::packaged_task<void()> task(std::move(job));
  std::future<void> done = task.get_future();
  const std::lock_guard lock(mutex_);
  if (has_thread_) {
    jobs_.push_back(std::move(task));
    posted_.notify_one();
  } else {
    task();
  }
  return done;
}

void Worker::work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return !jobs_.empty(); });
    std::packaged_task<void()> task = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace pellucid::collectives
