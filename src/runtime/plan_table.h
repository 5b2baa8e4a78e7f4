#pragma once

#include <cstdint>

#include "pellucid/compile/compile.h"
#include "pellucid/runtime/plans.h"

namespace pellucid {

/// Has `plan` used for that kernel from now on.
void remember_plan(const Device& device, const Numerics& numerics, const CompiledKernel& kernel,
                   const std::string& plan);

/// Changes whenever a plan does.
std::uint64_t plans_version();

}  // namespace pellucid
