#pragma once

#include <optional>

#include "backends/vulkan/driver.h"
#include "pellucid/device/verdict.h"
#include "pellucid/target/target.h"

namespace pellucid::vulkan {

/// The optional features that kernels may use, and that are therefore enabled.
struct Features {
  bool float64 = false;
  bool int64 = false;
  bool int64_atomics = false;
  bool int8 = false;  ///< In arithmetic and in every kind of memory, as is int16.
  bool int16 = false;
  bool float16 = false;
  bool local_views = false;
  bool matrices = false;
  bool bfloat16_matrices = false;
  bool statistics = false;
};

/// What the driver says of one physical device.
struct Hardware {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  std::string description;
  std::uint64_t largest_allocation = 0;
  std::uint32_t queue_family = 0;
  std::uint32_t timestamp_bits = 0;
  bool fixes_subgroup_size = false;  ///< A pipeline has to ask for the target's subgroup size.
  bool cuts_loops_short = false;     ///< It may silently leave a thread's loops after 65535 rounds in all.

  Features features;
  /// Why the device has no cooperative matrices, or why that is not known.
  std::optional<Verdict> matrix_refusal;
  Target target;

  [[nodiscard]] bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
};

/// With `minimum`, the limits and optional features are those of the weakest conforming device, except for what
/// changes results: the 64-bit types and the control of floats. Throws DeviceError if the device cannot be used.
Hardware inspect(const Driver& driver, VkPhysicalDevice handle, bool minimum);

/// A logical device with one queue and all of the features.
VkDevice create_device(const Driver& driver, const Hardware& hardware);

}  // namespace pellucid::vulkan
