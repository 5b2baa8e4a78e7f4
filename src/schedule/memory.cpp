#include "schedule/memory.h"

#include <map>
#include <queue>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {

MemoryPlan plan_memory(const std::vector<Lifetime>& buffers) {
  struct Region {
    std::int64_t typical_bytes = 0;
    ir::NodeSet sizes;
  };
  MemoryPlan plan;
  std::vector<Region> regions;
  std::multimap<std::int64_t, int> idle;                                                            // By typical size.
  std::priority_queue<std::pair<int, int>, std::vector<std::pair<int, int>>, std::greater<>> busy;  // By last launch.
  for (const Lifetime& buffer : buffers) {
    for (; !busy.empty() && busy.top().first < buffer.first; busy.pop()) {
      idle.emplace(regions[busy.top().second].typical_bytes, busy.top().second);
    }
    const std::int64_t bytes = ir::typical(buffer.bytes);
    int chosen = static_cast<int>(regions.size());
    if (idle.empty()) {
      regions.emplace_back();
      plan.region_bytes.push_back(buffer.bytes);
    } else {
      // The smallest that is large enough, or else the one that has to grow least.
      auto best = idle.lower_bound(bytes);
      if (best == idle.end()) --best;
      chosen = best->second;
      idle.erase(best);
    }
    Region& region = regions[chosen];
    region.typical_bytes = std::max(region.typical_bytes, bytes);
    if (region.sizes.insert(buffer.bytes).second) {
      plan.region_bytes[chosen] = ir::simplify(ir::maximum(plan.region_bytes[chosen], buffer.bytes));
    }
    plan.regions.push_back(chosen);
    busy.emplace(buffer.last, chosen);
  }
  return plan;
}

}  // namespace pellucid::schedule
