// Eight threads at once. These are also the tests to run under ThreadSanitizer.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <set>
#include <thread>

#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/jit.h"
#include "pellucid/tensor/random.h"

namespace pellucid {
namespace {

constexpr int kThreads = 8;
constexpr int kRounds = 50;

using Floats = std::vector<float>;

template <class Element>
Tensor on_cpu(const std::vector<Element>& values) {
  return asarray(values, {values.size()}, {.device = "cpu"});
}

/// Each thread calls `work` with its number, kRounds times.
void together(const std::function<void(int)>& work) {
  std::latch start(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      start.arrive_and_wait();
      for (int round = 0; round < kRounds; ++round) EXPECT_NO_THROW(work(thread));
    });
  }
}

TEST(EightThreads, BuildAndEvaluateAroundOneLazyTensor) {
  const Tensor shared = on_cpu(Floats{1, 2}) * 2;
  together([&](int thread) {
    const auto own = static_cast<float>(thread);
    EXPECT_EQ((shared + on_cpu(Floats{own, -own})).to_vector<float>(), (Floats{2 + own, 4 - own}));
  });
}

TEST(EightThreads, ShareAJittedModelThatFailsOnlyTheCallerWithABadIndex) {
  const Tensor table = reshape(on_cpu(Floats{0, 0, 1, 1, 2, 2, 3, 3}), {4, 2});
  const Tensor weight = reshape(on_cpu(Floats{1, 2}), {1, 2});
  Tensor calls = on_cpu(std::vector{0});
  const auto model = jit([&](const Tensor& ids) {
    calls += 1;
    return nn::linear(nn::embedding(ids, table), weight);
  });
  together([&](int thread) {
    const auto call = [&] { return model(on_cpu(std::vector{thread})).item<float>(); };
    if (thread < 4) {
      EXPECT_EQ(call(), 3 * thread);
    } else {
      EXPECT_THROW(call(), IndexError);
    }
  });
  EXPECT_EQ(calls.item<int>(), 4 * kRounds);
}

TEST(EightThreads, NeverDrawTheSameNumbersWithOrWithoutJit) {
  const auto draw = [](const Tensor& zero) {
    return zero + random::randint(0, INT64_C(1) << 62, {1}, {.device = "cpu"});
  };
  const auto jitted = jit(draw);
  const Tensor zero = on_cpu(std::vector<std::int64_t>{0});
  std::vector<std::vector<std::int64_t>> drawn(kThreads);
  together(
      [&](int thread) { drawn[thread].push_back((thread % 2 == 0 ? draw(zero) : jitted(zero)).item<std::int64_t>()); });
  std::set<std::int64_t> distinct;
  for (const auto& numbers : drawn) distinct.insert(numbers.begin(), numbers.end());
  EXPECT_EQ(distinct.size(), kThreads * kRounds);
}

TEST(EightThreads, MayBeCompilingWhileTheProcessExits) {
  const auto exit_meanwhile = [] {
    static std::atomic<int> sizes{1};
    // Handlers run in reverse, so this one lets the threads go on after any static of theirs is destroyed.
    std::atexit([] {
      for (const int end = sizes + 2 * kThreads; sizes < end;) std::this_thread::yield();
    });
    setenv("PELLUCID_CACHE_MB", "0", 1);  // NOLINT(concurrency-mt-unsafe)
    for (int thread = 0; thread < kThreads; ++thread) {
      std::thread([] {
        for (;;) eval(exp(arange(sizes++, TensorOptions{DType::Float32, "interp:generic"})));
      }).detach();
    }
    while (sizes < 2 * kThreads) std::this_thread::yield();
    std::exit(3);  // NOLINT(concurrency-mt-unsafe)
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_meanwhile(), ::testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace pellucid
