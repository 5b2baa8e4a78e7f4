#pragma once

#include "schedule/schedule.h"

namespace pellucid::schedule {

/// Orders the steps so that temporaries die early, merges neighbours that one kernel can do, and lets a step write over
/// a large temporary that it is the last to read. The steps come in an order that respects reads and writes.
Schedule order(Schedule schedule, const ir::Node& outputs, const Target& target);

/// Whether an output that is written in place has new floats throughout, as an optimizer's has. Nothing could bring
/// the old ones back after a bad index, whereas a write to a part, as to a decoder's cache, can be made again.
bool replaces_floats(ir::Node output);

}  // namespace pellucid::schedule
