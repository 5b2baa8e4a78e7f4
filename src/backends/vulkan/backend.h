#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "pellucid/device/backend.h"

namespace pellucid::vulkan {

class Driver;

/// `which` is empty, the number of a device, or "minimum" for the first with the limits of the weakest.
std::unique_ptr<Backend> open_backend(std::string_view which);
std::unique_ptr<Backend> open_backend_on(std::shared_ptr<const Driver> driver, std::string_view which);

/// Whether the system has a GPU that the user has not hidden. It starts no driver.
bool gpu_is_present();

/// Why the first device may not be the default one, or nothing.
std::optional<std::string> objection_to_default();
std::optional<std::string> objection_to_default(const Driver& driver);

}  // namespace pellucid::vulkan
