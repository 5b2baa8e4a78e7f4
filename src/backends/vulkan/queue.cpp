#include "backends/vulkan/queue.h"

#include <array>
#include <cstring>

#include "base/fail.h"
#include "render/spirv.h"

namespace pellucid::vulkan {
namespace {

/// Submissions in flight. Each has a command buffer, and room for the arguments of its kernels.
constexpr std::size_t kSlots = 128;
constexpr std::size_t kSlotBytes = render::spirv::ArgumentBlock::kMostBytes;

}  // namespace

CommandPool::CommandPool(const Context& context, VkCommandBufferLevel level, std::size_t count) : buffers_(count) {
  const Driver& driver = context.driver();
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = context.hardware().queue_family};
  pool_ = context.make(driver.CreateCommandPool, driver.DestroyCommandPool, pool, "vkCreateCommandPool");
  const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_.get(), level,
                                         static_cast<std::uint32_t>(count)};
  context.check(driver.AllocateCommandBuffers(context.device(), &info, buffers_.data()), "vkAllocateCommandBuffers");
}

Queue::Queue(const Context& context)
    : context_(&context),
      commands_(context, VK_COMMAND_BUFFER_LEVEL_PRIMARY, kSlots),
      arguments_(context, (kSlots + 1) * kSlotBytes, Placement::Arguments),
      argument_set_(context, arguments_.buffer(), 0) {
  const Driver& driver = context.driver();
  driver.GetDeviceQueue(context.device(), context.hardware().queue_family, 0, &queue_);
  const VkSemaphoreTypeCreateInfo timeline{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                           .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  progress_ =
      context.make(driver.CreateSemaphore, driver.DestroySemaphore,
                   VkSemaphoreCreateInfo{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &timeline}, "vkCreateSemaphore");
  const VkQueryPoolCreateInfo queries{
      .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2};
  timestamps_ = context.make(driver.CreateQueryPool, driver.DestroyQueryPool, queries, "vkCreateQueryPool");
}

void Queue::begin() {
  const Ticket ticket = latest_ + 1;
  if (ticket > kSlots) await(ticket - kSlots, std::nullopt);
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  context_->check(context_->driver().BeginCommandBuffer(commands_[ticket % kSlots], &info), "vkBeginCommandBuffer");
  open_ = commands_[ticket % kSlots];
  used_ = 0;
  latest_ = ticket;
}

void Queue::submit() {
  const Driver& driver = context_->driver();
  VkCommandBuffer commands = std::exchange(open_, VK_NULL_HANDLE);
  const Ticket ticket = latest_;
  const VkTimelineSemaphoreSubmitInfo values{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .signalSemaphoreValueCount = 1,
                                             .pSignalSemaphoreValues = &ticket};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &values,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands,
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &progress_.get()};
  VkResult result = driver.EndCommandBuffer(commands);
  if (result == VK_SUCCESS) result = driver.QueueSubmit(queue_, 1, &info, VK_NULL_HANDLE);
  // Nothing will signal the ticket of work that was refused.
  if (result != VK_SUCCESS) --latest_;
  context_->check(result, "vkQueueSubmit");
}

Queue::Ticket Queue::run(const Recorder& record, std::span<const std::byte> arguments) {
  const std::lock_guard lock(mutex_);
  static_cast<void>(context_->device());
  if (open_ != VK_NULL_HANDLE && used_ + arguments.size() > kSlotBytes) submit();
  if (open_ == VK_NULL_HANDLE) begin();
  if (!arguments.empty()) {
    const std::size_t offset = latest_ % kSlots * kSlotBytes + used_;
    std::memcpy(arguments_.host() + offset, arguments.data(), arguments.size());
    argument_set_.bind(open_, offset);
    used_ += ArgumentSet::aligned(arguments.size());
  }
  record(open_);
  const VkMemoryBarrier barrier{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
      .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
      .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT | VK_ACCESS_HOST_READ_BIT};
  context_->driver().CmdPipelineBarrier(open_, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                                        VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                                        0, nullptr, 0, nullptr);
  if (!held_) submit();
  context_->driver().raise_complaints();
  return latest_;
}

void Queue::await(Ticket ticket, std::optional<double> timeout_seconds) {
  VkDevice device = context_->device();
  if (ticket <= reached_) return;
  const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &progress_.get(), &ticket};
  const auto nanoseconds = timeout_seconds && *timeout_seconds < 1e9
                               ? static_cast<std::uint64_t>(std::max(*timeout_seconds, 0.0) * 1e9)
                               : UINT64_MAX;
  const VkResult result = context_->driver().WaitSemaphores(device, &info, nanoseconds);
  context_->check(result, "vkWaitSemaphores");
  if (result == VK_TIMEOUT)
    fail<DeviceError>("the launch is still running after its timeout of {:.3g} s", timeout_seconds.value_or(0));
  for (Ticket known = reached_; known < ticket && !reached_.compare_exchange_weak(known, ticket);) {
  }
}

void Queue::wait(Ticket ticket, std::optional<double> timeout_seconds) {
  static_cast<void>(context_->device());
  if (ticket <= reached_) return;
  {
    const std::lock_guard lock(mutex_);
    if (open_ != VK_NULL_HANDLE) submit();
    ticket = std::min<Ticket>(ticket, latest_);
  }
  await(ticket, timeout_seconds);
}

void Queue::wait_quietly(Ticket ticket) noexcept {
  try {
    wait(ticket);
  } catch (const Error&) {
    return;
  }
}

double Queue::time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds) {
  const Driver& driver = context_->driver();
  const auto stamp = [&](std::uint32_t query) {
    return run([&](VkCommandBuffer commands) {
      if (query == 0) driver.CmdResetQueryPool(commands, timestamps_.get(), 0, 2);
      driver.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps_.get(), query);
    });
  };
  const std::lock_guard lock(timing_);
  held_ = true;
  try {
    stamp(0);
    queue_work();
  } catch (...) {
    held_ = false;
    throw;
  }
  held_ = false;
  wait(stamp(1), timeout_seconds);

  std::array<std::uint64_t, 2> ticks{};
  context_->check(driver.GetQueryPoolResults(context_->device(), timestamps_.get(), 0, 2, sizeof ticks, ticks.data(),
                                             sizeof ticks[0], VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                  "vkGetQueryPoolResults");
  const Hardware& hardware = context_->hardware();
  const std::uint64_t elapsed = (ticks[1] - ticks[0]) & UINT64_MAX >> (64 - hardware.timestamp_bits);
  return static_cast<double>(elapsed) * hardware.properties.limits.timestampPeriod * 1e-9;
}

}  // namespace pellucid::vulkan
