#pragma once

#include <string>
#include <vector>

#include "pellucid/device/device.h"

namespace pellucid {

struct BackendEntry {
  std::string prefix;
  BackendOpener open;
  /// For one that may be the default: whether its hardware is here, so that failing to open it is worth a line.
  std::function<bool()> present;
};

/// The back ends that come with Pellucid, best first. They define this, so that the device layer names none of them.
std::vector<BackendEntry> builtin_backends();

}  // namespace pellucid
