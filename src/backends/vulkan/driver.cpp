#include "backends/vulkan/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/fail.h"
#include "pellucid/base/switches.h"

namespace pellucid::vulkan {

std::string name_of(VkResult result) {
  switch (result) {
#define PELLUCID_NAME(name) \
  case name: return #name;
    PELLUCID_NAME(VK_ERROR_OUT_OF_HOST_MEMORY)
    PELLUCID_NAME(VK_ERROR_OUT_OF_DEVICE_MEMORY)
    PELLUCID_NAME(VK_ERROR_INITIALIZATION_FAILED)
    PELLUCID_NAME(VK_ERROR_DEVICE_LOST)
    PELLUCID_NAME(VK_ERROR_MEMORY_MAP_FAILED)
    PELLUCID_NAME(VK_ERROR_LAYER_NOT_PRESENT)
    PELLUCID_NAME(VK_ERROR_EXTENSION_NOT_PRESENT)
    PELLUCID_NAME(VK_ERROR_FEATURE_NOT_PRESENT)
    PELLUCID_NAME(VK_ERROR_INCOMPATIBLE_DRIVER)
    PELLUCID_NAME(VK_ERROR_TOO_MANY_OBJECTS)
    PELLUCID_NAME(VK_ERROR_UNKNOWN)
#undef PELLUCID_NAME
    default: return fmt::format("VkResult {}", static_cast<int>(result));
  }
}

void check(VkResult result, std::string_view what) {
  if (result >= VK_SUCCESS) return;
  const std::string message = fmt::format("{} failed with {}", what, name_of(result));
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
      result == VK_ERROR_TOO_MANY_OBJECTS)
    throw MemoryError(message);
  throw DeviceError(message);
}

PFN_vkGetInstanceProcAddr Driver::system_loader() {
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
  if (entry == nullptr) fail<DeviceError>("there is no Vulkan loader ({})", dlerror());
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
}

VkBool32 Driver::complain(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/, VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                          const VkDebugUtilsMessengerCallbackDataEXT* message, void* driver) {
  const auto* self = static_cast<const Driver*>(driver);
  const std::lock_guard lock(self->mutex_);
  if (self->complaint_.empty()) self->complaint_ = message->pMessage;
  return VK_FALSE;
}

void Driver::raise_complaints() const {
  if (messenger_ == VK_NULL_HANDLE) return;
  const std::lock_guard lock(mutex_);
  if (!complaint_.empty()) fail<DeviceError>("the validation layer says: {}", std::exchange(complaint_, {}));
}

void Driver::create_instance(bool validates) {
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Pellucid", .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  const char* layer = "VK_LAYER_KHRONOS_validation";
  const std::array extensions{VK_EXT_DEBUG_UTILS_EXTENSION_NAME, VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME};
  const VkValidationFeatureEnableEXT hazards = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const VkValidationFeaturesEXT checks{VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr, 1, &hazards};
  if (validates) {
    info.pNext = &checks;
    info.enabledLayerCount = 1;
    info.ppEnabledLayerNames = &layer;
    info.enabledExtensionCount = extensions.size();
    info.ppEnabledExtensionNames = extensions.data();
  }
  const auto create = find<PFN_vkCreateInstance>("vkCreateInstance");
  const VkResult result = create != nullptr ? create(&info, nullptr, &instance_) : VK_ERROR_INCOMPATIBLE_DRIVER;
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail<DeviceError>("the Vulkan loader finds no driver");
  if (result == VK_ERROR_LAYER_NOT_PRESENT && validates)
    fail<DeviceError>("PELLUCID_VULKAN_VALIDATE is set, and the Vulkan loader finds no {}", layer);
  check(result, "vkCreateInstance");
  if (!validates) return;
  const VkDebugUtilsMessengerCreateInfoEXT listener{.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
                                                    .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                                                                       VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
                                                    .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
                                                    .pfnUserCallback = complain,
                                                    .pUserData = this};
  check(find<PFN_vkCreateDebugUtilsMessengerEXT>("vkCreateDebugUtilsMessengerEXT")(instance_, &listener, nullptr,
                                                                                   &messenger_),
        "vkCreateDebugUtilsMessengerEXT");
}

Driver::Driver(PFN_vkGetInstanceProcAddr lookup) : lookup_(lookup) {
  create_instance(flag_switch("PELLUCID_VULKAN_VALIDATE"));
  const char* missing = nullptr;
#define PELLUCID_RESOLVE(name)           \
  name = find<PFN_vk##name>("vk" #name); \
  if (name == nullptr) missing = "vk" #name;
  PELLUCID_VULKAN_FUNCTIONS(PELLUCID_RESOLVE)
#undef PELLUCID_RESOLVE
  if (missing == nullptr) return;
  if (DestroyInstance != nullptr) DestroyInstance(instance_, nullptr);
  fail<DeviceError>("the Vulkan loader lacks {}. Install one for Vulkan 1.3 or later.", missing);
}

Driver::~Driver() {
  if (messenger_ != VK_NULL_HANDLE)
    find<PFN_vkDestroyDebugUtilsMessengerEXT>("vkDestroyDebugUtilsMessengerEXT")(instance_, messenger_, nullptr);
  DestroyInstance(instance_, nullptr);
}

std::vector<VkPhysicalDevice> Driver::physical_devices() const {
  static constexpr std::array kOrder{VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
                                     VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER};
  auto devices = enumerate<VkPhysicalDevice>("vkEnumeratePhysicalDevices", [&](auto* count, VkPhysicalDevice* items) {
    return EnumeratePhysicalDevices(instance_, count, items);
  });
  std::ranges::stable_sort(devices, {}, [&](VkPhysicalDevice device) {
    VkPhysicalDeviceProperties properties{};
    GetPhysicalDeviceProperties(device, &properties);
    return std::ranges::find(kOrder, properties.deviceType) - kOrder.begin();
  });
  return devices;
}

}  // namespace pellucid::vulkan
