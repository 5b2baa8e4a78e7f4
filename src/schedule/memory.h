#pragma once

#include <vector>

#include "pellucid/ir/node.h"

namespace pellucid::schedule {

/// A temporary buffer, which is in use from launch `first` to launch `last`.
struct Lifetime {
  ir::Node bytes;
  int first = 0;
  int last = 0;
};

struct MemoryPlan {
  std::vector<int> regions;  ///< The region that holds each buffer.
  ir::Nodes region_bytes;
};

/// Lets buffers whose lifetimes do not overlap share a region. Sizes may be symbolic, so regions have no fixed offsets.
MemoryPlan plan_memory(const std::vector<Lifetime>& buffers);

}  // namespace pellucid::schedule
