#pragma once

#include "schedule/schedule.h"

namespace pellucid::schedule {

/// Orders the steps so that temporaries die early, merges neighbours that one kernel can do, and lets a step write over
/// a large temporary that it is the last to read. The steps come in an order that respects reads and writes.
Schedule order(Schedule schedule, const ir::Node& outputs, const Target& target);

}  // namespace pellucid::schedule
