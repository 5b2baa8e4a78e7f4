#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <utility>

#include "backends/vulkan/hardware.h"

namespace pellucid::vulkan {

class Context;

[[noreturn]] void fail_after_fork();

/// An object of a logical device. It must not be dropped while queued work uses it.
template <class Handle>
class Owned {
 public:
  using Destroy = void (*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned() = default;
  Owned(const Context& context, Handle handle, Destroy destroy)
      : context_(&context), handle_(handle), destroy_(destroy) {}
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Owned();

  [[nodiscard]] const Handle& get() const { return handle_; }

 private:
  const Context* context_ = nullptr;
  Handle handle_ = VK_NULL_HANDLE;
  Destroy destroy_ = nullptr;
};

/// A logical device. Any thread may use it.
class Context {
 public:
  Context(std::shared_ptr<const Driver> driver, Hardware hardware);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] const Driver& driver() const { return *driver_; }
  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  /// Throws DeviceError once the device is lost, and in the child of a fork.
  [[nodiscard]] VkDevice device() const;
  /// As vulkan::check, but it remembers that the device is lost.
  void check(VkResult result, std::string_view what) const;

  template <class Info, class Handle>
  [[nodiscard]] Owned<Handle> make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                                   typename Owned<Handle>::Destroy destroy, const Info& info,
                                   std::string_view what) const {
    Handle handle = VK_NULL_HANDLE;
    check(create(device(), &info, nullptr, &handle), what);
    return {*this, handle, destroy};
  }

  /// Every kernel has this layout: one uniform buffer at a dynamic offset.
  [[nodiscard]] VkPipelineLayout pipeline_layout() const { return pipeline_layout_.get(); }
  [[nodiscard]] VkDescriptorSetLayout set_layout() const { return set_layout_.get(); }

 private:
  template <class>
  friend class Owned;
  [[nodiscard]] bool is_inherited() const;

  std::shared_ptr<const Driver> driver_;
  Hardware hardware_;
  std::uint32_t generation_;
  VkDevice device_;
  mutable std::atomic<bool> lost_{false};
  Owned<VkDescriptorSetLayout> set_layout_;
  Owned<VkPipelineLayout> pipeline_layout_;
};

template <class Handle>
Owned<Handle>::~Owned() {
  if (handle_ != VK_NULL_HANDLE && !context_->is_inherited()) destroy_(context_->device_, handle_, nullptr);
}

/// Where memory lies, and how the host uses it.
enum class Placement : std::uint8_t {
  Device,
  Host,       ///< The host reads and writes it.
  Arguments,  ///< The host writes a little, and kernels should find it near.
};

/// One allocation of the driver, with a buffer over all of it.
class Block {
 public:
  /// Throws MemoryError.
  Block(const Context& context, std::size_t bytes, Placement placement);

  [[nodiscard]] VkBuffer buffer() const { return buffer_.get(); }
  [[nodiscard]] std::uint64_t address() const { return address_; }
  /// Null for Placement::Device.
  [[nodiscard]] std::byte* host() const { return static_cast<std::byte*>(host_); }

 private:
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  std::uint64_t address_ = 0;
  void* host_ = nullptr;
};

/// Points kernels at argument blocks from `offset` on. The buffer must reach ArgumentBlock::kMostBytes past the last.
class ArgumentSet {
 public:
  /// No device asks for a coarser alignment of a uniform buffer.
  static constexpr std::size_t kAlignment = 256;
  static std::size_t aligned(std::size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  ArgumentSet(const Context& context, VkBuffer buffer, std::size_t offset);
  void bind(VkCommandBuffer commands, std::size_t offset) const;

 private:
  const Context* context_;
  Owned<VkDescriptorPool> pool_;
  VkDescriptorSet set_ = VK_NULL_HANDLE;
};

}  // namespace pellucid::vulkan
