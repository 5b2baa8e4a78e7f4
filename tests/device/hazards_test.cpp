#include "device/hazards.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace pellucid {
namespace {

using Footprint = LaunchGraph::Footprint;

bool touch_one_place(const Footprint& first, const Footprint& second) {
  std::set<std::size_t> written;
  std::set<std::size_t> touched;
  for (const LaunchGraph::Use& use : first) {
    for (std::size_t at = use.begin; at < use.end; ++at) (use.written ? written : touched).insert(at);
  }
  for (const LaunchGraph::Use& use : second) {
    for (std::size_t at = use.begin; at < use.end; ++at) {
      if (written.contains(at) || (use.written && touched.contains(at))) return true;
    }
  }
  return false;
}

class Hazards : public testing::TestWithParam<std::size_t> {};

TEST_P(Hazards, EveryConflictIsOrderedAndNoWaitIsNeedless) {
  const std::size_t window = GetParam();
  std::mt19937 random(window);
  std::vector<Footprint> steps(150);
  for (Footprint& step : steps) {
    while (step.size() < 3) {
      const std::size_t begin = random() % 80;
      step.push_back({begin, begin + 1 + random() % 3, step.empty()});
    }
  }
  const auto waits = find_waits(steps, window);

  std::vector<std::set<std::size_t>> ended(steps.size());
  for (std::size_t step = 0; step < steps.size(); ++step) {
    const auto must_follow = [&](std::size_t other) {
      return step - other >= window || touch_one_place(steps[other], steps[step]);
    };
    for (const std::size_t other : waits[step]) {
      EXPECT_TRUE(must_follow(other)) << step << " waits for " << other;
      EXPECT_TRUE(ended[step].insert(other).second) << step << " waits twice for " << other;
      ended[step].insert(ended[other].begin(), ended[other].end());
    }
    for (std::size_t other = 0; other < step; ++other)
      EXPECT_TRUE(!must_follow(other) || ended[step].contains(other)) << step << " may overtake " << other;
  }
}

INSTANTIATE_TEST_SUITE_P(Windows, Hazards, testing::Values(1, 2, 4, 32));

}  // namespace
}  // namespace pellucid
