#pragma once

#include <optional>
#include <span>

#include "backends/vulkan/context.h"
#include "pellucid/base/threads.h"

namespace pellucid::vulkan {

/// Command buffers that are freed together. One thread uses a pool at a time.
class CommandPool {
 public:
  CommandPool(const Context& context, VkCommandBufferLevel level, std::size_t count);
  VkCommandBuffer operator[](std::size_t i) const { return buffers_.at(i); }

 private:
  Owned<VkCommandPool> pool_;
  std::vector<VkCommandBuffer> buffers_;
};

/// The device's one queue, as a stream: each piece of work runs after the one before and sees all that it wrote.
class Queue {
 public:
  /// Names a point in the queue. 0 has always been reached.
  using Ticket = std::uint64_t;
  using Recorder = std::function<void(VkCommandBuffer)>;

  explicit Queue(const Context& context);

  [[nodiscard]] const Context& context() const { return *context_; }
  [[nodiscard]] VkQueue handle() const { return queue_; }

  /// Queues what `record` records, with a copy of `arguments` bound for its kernel.
  Ticket run(const Recorder& record, std::span<const std::byte> arguments = {});
  /// Throws DeviceError if it takes longer than the timeout.
  void wait(Ticket ticket, std::optional<double> timeout_seconds = std::nullopt);
  void synchronize() { wait(latest_); }
  /// For destructors. A failure is a lost device, which the next call reports.
  void wait_quietly(Ticket ticket) noexcept;
  void drain() noexcept { wait_quietly(latest_); }

  /// The device's time between two timestamps. The work is submitted in one piece, so the host's time is not counted.
  double time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds);

 private:
  void begin();
  void submit();
  void await(Ticket ticket, std::optional<double> timeout_seconds);

  const Context* context_;
  VkQueue queue_ = VK_NULL_HANDLE;
  Owned<VkSemaphore> progress_;
  Owned<VkQueryPool> timestamps_;
  CommandPool commands_;
  Block arguments_;
  ArgumentSet argument_set_;

  ForkSafeMutex timing_{ForkSafeMutex::Hold::Long};
  ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  std::atomic<Ticket> latest_{0};
  std::atomic<Ticket> reached_{0};
  VkCommandBuffer open_ = VK_NULL_HANDLE;  ///< That of the latest ticket, until it is submitted.
  std::size_t used_ = 0;                   ///< Bytes of its room for arguments.
  std::atomic<bool> held_{false};
};

}  // namespace pellucid::vulkan
