#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "pellucid/device/backend.h"

namespace pellucid {

struct CachedModule {
  std::unique_ptr<LoadedModule> loaded;
  std::string report;
};
using ModulePtr = std::shared_ptr<const CachedModule>;

/// For each kernel, a loaded module that holds it: from memory, else from the disk, else from the toolchain.
std::vector<ModulePtr> modules_for(std::span<const AdmittedKernel> kernels, Device& device);

}  // namespace pellucid
