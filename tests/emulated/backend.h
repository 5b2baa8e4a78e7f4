#pragma once

#include <string>

namespace pellucid::testing {

/// The name of a device that runs a target's source without its hardware, one process for each launch: "metal" as C++
/// against include/metal_stdlib, and "arm-neon" cross-compiled and under qemu-user. Opening it throws DeviceError if a
/// tool is missing.
std::string emulated(const std::string& target);

}  // namespace pellucid::testing
