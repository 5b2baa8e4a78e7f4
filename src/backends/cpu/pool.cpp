#include "backends/cpu/pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "base/float_environment.h"
#include "base/lasting.h"
#include "base/thread.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/host_allocator.h"

namespace pellucid::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the host's work between two calls of a model, since a wake-up costs tens of microseconds.
constexpr auto kSpin = std::chrono::microseconds(500);
// From then on a spinning thread offers its core, in case the thread that it waits for needs one.
constexpr auto kSpinAlone = std::chrono::microseconds(30);
// A worker that the system keeps putting on the caller's core leaves it at most this often.
constexpr auto kBetweenMoves = std::chrono::milliseconds(2);
constexpr std::size_t kCacheLinePair = 128;

/// Returns false if `ready` is not true by the end of `patience`.
template <class Ready>
bool spin_until(const Ready& ready, Clock::duration patience) {
  for (Clock::time_point start;;) {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    const auto now = Clock::now();
    if (start == Clock::time_point()) start = now;
    if (now - start > patience) return false;
    if (now - start > kSpinAlone) sched_yield();
  }
}

/// Moves this thread to another of the cores that it may use, if there is one for each of `threads`. It may still use
/// them all afterwards.
void leave_core(int core, std::size_t threads) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || std::cmp_less(CPU_COUNT(&allowed), threads)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

/// The Local memory of the blocks that one thread runs.
class LocalArea {
 public:
  LocalArea() = default;
  LocalArea(const LocalArea&) = delete;
  LocalArea& operator=(const LocalArea&) = delete;
  ~LocalArea() { release(); }

  void* reserve(std::size_t bytes) {
    if (bytes > memory_.bytes) {
      // Packed panels are sized for the L2 cache, and only a huge page spreads them evenly over its sets.
      constexpr std::size_t kHuge = HostAllocator::kHugePage;
      const std::size_t size =
          bytes <= HostAllocator::kOwnPages ? HostAllocator::kOwnPages : (bytes + kHuge - 1) / kHuge * kHuge;
      const Allocation larger = HostAllocator().allocate(size, {});
      release();
      memory_ = larger;
    }
    return get();
  }
  [[nodiscard]] void* get() const { return memory_.handle; }

 private:
  void release() {
    if (memory_.handle != nullptr) HostAllocator().free(memory_);
  }

  Allocation memory_;
};

/// One thread's share of a job: the blocks from `end - remaining` up to `end`. A thread gets the same part of each
/// job, so that it finds its data in its own cache, and then takes from the others'.
///
/// Whoever lowers `remaining` keeps the job from ending, and only then reads it. So the caller never waits for a
/// thread that is asleep or has lost its core, unless that thread holds blocks.
struct alignas(kCacheLinePair) Lane {
  std::atomic<std::int64_t> remaining{0};
  std::int64_t end = 0;
  Job job;
  std::atomic<std::uint32_t> asleep{0};
  LocalArea local;
};

class Pool {
 public:
  explicit Pool(int threads) : lanes_(threads) {
    workers_.reserve(lanes_.size());
    for (std::size_t i = 1; i < lanes_.size(); ++i) {
      const auto worker = start_thread([this, i] { serve(i); });
      if (!worker) break;
      workers_.push_back(*worker);
    }
    if (workers_.size() + 1 == lanes_.size()) return;
    publish({.site = "threads",
             .op = "CPU",
             .chose = "a smaller pool",
             .because = "the system starts no more threads",
             .required = threads,
             .available = static_cast<std::int64_t>(workers_.size() + 1),
             .slow_path = true});
  }

  ~Pool() {
    stopping_ = true;
    for (Lane& lane : lanes_) wake(lane);
    for (const pthread_t worker : workers_) pthread_join(worker, nullptr);
  }

  [[nodiscard]] bool is_for(int threads) const { return lanes_.size() == static_cast<std::size_t>(threads); }
  [[nodiscard]] bool survived() const { return generation_ == fork_generation(); }

  void run(const Job& job) {
    const std::int64_t count = std::min(job.blocks, static_cast<std::int64_t>(workers_.size() + 1));
    if (job.local_bytes > local_bytes_) {
      for (Lane& lane : lanes_) lane.local.reserve(job.local_bytes);
      local_bytes_ = job.local_bytes;
    }
    if (const int core = sched_getcpu(); core != callers_core_.load(std::memory_order_relaxed)) callers_core_ = core;
    unfinished_.store(job.blocks, std::memory_order_relaxed);
    const std::int64_t share = job.blocks / count;
    const std::int64_t extra = job.blocks % count;
    for (std::int64_t i = 0, end = 0; i < count; ++i) {
      const std::int64_t size = share + (i < extra ? 1 : 0);
      lanes_[i].job = job;
      lanes_[i].end = end += size;
      lanes_[i].remaining.store(size, std::memory_order_release);
    }
    // Against a worker that is about to sleep: either it sees its share, or we see that it sleeps.
    unfinished_.fetch_add(0);
    for (std::int64_t i = 1; i < count; ++i) wake(lanes_[i]);

    finish(0, drain(lanes_[0], lanes_[0]), count);
    spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; }, Clock::duration::max());
  }

 private:
  static void wake(Lane& lane) {
    if (lane.asleep.load() != 0 && lane.asleep.exchange(0) != 0) {
      syscall(SYS_futex, &lane.asleep, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
    }
  }

  /// Spans shrink towards the end of a share, so that threads finish together. Returns how many blocks it ran.
  static std::int64_t drain(Lane& lane, const Lane& own) {
    std::int64_t done = 0;
    for (std::int64_t remaining = lane.remaining.load(std::memory_order_relaxed); remaining > 0;) {
      const std::int64_t take = (remaining + 1) / 2;
      if (!lane.remaining.compare_exchange_weak(remaining, remaining - take, std::memory_order_acquire)) continue;
      const std::int64_t first = lane.end - remaining;
      lane.job.entry(lane.job.buffers, lane.job.scalars, first, first + take, own.local.get());
      done += take;
      remaining -= take;
    }
    return done;
  }

  void finish(std::size_t own, std::int64_t done, std::size_t count) {
    for (std::size_t i = 1; i < count; ++i) done += drain(lanes_[own + i - (own + i < count ? 0 : count)], lanes_[own]);
    unfinished_.fetch_sub(done, std::memory_order_release);
  }

  void serve(std::size_t own) {
    Lane& lane = lanes_[own];
    const auto called = [&] { return lane.remaining.load() > 0 || stopping_; };
    for (Clock::time_point moved; !stopping_;) {
      // A busy or virtual machine wakes a thread on its waker's core, and takes tens of milliseconds to part them.
      const int core = sched_getcpu();
      if (core >= 0 && core == callers_core_.load(std::memory_order_relaxed) && Clock::now() - moved > kBetweenMoves) {
        leave_core(core, lanes_.size());
        moved = Clock::now();
      }
      if (const std::int64_t done = drain(lane, lane); done != 0) {
        finish(own, done, std::min(static_cast<std::size_t>(lane.job.blocks), workers_.size() + 1));
      }
      if (spin_until(called, kSpin)) continue;
      lane.asleep = 1;
      if (!called()) syscall(SYS_futex, &lane.asleep, FUTEX_WAIT_PRIVATE, 1, nullptr, nullptr, 0);
      lane.asleep = 0;
    }
  }

  std::vector<Lane> lanes_;
  std::vector<pthread_t> workers_;
  std::size_t local_bytes_ = 0;
  std::uint32_t generation_ = fork_generation();
  std::atomic<bool> stopping_{false};
  std::atomic<int> callers_core_{-1};
  alignas(kCacheLinePair) std::atomic<std::int64_t> unfinished_{0};
};

struct SharedPool {
  ForkSafeMutex busy{ForkSafeMutex::Hold::Long};
  std::unique_ptr<Pool> pool;

  Pool& get(int threads) {
    // After a fork the workers are gone, and there is nobody to join.
    if (pool && !pool->survived()) std::ignore = pool.release();
    if (!pool || !pool->is_for(threads)) pool = std::make_unique<Pool>(threads);
    return *pool;
  }
};

}  // namespace

void run_blocks(const Job& job) {
  const StandardFloats floats;
  if (const int threads = thread_count(); job.blocks > 1 && threads > 1) {
    SharedPool& shared = lasting([] { return SharedPool(); });
    if (const std::unique_lock lock(shared.busy, std::try_to_lock); lock) return shared.get(threads).run(job);
  }
  thread_local LocalArea local;
  job.entry(job.buffers, job.scalars, 0, job.blocks, local.reserve(job.local_bytes));
}

}  // namespace pellucid::cpu
