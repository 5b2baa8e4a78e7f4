#include "schedule/memory.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {
namespace {

/// The most regions that a buffer is tried in, which keeps planning linear.
constexpr std::ptrdiff_t kMostTries = 1024;

struct Region {
  std::map<int, int> busy;  ///< From each first launch to the last.
  ir::NodeSet sizes;

  [[nodiscard]] bool is_free(const Lifetime& buffer) const {
    const auto later = busy.upper_bound(buffer.last);
    return later == busy.begin() || std::prev(later)->second < buffer.first;
  }
};

}  // namespace

// The largest buffers go first, so that a small one never makes a region grow or keeps a large one out of it.
MemoryPlan plan_memory(const std::vector<Lifetime>& buffers) {
  std::vector<std::int64_t> bytes;
  for (const Lifetime& buffer : buffers) bytes.push_back(ir::typical(buffer.bytes));
  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return bytes[i]; });

  MemoryPlan plan{.regions = std::vector<int>(buffers.size())};
  std::vector<Region> regions;
  for (const int i : order) {
    const Lifetime& buffer = buffers[i];
    const auto last_try = regions.rbegin() + std::min(std::ssize(regions), kMostTries);
    const auto smallest = std::find_if(regions.rbegin(), last_try, [&](const Region& x) { return x.is_free(buffer); });
    const auto chosen = static_cast<int>(smallest == last_try ? std::ssize(regions) : regions.rend() - smallest - 1);
    if (chosen == std::ssize(regions)) {
      regions.emplace_back();
      plan.region_bytes.push_back(buffer.bytes);
    }
    Region& region = regions[chosen];
    if (region.sizes.insert(buffer.bytes).second)
      plan.region_bytes[chosen] = ir::simplify(ir::maximum(plan.region_bytes[chosen], buffer.bytes));
    region.busy.emplace(buffer.first, buffer.last);
    plan.regions[i] = chosen;
  }
  return plan;
}

}  // namespace pellucid::schedule
