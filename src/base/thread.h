#pragma once

#include <pthread.h>

#include <functional>
#include <optional>
#include <string>

namespace pellucid {

/// Starts a thread that has a large stack and takes no signal, whatever the host's defaults are. Nothing if the
/// system refuses. `body` must not throw.
std::optional<pthread_t> start_thread(std::function<void()> body);

/// The processors that the quotas allow to the cgroups in `membership`, which is the text of /proc/self/cgroup, with
/// the hierarchy mounted at `root`. Nothing if there is no quota.
std::optional<int> cgroup_processors(const std::string& membership, const std::string& root);

}  // namespace pellucid
