#pragma once

#include "pellucid/device/backend.h"

namespace pellucid::cuda {

struct Driver;

/// `which` is the GPU's number, or empty for the first.
std::unique_ptr<Backend> open_backend(std::string_view which);
std::unique_ptr<Backend> open_backend_on(const Driver& driver, int ordinal);

/// Whether the kernel has an NVIDIA GPU to offer, and the user has not hidden it.
bool gpu_is_present();

}  // namespace pellucid::cuda
