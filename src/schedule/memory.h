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

/// Regions that follow each other in memory.
struct Regions {
  int first = 0;
  int count = 0;
};

struct MemoryPlan {
  std::vector<Regions> regions;  ///< Those that each buffer lies in.
  ir::Nodes region_bytes;
};

/// Lets buffers whose lifetimes do not overlap share memory. That is a row of regions, whose sizes may be symbolic.
MemoryPlan plan_memory(const std::vector<Lifetime>& buffers);

}  // namespace pellucid::schedule
