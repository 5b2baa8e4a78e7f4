#include "pellucid/base/threads.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <exception>
#include <fstream>
#include <memory>
#include <sstream>
#include <unordered_set>
#include <vector>

#include "base/abandoning.h"
#include "base/fail.h"
#include "base/fork_order.h"
#include "base/lasting.h"
#include "base/thread.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/switches.h"

namespace pellucid {

struct ForkHandlers {
  std::mutex mutex;
  std::unordered_set<ForkSafeMutex*> all;
  std::atomic<std::uint32_t> generation{0};

  static ForkHandlers& get() {
    return lasting([] { return ForkHandlers(); });
  }

  static void before() {
    get().mutex.lock();
    for (ForkSafeMutex* each : get().all) {
      if (each->hold_ == ForkSafeMutex::Hold::Brief) each->lock();
    }
  }

  static void in_parent() {
    for (ForkSafeMutex* each : get().all) {
      if (each->hold_ == ForkSafeMutex::Hold::Brief) each->unlock();
    }
    get().mutex.unlock();
  }

  static void in_child() {
    for (ForkSafeMutex* each : get().all) {
      if (each->hold_ == ForkSafeMutex::Hold::Long) std::construct_at(&each->mutex_);
    }
    ++get().generation;
    in_parent();
  }
};

ForkSafeMutex::ForkSafeMutex(Hold hold) : hold_(hold) {
  const std::lock_guard lock(ForkHandlers::get().mutex);
  ForkHandlers::get().all.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(ForkHandlers::get().mutex);
  ForkHandlers::get().all.erase(this);
}

std::uint32_t fork_generation() { return ForkHandlers::get().generation.load(std::memory_order_relaxed); }

namespace {

[[gnu::constructor(kForkOrderOfMutexes)]] void watch_forks() {
  pthread_atfork(ForkHandlers::before, ForkHandlers::in_parent, ForkHandlers::in_child);
}

constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{16} << 20;

std::atomic<int> chosen_threads{0};

std::string text_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// Reads "quota period". No quota is spelled "max" in version 2, and -1 in version 1.
std::optional<int> processors_in(const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(words >> quota >> period) || quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, kMaxThreads));
}

int affinity_processors() {
  std::vector<cpu_set_t> sets(8);
  const std::size_t bytes = sets.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, sets.data()) == 0) return CPU_COUNT_S(bytes, sets.data());
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

/// False if the thread still runs after a few hundredths of a second.
bool join_soon(pthread_t thread) {
  constexpr long kSecond = 1'000'000'000;
  timespec limit{};
  clock_gettime(CLOCK_REALTIME, &limit);
  limit.tv_nsec += kSecond / 40;
  limit = {limit.tv_sec + limit.tv_nsec / kSecond, limit.tv_nsec % kSecond};
  return pthread_timedjoin_np(thread, nullptr, &limit) != ETIMEDOUT;
}

}  // namespace

std::optional<int> cgroup_processors(const std::string& membership, const std::string& root) {
  std::optional<int> least;
  std::istringstream lines(membership);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;

    // An ancestor's quota binds too, and a container may see its own group as the root.
    for (std::string group = line.substr(second + 1);; group.resize(group.rfind('/'))) {
      const std::string folder = fmt::format("{}/{}{}/", root, controllers, group);
      const auto found = processors_in(controllers.empty() ? text_of(folder + "cpu.max")
                                                           : text_of(folder + "cpu.cfs_quota_us") + " " +
                                                                 text_of(folder + "cpu.cfs_period_us"));
      if (found) least = std::min(*found, least.value_or(*found));
      if (group.find('/') == std::string::npos) break;
    }
  }
  return least;
}

int available_processors() {
  const int quota = cgroup_processors(text_of("/proc/self/cgroup"), "/sys/fs/cgroup").value_or(kMaxThreads);
  return std::clamp(affinity_processors(), 1, quota);
}

int thread_count() {
  int count = chosen_threads.load(std::memory_order_relaxed);
  if (count != 0) return count;
  const auto wanted = integer_switch("PELLUCID_THREADS", 1, kMaxThreads);
  chosen_threads.compare_exchange_strong(count, wanted ? static_cast<int>(*wanted) : available_processors());
  return chosen_threads;
}

void set_threads(int count) {
  if (count < 1 || count > kMaxThreads) fail<ValueError>("set_threads: {} is not from 1 to {}", count, kMaxThreads);
  chosen_threads = count;
}

std::optional<pthread_t> start_thread(std::function<void()> body) {
  using Body = std::function<void()>;
  const auto enter = [](void* argument) -> void* {
    const std::unique_ptr<Body> owned(static_cast<Body*>(argument));
    (*owned)();
    return nullptr;
  };
  auto* argument = new Body(std::move(body));

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  pthread_t thread{};
  const int status = pthread_create(&thread, &attributes, enter, argument);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  pthread_attr_destroy(&attributes);

  if (status == 0) return thread;
  delete argument;
  return std::nullopt;
}

void run_in_parallel(std::size_t count, int threads, const std::function<void(std::size_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next{0};
  std::atomic<bool> abandoned{false};
  const auto drain = [&] {
    const WorkingFor caller(abandoned);
    for (std::size_t i = next++; i < count && !abandoned; i = next++) {
      try {
        work(i);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    }
  };

  std::vector<pthread_t> started;
  const std::size_t wanted = std::min(count, static_cast<std::size_t>(std::max(threads, 1)));
  started.reserve(wanted);
  for (std::size_t i = 0; i < wanted; ++i) {
    if (const auto thread = start_thread(drain)) started.push_back(*thread);
  }
  if (started.empty()) drain();
  // Also after the last join: a terminal's Ctrl-C kills compilers too, and their failure is not the cause.
  std::exception_ptr interrupt;
  for (std::size_t joined = 0; joined < started.size();) {
    if (join_soon(started[joined])) ++joined;
    try {
      if (!abandoned) check_interrupt();
    } catch (...) {
      interrupt = std::current_exception();
      abandoned = true;
    }
  }
  if (interrupt) std::rethrow_exception(interrupt);
  for (const auto& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace pellucid
