#pragma once

#include <map>

#include "backends/vulkan/queue.h"
#include "pellucid/device/backend.h"

namespace pellucid::vulkan {

/// A compute pipeline. Dropping it waits for the queue.
class Pipeline {
 public:
  /// Throws DeviceError if the module needs what the device lacks.
  Pipeline(Queue& queue, std::string_view module, VkPipelineCache cache);
  ~Pipeline() { queue_->drain(); }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  [[nodiscard]] Queue& queue() const { return *queue_; }
  [[nodiscard]] VkPipeline handle() const { return handle_.get(); }
  void add_stats(KernelStats& stats) const;

 private:
  Queue* queue_;
  Owned<VkPipeline> handle_;
};

/// The driver's compiler as a toolchain. A binary is a SPIR-V module with the VkPipelineCache of its pipeline, so the
/// kernel cache keeps, checks and trims the driver's code as it does any other.
class Pipelines {
 public:
  explicit Pipelines(Queue& queue) : queue_(&queue) {}

  [[nodiscard]] std::string identity() const;
  [[nodiscard]] Binary compile(std::string_view source);
  [[nodiscard]] std::shared_ptr<const Pipeline> load(const Binary& binary);

 private:
  [[nodiscard]] Owned<VkPipelineCache> make_cache(std::string_view contents) const;

  Queue* queue_;
  ForkSafeMutex mutex_;
  std::map<std::string, std::shared_ptr<const Pipeline>> compiled_;  ///< By code, from compile() until load().
};

}  // namespace pellucid::vulkan
