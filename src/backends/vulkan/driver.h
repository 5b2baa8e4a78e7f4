#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/threads.h"

// clang-format off
#define PELLUCID_VULKAN_FUNCTIONS(X) \
  X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties) \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties) \
  X(GetPhysicalDeviceQueueFamilyProperties) X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) \
  X(MapMemory) X(GetBufferDeviceAddress) X(CreateSemaphore) X(DestroySemaphore) X(WaitSemaphores) \
  X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer) \
  X(CreateDescriptorSetLayout) X(DestroyDescriptorSetLayout) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
  X(CreateDescriptorPool) X(DestroyDescriptorPool) X(AllocateDescriptorSets) X(UpdateDescriptorSets) \
  X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) X(DestroyPipeline) X(CreatePipelineCache) \
  X(DestroyPipelineCache) X(GetPipelineCacheData) X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
  X(CmdPipelineBarrier) X(CmdBindPipeline) X(CmdBindDescriptorSets) X(CmdDispatch) X(CmdDispatchIndirect) \
  X(CmdCopyBuffer) X(CmdUpdateBuffer) X(CmdFillBuffer) X(CmdExecuteCommands) X(CmdResetQueryPool) X(CmdWriteTimestamp)
// clang-format on

namespace pellucid::vulkan {

/// Throws MemoryError or DeviceError, naming the call, for a result that is an error.
void check(VkResult result, std::string_view what);
std::string name_of(VkResult result);

/// An instance of Vulkan 1.3, and its functions. PELLUCID_VULKAN_VALIDATE puts the Khronos validation layer under it.
class Driver {
 public:
  explicit Driver(PFN_vkGetInstanceProcAddr lookup);
  ~Driver();
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// The entry point of the system's loader. Throws DeviceError if there is none.
  static PFN_vkGetInstanceProcAddr system_loader();

  /// A function of an extension, or null.
  template <class Function>
  [[nodiscard]] Function find(const char* name) const {
    return reinterpret_cast<Function>(lookup_(instance_, name));
  }

  /// Discrete GPUs first, and software drivers last.
  [[nodiscard]] std::vector<VkPhysicalDevice> physical_devices() const;

  /// Throws DeviceError with what the validation layer has said since the last call, if anything.
  void raise_complaints() const;

#define PELLUCID_DECLARE(name) PFN_vk##name name = nullptr;
  PELLUCID_VULKAN_FUNCTIONS(PELLUCID_DECLARE)
#undef PELLUCID_DECLARE

 private:
  static VKAPI_ATTR VkBool32 VKAPI_CALL complain(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                                 VkDebugUtilsMessageTypeFlagsEXT type,
                                                 const VkDebugUtilsMessengerCallbackDataEXT* message, void* driver);
  void create_instance(bool validates);

  PFN_vkGetInstanceProcAddr lookup_;
  VkInstance instance_ = VK_NULL_HANDLE;
  VkDebugUtilsMessengerEXT messenger_ = VK_NULL_HANDLE;
  mutable ForkSafeMutex mutex_;
  mutable std::string complaint_;
};

/// Calls `ask(&count, items)` for the count and then for the items.
template <class Item, class Ask>
std::vector<Item> enumerate(std::string_view what, const Ask& ask, const Item& blank = {}) {
  std::uint32_t count = 0;
  check(ask(&count, nullptr), what);
  std::vector<Item> items(count, blank);
  if (count > 0) check(ask(&count, items.data()), what);
  items.resize(count);
  return items;
}

/// Puts a structure into the chain of another.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

}  // namespace pellucid::vulkan
