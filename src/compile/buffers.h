#pragma once

#include "pellucid/compile/compile.h"
#include "schedule/schedule.h"

namespace pellucid {

/// Fills in the buffers, outputs and scratch regions of a compilation whose launches are the schedule's steps.
void assign_buffers(const schedule::Schedule& schedule, const ir::Node& outputs, Compiled& compiled);

}  // namespace pellucid
