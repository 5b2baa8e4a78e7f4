#include <chrono>

#include "base/join.h"
#include "base/json_writing.h"
#include "runtime/profiling.h"

namespace pellucid {
namespace {

thread_local std::vector<Profile> open_profiles;
thread_local Profile ended_profile;
thread_local std::chrono::steady_clock::time_point began;

}  // namespace

Profiling::Profiling() {
  if (open_profiles.empty()) began = std::chrono::steady_clock::now();
  open_profiles.emplace_back();
}

Profiling::~Profiling() {
  if (open_profiles.empty()) return;
  ended_profile = std::move(open_profiles.back());
  open_profiles.pop_back();
}

bool is_profiling() { return !open_profiles.empty(); }

double seconds_since_profile_began() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

void add_to_profile(const ProfiledCall& call) {
  for (Profile& profile : open_profiles) profile.calls.push_back(call);
}

const Profile& last_profile() { return ended_profile; }

std::string chrome_trace(const Profile& profile) {
  std::vector<std::string> events;
  for (const ProfiledCall& call : profile.calls) {
    for (const ProfiledLaunch& launch : call.launches) {
      events.push_back(
          fmt::format(R"({{"name":{},"cat":{},"ph":"X","pid":1,"tid":1,"ts":{:.3f},"dur":{:.3f},)"
                      R"("args":{{"ops":{},"blocks":{},"threads":{},"operations":{:.0f},"bytes":{:.0f}}}}})",
                      json_string(launch.kernel), json_string(call.executable->device().name()),
                      launch.start_seconds * 1e6, launch.seconds * 1e6, json_string(joined(launch.ops)), launch.blocks,
                      launch.threads, launch.operations, launch.bytes));
    }
  }
  return "{\"traceEvents\":[\n" + joined(events, ",\n") + "\n]}\n";
}

}  // namespace pellucid
