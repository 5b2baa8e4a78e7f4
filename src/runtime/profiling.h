#pragma once

#include "pellucid/runtime/profile.h"

namespace pellucid {

/// Whether a Profiling exists on this thread.
bool is_profiling();
double seconds_since_profile_began();
void add_to_profile(const ProfiledCall& call);

}  // namespace pellucid
