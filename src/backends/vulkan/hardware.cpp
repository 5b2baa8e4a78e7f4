#include "backends/vulkan/hardware.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/fail.h"
#include "pellucid/base/threads.h"
#include "target/vulkan.h"

namespace pellucid::vulkan {
namespace {

using Extensions = std::set<std::string, std::less<>>;

constexpr const char* kLocalViews = "VK_KHR_workgroup_memory_explicit_layout";
constexpr const char* kStatistics = "VK_KHR_pipeline_executable_properties";
constexpr const char* kMatrices = "VK_KHR_cooperative_matrix";
constexpr const char* kBFloat16 = "VK_KHR_shader_bfloat16";

constexpr std::uint32_t kNvidia = 0x10de;
constexpr std::uint32_t kAmd = 0x1002;

/// The structures through which features are both asked for and enabled.
struct FeatureChain {
  explicit FeatureChain(const Extensions& extensions) {
    chain(all, v11);
    chain(all, v12);
    chain(all, v13);
    if (extensions.contains(kLocalViews)) chain(all, views);
    if (extensions.contains(kStatistics)) chain(all, statistics);
#ifdef VK_KHR_cooperative_matrix
    if (extensions.contains(kMatrices)) chain(all, matrices);
#endif
#ifdef VK_KHR_shader_bfloat16
    if (extensions.contains(kBFloat16)) chain(all, bfloat16);
#endif
  }
  FeatureChain(const FeatureChain&) = delete;
  FeatureChain& operator=(const FeatureChain&) = delete;

  using Flags = std::vector<VkBool32*>;

  /// Vulkan 1.3 demands these of every device.
  Flags required() {
    return {&v12.bufferDeviceAddress, &v12.timelineSemaphore, &v12.vulkanMemoryModel, &v13.subgroupSizeControl,
            &v13.computeFullSubgroups};
  }

  /// Each feature with the flags that make it up.
  std::vector<std::pair<bool Features::*, Flags>> optional(bool with_views) {
    Flags int8{&v12.shaderInt8, &v12.storageBuffer8BitAccess};
    Flags int16{&all.features.shaderInt16, &v11.storageBuffer16BitAccess};
    if (with_views) {
      int8.push_back(&views.workgroupMemoryExplicitLayout8BitAccess);
      int16.push_back(&views.workgroupMemoryExplicitLayout16BitAccess);
    }
    return {
        {&Features::float64, {&all.features.shaderFloat64}},
        {&Features::int64, {&all.features.shaderInt64}},
        {&Features::int64_atomics, {&v12.shaderBufferInt64Atomics, &v12.shaderSharedInt64Atomics}},
        {&Features::int8, int8},
        {&Features::int16, int16},
        {&Features::float16, {&v12.shaderFloat16}},
        {&Features::local_views, {&views.workgroupMemoryExplicitLayout}},
        {&Features::statistics, {&statistics.pipelineExecutableInfo}},
#ifdef VK_KHR_cooperative_matrix
        {&Features::matrices, {&matrices.cooperativeMatrix}},
#endif
#ifdef VK_KHR_shader_bfloat16
        {&Features::bfloat16_matrices, {&bfloat16.shaderBFloat16Type, &bfloat16.shaderBFloat16CooperativeMatrix}},
#endif
    };
  }

  VkPhysicalDeviceFeatures2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR views{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR};
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR};
#ifdef VK_KHR_cooperative_matrix
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
#endif
#ifdef VK_KHR_shader_bfloat16
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
#endif
};

bool all_set(const FeatureChain::Flags& flags) {
  return std::ranges::all_of(flags, [](const VkBool32* flag) { return *flag == VK_TRUE; });
}

Verdict refusal(Verdict::Kind kind, std::string reason, std::string remedy) {
  return {
      .status = Verdict::Status::Unavailable,
      .kind = kind,
      .reason = std::move(reason),
      .evidence = kind == Verdict::Kind::DeviceOptional ? Verdict::Evidence::Quoted : Verdict::Evidence::ByConstruction,
      .remedy = std::move(remedy)};
}

class Inspector {
 public:
  Inspector(const Driver& driver, VkPhysicalDevice handle) : driver_(driver), hardware_{.handle = handle} {}

  Hardware run(bool minimum) {
    read_extensions();
    read_properties();
    read_features();
    choose_queue();
    Target& target = hardware_.target;
    target = minimum_vulkan_target();
    target.processors = processors();
    target.registers = minimum ? std::min(target.registers, registers()) : registers();
    if (!hardware_.features.float64) target.missing_types = {DType::Float64};
    if (minimum) {
      const Features had = hardware_.features;
      hardware_.features = {.float64 = had.float64, .int64 = had.int64, .statistics = had.statistics};
      hardware_.matrix_refusal =
          refusal(Verdict::Kind::Policy, "the weakest conforming device has no cooperative matrices",
                  "Use VULKAN, which has the device's own limits.");
    } else {
      take_limits();
      list_matrices();
    }
    list_features(minimum);
    return hardware_;
  }

 private:
  /// Kernels need no extension, so a list that cannot be had leaves only the matrices in doubt.
  void read_extensions() {
    try {
      const auto ask = [&](std::uint32_t* count, VkExtensionProperties* items) {
        return driver_.EnumerateDeviceExtensionProperties(hardware_.handle, nullptr, count, items);
      };
      for (const auto& each : enumerate<VkExtensionProperties>("vkEnumerateDeviceExtensionProperties", ask))
        extensions_.insert(each.extensionName);
    } catch (const Error& error) {
      note_failed_probe(error);
    }
  }

  void note_failed_probe(const Error& error) {
    hardware_.matrix_refusal = {.status = Verdict::Status::Unknown,
                                .kind = Verdict::Kind::DeviceOptional,
                                .reason = error.what(),
                                .evidence = Verdict::Evidence::Measured,
                                .remedy = "Try a later driver."};
  }

  void read_properties() {
    VkPhysicalDeviceProperties& basic = hardware_.properties;
    driver_.GetPhysicalDeviceProperties(hardware_.handle, &basic);
    const std::string version =
        fmt::format("{}.{}", VK_API_VERSION_MAJOR(basic.apiVersion), VK_API_VERSION_MINOR(basic.apiVersion));
    if (basic.apiVersion < VK_API_VERSION_1_3)
      fail<DeviceError>("{} has Vulkan {}, and 1.3 is the oldest that is supported", basic.deviceName, version);
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    chain(all, v11_);
    chain(all, v12_);
    chain(all, v13_);
    if (extensions_.contains("VK_NV_shader_sm_builtins")) chain(all, nvidia_);
    if (extensions_.contains("VK_AMD_shader_core_properties2")) chain(all, amd_);
    driver_.GetPhysicalDeviceProperties2(hardware_.handle, &all);
    driver_.GetPhysicalDeviceMemoryProperties(hardware_.handle, &hardware_.memory);
    hardware_.largest_allocation = std::min(v11_.maxMemoryAllocationSize, v13_.maxBufferSize);
    hardware_.cuts_loops_short =
        v12_.driverID == VK_DRIVER_ID_MESA_LLVMPIPE && VK_VERSION_MAJOR(basic.driverVersion) < 26;
    hardware_.description = fmt::format("{}, {} {}, Vulkan {}{}", basic.deviceName, v12_.driverName, v12_.driverInfo,
                                        version, hardware_.is_software() ? ", a software driver" : "");
  }

  void read_features() {
    FeatureChain offered(extensions_);
    driver_.GetPhysicalDeviceFeatures2(hardware_.handle, &offered.all);
    if (!all_set(offered.required()))
      fail<DeviceError>("{} lacks a feature that Vulkan 1.3 demands", hardware_.properties.deviceName);
    for (const auto& [feature, flags] : offered.optional(offered.views.workgroupMemoryExplicitLayout == VK_TRUE))
      hardware_.features.*feature = all_set(flags);
  }

  void choose_queue() {
    const auto families = enumerate<VkQueueFamilyProperties>("", [&](auto* count, VkQueueFamilyProperties* items) {
      driver_.GetPhysicalDeviceQueueFamilyProperties(hardware_.handle, count, items);
      return VK_SUCCESS;
    });
    const auto found =
        std::ranges::find_if(families, [](const auto& each) { return each.queueFlags & VK_QUEUE_COMPUTE_BIT; });
    if (found == families.end()) fail<DeviceError>("{} has no compute queue", hardware_.properties.deviceName);
    hardware_.queue_family = static_cast<std::uint32_t>(found - families.begin());
    hardware_.timestamp_bits = found->timestampValidBits;
  }

  /// Vulkan itself does not tell.
  [[nodiscard]] int processors() const {
    if (hardware_.is_software()) return available_processors();
    if (const std::uint32_t told = nvidia_.shaderSMCount + amd_.activeComputeUnitCount; told != 0)
      return static_cast<int>(told);
    return hardware_.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 32 : 8;
  }

  /// Nor does it tell this. A software driver has a processor's few, and compiles large tiles very slowly.
  [[nodiscard]] int registers() const {
    const std::uint32_t vendor = hardware_.properties.vendorID;
    return hardware_.is_software() ? 64 : vendor == kNvidia || vendor == kAmd ? 255 : 128;
  }

  void take_limits() {
    const VkPhysicalDeviceLimits& limits = hardware_.properties.limits;
    Target& target = hardware_.target;
    const Target typical = typical_vulkan_target();
    target.name = typical.name;
    target.l1_bytes = typical.l1_bytes;
    target.l2_bytes = typical.l2_bytes;
    // A software driver's vectors run across threads, so a wider load would only multiply the code that it compiles.
    if (hardware_.is_software()) target.vector_bytes = 8;
    target.local_bytes = limits.maxComputeSharedMemorySize;
    std::uint32_t threads = std::min({limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024U});

    hardware_.fixes_subgroup_size = (v13_.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
    const bool shuffles = (v11_.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0;
    if (shuffles && (hardware_.fixes_subgroup_size || v13_.minSubgroupSize == v13_.maxSubgroupSize)) {
      const std::uint32_t size =
          std::clamp(std::min(v11_.subgroupSize, 32U), v13_.minSubgroupSize, v13_.maxSubgroupSize);
      target.subgroup = static_cast<int>(size);
      if (hardware_.fixes_subgroup_size) threads = std::min(threads / size, v13_.maxComputeWorkgroupSubgroups) * size;
    }
    target.max_threads = static_cast<int>(std::bit_floor(threads));
  }

  /// Widths whose modes the device cannot set apart get one only if all of them have it.
  void list_float_control(std::string_view feature, VkShaderFloatControlsIndependence independence, bool half,
                          bool single, bool twice) {
    if (independence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) half = twice = half && twice;
    if (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE) half = single = twice = half && single;
    for (const auto& [width, has] : {std::pair(16, half), std::pair(32, single), std::pair(64, twice)}) {
      if (has) hardware_.target.features.push_back(fmt::format("{}{}", feature, width));
    }
  }

  void list_features(bool minimum) {
    namespace feature = spirv_feature;
    list_float_control(feature::kSpecialValues, VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
                       v12_.shaderSignedZeroInfNanPreserveFloat16, v12_.shaderSignedZeroInfNanPreserveFloat32,
                       v12_.shaderSignedZeroInfNanPreserveFloat64);
    list_float_control(feature::kSubnormals, v12_.denormBehaviorIndependence, v12_.shaderDenormPreserveFloat16,
                       v12_.shaderDenormPreserveFloat32, v12_.shaderDenormPreserveFloat64);
    list_float_control(feature::kNearestEven, v12_.roundingModeIndependence, v12_.shaderRoundingModeRTEFloat16,
                       v12_.shaderRoundingModeRTEFloat32, v12_.shaderRoundingModeRTEFloat64);
    Target& target = hardware_.target;
    const Features& features = hardware_.features;
    const bool halves = std::ranges::all_of(
        std::array{feature::kSpecialValues, feature::kSubnormals, feature::kNearestEven},
        [&](std::string_view control) { return has_feature(target, fmt::format("{}16", control)); });
    // A software driver divides with the processor's own instruction, and compiles slowly.
    for (const auto& [name, has] : {std::pair(feature::kInt8, features.int8),
                                    {feature::kInt16, features.int16},
                                    {feature::kFloat16, features.float16 && halves},
                                    {feature::kLocalViews, features.local_views},
                                    {feature::kExactDivision, hardware_.is_software()},
                                    {feature::kUnrolling, !hardware_.is_software() && !minimum}}) {
      if (has) target.features.emplace_back(name);
    }
  }

  void list_matrices() {
    if (hardware_.matrix_refusal) return;
#ifdef VK_KHR_cooperative_matrix
    if (!hardware_.features.matrices || hardware_.target.subgroup == 1) {
      hardware_.matrix_refusal = refusal(Verdict::Kind::DeviceOptional, fmt::format("the driver lacks {}", kMatrices),
                                         "Products use fused multiply-adds instead.");
      return;
    }
    try {
      add_matrix_rows();
    } catch (const Error& error) {
      note_failed_probe(error);
    }
#else
    hardware_.matrix_refusal = refusal(
        Verdict::Kind::HostToolchain,
        fmt::format("Pellucid was built with the Vulkan headers 1.3.{}, which lack {}", VK_HEADER_VERSION, kMatrices),
        "Build it with later Khronos headers, such as conda-forge's libvulkan-headers.");
#endif
  }

#ifdef VK_KHR_cooperative_matrix
  /// Void for a type that kernels cannot name here.
  [[nodiscard]] DType element_type(VkComponentTypeKHR type) const {
    const Features& features = hardware_.features;
    switch (type) {
      case VK_COMPONENT_TYPE_FLOAT16_KHR: return features.float16 && features.int16 ? DType::Float16 : DType::Void;
      case VK_COMPONENT_TYPE_FLOAT32_KHR: return DType::Float32;
      case VK_COMPONENT_TYPE_SINT8_KHR: return features.int8 ? DType::Int8 : DType::Void;
      case VK_COMPONENT_TYPE_UINT8_KHR: return features.int8 ? DType::UInt8 : DType::Void;
      case VK_COMPONENT_TYPE_SINT32_KHR: return DType::Int32;
      case VK_COMPONENT_TYPE_UINT32_KHR: return DType::UInt32;
#ifdef VK_KHR_shader_bfloat16
      case VK_COMPONENT_TYPE_BFLOAT16_KHR:
        return features.bfloat16_matrices && features.int16 ? DType::BFloat16 : DType::Void;
#endif
      default: return DType::Void;
    }
  }

  void add_matrix_rows() {
    constexpr const char* kName = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR";
    const auto list = driver_.find<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(kName);
    if (list == nullptr) fail<DeviceError>("the Vulkan loader lacks {}", kName);
    const auto ask = [&](auto* count, VkCooperativeMatrixPropertiesKHR* items) {
      return list(hardware_.handle, count, items);
    };
    for (const auto& row : enumerate<VkCooperativeMatrixPropertiesKHR>(
             kName, ask, {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
      const std::array types{element_type(row.AType), element_type(row.BType), element_type(row.CType)};
      // Vulkan does not say how many bits of a float32 operand a matrix unit keeps.
      if (row.scope != VK_SCOPE_SUBGROUP_KHR || row.saturatingAccumulation == VK_TRUE || row.CType != row.ResultType ||
          std::ranges::count(types, DType::Void) != 0 || types[0] == DType::Float32)
        continue;
      add_cooperative_matrix(hardware_.target, static_cast<int>(row.MSize), static_cast<int>(row.NSize),
                             static_cast<int>(row.KSize), types[0], types[1], types[2]);
    }
  }
#endif

  const Driver& driver_;
  Hardware hardware_;
  Extensions extensions_;
  VkPhysicalDeviceVulkan11Properties v11_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties v13_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
};

}  // namespace

Hardware inspect(const Driver& driver, VkPhysicalDevice handle, bool minimum) {
  return Inspector(driver, handle).run(minimum);
}

VkDevice create_device(const Driver& driver, const Hardware& hardware) {
  const Features& features = hardware.features;
  std::vector<const char*> names;
  for (const auto& [name, used] : {std::pair(kLocalViews, features.local_views),
                                   {kStatistics, features.statistics},
                                   {kMatrices, features.matrices},
                                   {kBFloat16, features.bfloat16_matrices}}) {
    if (used) names.push_back(name);
  }
  FeatureChain enabled({names.begin(), names.end()});
  for (VkBool32* flag : enabled.required()) *flag = VK_TRUE;
  for (const auto& [feature, flags] : enabled.optional(features.local_views)) {
    for (VkBool32* flag : flags) *flag = features.*feature ? VK_TRUE : VK_FALSE;
  }

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = hardware.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &enabled.all,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<std::uint32_t>(names.size()),
                                .ppEnabledExtensionNames = names.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(driver.CreateDevice(hardware.handle, &info, nullptr, &device), "vkCreateDevice");
  return device;
}

}  // namespace pellucid::vulkan
