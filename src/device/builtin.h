#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pellucid/device/device.h"

namespace pellucid {

struct BackendEntry {
  std::string prefix;
  BackendOpener open;
  /// For one that may be the default: whether its hardware is here, so that failing to open it is worth a line.
  std::function<bool()> present;
  /// Why it may not be the default even if it opens, or nothing. With this, it is tried only where it is present.
  std::function<std::optional<std::string>()> objection;
};

/// The back ends that come with Pellucid, best first. They define this, so that the device layer names none of them.
std::vector<BackendEntry> builtin_backends();

}  // namespace pellucid
