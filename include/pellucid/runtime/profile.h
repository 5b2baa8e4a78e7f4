#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pellucid/device/backend.h"
#include "pellucid/runtime/executable.h"

namespace pellucid {

/// A launch that really ran.
struct ProfiledLaunch {
  int launch = 0;  ///< Its entry of `Compiled::launches`.
  std::string kernel;
  std::vector<std::string> ops;
  std::int64_t blocks = 0;
  int threads = 0;
  double start_seconds = 0;  ///< On the host's clock, from the start of the profile.
  double seconds = 0;        ///< The device's time.
  double operations = 0;     ///< The compiler's estimates, for this call's symbols.
  double bytes = 0;
  KernelStats stats;
};

/// One run of an executable.
struct ProfiledCall {
  ExecutablePtr executable;
  ir::Bindings bindings;
  std::vector<ProfiledLaunch> launches;
};

struct Profile {
  std::vector<ProfiledCall> calls;
};

/// While one exists, its thread runs each launch alone and times it. Profiles nest, and each sees all that ran.
class Profiling {
 public:
  Profiling();
  ~Profiling();
  Profiling(const Profiling&) = delete;
  Profiling& operator=(const Profiling&) = delete;
};

/// What the last Profiling that ended on this thread saw.
const Profile& last_profile();

/// The profile in Chrome's trace event format, which Perfetto opens too.
std::string chrome_trace(const Profile& profile);

}  // namespace pellucid
