#include "backends/vulkan/context.h"

#include "base/fail.h"
#include "pellucid/base/threads.h"
#include "render/spirv.h"

namespace pellucid::vulkan {
namespace {

constexpr VkDescriptorType kArguments = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC;

/// The properties that memory should have, best first. Every device has the last.
std::vector<VkMemoryPropertyFlags> preferences(Placement placement) {
  constexpr VkMemoryPropertyFlags kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  if (placement == Placement::Device) return {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  return {kMapped |
              (placement == Placement::Host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT),
          kMapped};
}

Owned<VkDeviceMemory> allocate(const Context& context, const VkMemoryRequirements& needs, Placement placement) {
  const Driver& driver = context.driver();
  const VkPhysicalDeviceMemoryProperties& memory = context.hardware().memory;
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  std::string problem = "no heap is that large";
  for (const VkMemoryPropertyFlags wanted : preferences(placement)) {
    for (std::uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      const VkMemoryType& kind = memory.memoryTypes[type];
      if ((needs.memoryTypeBits >> type & 1) == 0 || (kind.propertyFlags & wanted) != wanted ||
          memory.memoryHeaps[kind.heapIndex].size < needs.size)
        continue;
      try {
        const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type};
        return context.make(driver.AllocateMemory, driver.FreeMemory, info, "vkAllocateMemory");
      } catch (const MemoryError& error) {
        problem = error.what();
        break;
      }
    }
  }
  fail<MemoryError>("cannot allocate {} bytes: {}", needs.size, problem);
}

}  // namespace

void fail_after_fork() {
  fail<DeviceError>(
      "Vulkan was opened before this process was forked, and does not survive that. Start the process afresh.");
}

Context::Context(std::shared_ptr<const Driver> driver, Hardware hardware)
    : driver_(std::move(driver)),
      hardware_(std::move(hardware)),
      generation_(fork_generation()),
      device_(create_device(*driver_, hardware_)) {
  const VkDescriptorSetLayoutBinding binding{0, kArguments, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 1, .pBindings = &binding};
  set_layout_ =
      make(driver_->CreateDescriptorSetLayout, driver_->DestroyDescriptorSetLayout, set, "vkCreateDescriptorSetLayout");
  const VkPipelineLayoutCreateInfo layout{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1, .pSetLayouts = &set_layout_.get()};
  pipeline_layout_ =
      make(driver_->CreatePipelineLayout, driver_->DestroyPipelineLayout, layout, "vkCreatePipelineLayout");
}

Context::~Context() {
  pipeline_layout_ = {};
  set_layout_ = {};
  if (!is_inherited()) driver_->DestroyDevice(device_, nullptr);
}

bool Context::is_inherited() const { return generation_ != fork_generation(); }

VkDevice Context::device() const {
  if (is_inherited()) fail_after_fork();
  if (lost_) check(VK_ERROR_DEVICE_LOST, "an earlier call");
  return device_;
}

void Context::check(VkResult result, std::string_view what) const {
  if (result != VK_ERROR_DEVICE_LOST) return vulkan::check(result, what);
  lost_ = true;
  fail<DeviceError>("{} is lost, with every tensor on it: {} failed with {}. Start the process afresh.",
                    hardware_.properties.deviceName, what, name_of(result));
}

Block::Block(const Context& context, std::size_t bytes, Placement placement) {
  const Driver& driver = context.driver();
  if (bytes > context.hardware().largest_allocation)
    fail<MemoryError>("the driver allocates at most {} bytes at once", context.hardware().largest_allocation);
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = bytes,
                                .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                         VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                         VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT |
                                         VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  buffer_ = context.make(driver.CreateBuffer, driver.DestroyBuffer, info, "vkCreateBuffer");
  VkMemoryRequirements needs{};
  driver.GetBufferMemoryRequirements(context.device(), buffer(), &needs);
  memory_ = allocate(context, needs, placement);
  context.check(driver.BindBufferMemory(context.device(), buffer(), memory_.get(), 0), "vkBindBufferMemory");
  const VkBufferDeviceAddressInfo which{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer()};
  address_ = driver.GetBufferDeviceAddress(context.device(), &which);
  if (placement != Placement::Device)
    context.check(driver.MapMemory(context.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &host_), "vkMapMemory");
}

ArgumentSet::ArgumentSet(const Context& context, VkBuffer buffer, std::size_t offset) : context_(&context) {
  const Driver& driver = context.driver();
  const VkDescriptorPoolSize size{kArguments, 1};
  const VkDescriptorPoolCreateInfo pool{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, .maxSets = 1, .poolSizeCount = 1, .pPoolSizes = &size};
  pool_ = context.make(driver.CreateDescriptorPool, driver.DestroyDescriptorPool, pool, "vkCreateDescriptorPool");
  VkDescriptorSetLayout layout = context.set_layout();
  const VkDescriptorSetAllocateInfo set{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr, pool_.get(), 1,
                                        &layout};
  context.check(driver.AllocateDescriptorSets(context.device(), &set, &set_), "vkAllocateDescriptorSets");
  const VkDescriptorBufferInfo range{buffer, offset, render::spirv::ArgumentBlock::kMostBytes};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = set_,
                                   .descriptorCount = 1,
                                   .descriptorType = kArguments,
                                   .pBufferInfo = &range};
  driver.UpdateDescriptorSets(context.device(), 1, &write, 0, nullptr);
}

void ArgumentSet::bind(VkCommandBuffer commands, std::size_t offset) const {
  const auto dynamic = static_cast<std::uint32_t>(offset);
  context_->driver().CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, context_->pipeline_layout(), 0, 1,
                                           &set_, 1, &dynamic);
}

}  // namespace pellucid::vulkan
