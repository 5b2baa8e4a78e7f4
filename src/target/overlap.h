#pragma once

#include "pellucid/target/target.h"

namespace pellucid {

/// The feature that lets a launch start while the one before it still runs. It waits for that one before it first reads
/// or writes global memory.
inline constexpr std::string_view kOverlappedLaunches = "overlapped_launches";

inline bool overlaps_launches(const Target& target) { return has_feature(target, kOverlappedLaunches); }

}  // namespace pellucid
