#include "backends/vulkan/pipeline.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "render/spirv.h"
#include "render/spirv_module.h"

namespace pellucid::vulkan {
namespace {

/// The gate sees the types of a program's values. A module may need more, as one for another target does.
void check_capabilities(const render::spirv::Summary& summary, const Hardware& hardware) {
  struct Optional {
    spv::Capability capability;
    bool present;
    const char* name;
  };
  const Features& has = hardware.features;
  for (const Optional& each :
       {Optional{spv::CapabilityInt64, has.int64, "int64"},
        {spv::CapabilityFloat64, has.float64, "float64"},
        {spv::CapabilityInt64Atomics, has.int64_atomics, "64-bit atomics"},
        {spv::CapabilityInt8, has.int8, "8-bit integers"},
        {spv::CapabilityInt16, has.int16, "16-bit integers"},
        {spv::CapabilityFloat16, has.float16, "float16 arithmetic"},
        {spv::CapabilityWorkgroupMemoryExplicitLayoutKHR, has.local_views, "views of shared memory"},
        {render::spirv::kCapabilityCooperativeMatrix, has.matrices, "cooperative matrices"},
        {render::spirv::kCapabilityBFloat16Matrix, has.bfloat16_matrices, "bfloat16 matrices"}}) {
    if (!each.present && std::ranges::count(summary.capabilities, each.capability) != 0) {
      fail<DeviceError>("kernel {} needs {}, which {} lacks as {}", summary.entry, each.name,
                        hardware.properties.deviceName, hardware.target.name);
    }
  }
}

}  // namespace

Pipeline::Pipeline(Queue& queue, std::string_view module, VkPipelineCache cache) : queue_(&queue) {
  const Context& context = queue.context();
  const Driver& driver = context.driver();
  const Hardware& hardware = context.hardware();
  const render::spirv::Summary summary = render::spirv::summary_of(module);
  check_capabilities(summary, hardware);

  std::vector<std::uint32_t> words(module.size() / sizeof(std::uint32_t));
  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = words.size() * sizeof(std::uint32_t),
                                      .pCode = words.data()};
  std::memcpy(words.data(), module.data(), code.codeSize);
  const auto shader = context.make(driver.CreateShaderModule, driver.DestroyShaderModule, code, "vkCreateShaderModule");

  driver.raise_complaints();

  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<std::uint32_t>(hardware.target.subgroup)};
  const bool has_subgroups = size.requiredSubgroupSize > 1;
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .pNext = has_subgroups && hardware.fixes_subgroup_size ? &size : nullptr,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = shader.get(),
                                             .pName = summary.entry.c_str()},
                                   .layout = context.pipeline_layout()};
  if (has_subgroups && summary.threads % size.requiredSubgroupSize == 0)
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  if (hardware.features.statistics) info.flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
  VkPipeline made = VK_NULL_HANDLE;
  context.check(driver.CreateComputePipelines(context.device(), cache, 1, &info, nullptr, &made),
                "vkCreateComputePipelines of " + summary.entry);
  handle_ = {context, made, driver.DestroyPipeline};
  driver.raise_complaints();
}

void Pipeline::add_stats(KernelStats& stats) const {
  const Context& context = queue_->context();
  stats.max_threads = context.hardware().target.max_threads;
  constexpr const char* kName = "vkGetPipelineExecutableStatisticsKHR";
  const auto list = context.driver().find<PFN_vkGetPipelineExecutableStatisticsKHR>(kName);
  if (!context.hardware().features.statistics || list == nullptr) return;

  // Each driver has names of its own. These are NVIDIA's and those of Mesa's driver for AMD.
  const std::map<std::string_view, std::optional<std::int64_t> KernelStats::*> fields{
      {"Register Count", &KernelStats::registers}, {"VGPRs", &KernelStats::registers},
      {"Stack Size", &KernelStats::stack_bytes},   {"Local Memory Size", &KernelStats::spill_bytes},
      {"Scratch size", &KernelStats::spill_bytes}, {"Shared Memory Size", &KernelStats::shared_bytes}};
  const VkPipelineExecutableInfoKHR which{.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                          .pipeline = handle()};
  const auto ask = [&](auto* count, VkPipelineExecutableStatisticKHR* items) {
    return list(context.device(), &which, count, items);
  };
  for (const auto& each :
       enumerate<VkPipelineExecutableStatisticKHR>(kName, ask, {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR})) {
    const auto field = fields.find(each.name);
    const bool whole = each.format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR ||
                       each.format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR;
    // NVIDIA's driver sets bits in the upper half of the local memory's size.
    if (field != fields.end() && whole) stats.*field->second = static_cast<std::uint32_t>(each.value.u64);
  }
}

std::string Pipelines::identity() const {
  const VkPhysicalDeviceProperties& properties = queue_->context().hardware().properties;
  std::string text =
      fmt::format("SPIR-V for {:04x}:{:04x} in subgroups of {}, driver {:x}, cache ", properties.vendorID,
                  properties.deviceID, queue_->context().hardware().target.subgroup, properties.driverVersion);
  for (const std::uint8_t byte : properties.pipelineCacheUUID) text += fmt::format("{:02x}", byte);
  return text;
}

Owned<VkPipelineCache> Pipelines::make_cache(std::string_view contents) const {
  const Context& context = queue_->context();
  const VkPipelineCacheCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                       .initialDataSize = contents.size(),
                                       .pInitialData = contents.data()};
  return context.make(context.driver().CreatePipelineCache, context.driver().DestroyPipelineCache, info,
                      "vkCreatePipelineCache");
}

// The code is the module's length in 8 bytes, the module, and the cache.
Binary Pipelines::compile(std::string_view source) {
  const Context& context = queue_->context();
  const std::uint64_t length = source.size() / sizeof(std::uint32_t) * sizeof(std::uint32_t);
  const Owned<VkPipelineCache> cache = make_cache({});
  const auto pipeline = std::make_shared<const Pipeline>(*queue_, source.substr(0, length), cache.get());

  Binary binary{.code = std::string(reinterpret_cast<const char*>(&length), sizeof length).append(source, 0, length)};
  const std::size_t start = binary.code.size();
  std::size_t bytes = 0;
  const auto read_cache = [&](void* to) {
    context.check(context.driver().GetPipelineCacheData(context.device(), cache.get(), &bytes, to),
                  "vkGetPipelineCacheData");
    binary.code.resize(start + bytes);
  };
  read_cache(nullptr);
  read_cache(binary.code.data() + start);
  const std::lock_guard lock(mutex_);
  compiled_.emplace(binary.code, pipeline);
  return binary;
}

std::shared_ptr<const Pipeline> Pipelines::load(const Binary& binary) {
  if (const std::lock_guard lock(mutex_); auto fresh = compiled_.extract(binary.code)) return std::move(fresh.mapped());
  std::string_view code = binary.code;
  std::uint64_t length = UINT64_MAX;
  if (code.size() >= sizeof length) {
    std::memcpy(&length, code.data(), sizeof length);
    code.remove_prefix(sizeof length);
  }
  if (length > code.size() || !render::spirv::is_module(code.substr(0, length)))
    fail<DeviceError>("the binary holds no SPIR-V module");
  return std::make_shared<const Pipeline>(*queue_, code.substr(0, length), make_cache(code.substr(length)).get());
}

}  // namespace pellucid::vulkan
