#pragma once

#include <array>
#include <map>

#include "backends/vulkan/queue.h"
#include "pellucid/device/allocator.h"

namespace pellucid::vulkan {

/// Pieces of a few large blocks, since a driver has few allocations and makes them slowly. A handle is the piece's
/// device address. Copies to and from the device's own memory pass through staging blocks.
class Memory final : public Allocator {
 public:
  explicit Memory(Queue& queue) : queue_(&queue) {}

  Allocation allocate(std::size_t bytes, const BufferSpec& spec) override;
  void free(const Allocation& memory) noexcept override;
  void copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) override;
  void copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) override;
  [[nodiscard]] void* host_pointer(const Allocation& memory) const override;
  void transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                std::size_t bytes) override;

  struct Place {
    VkBuffer buffer = VK_NULL_HANDLE;
    std::size_t offset = 0;
    std::byte* host = nullptr;
  };
  /// Throws ValueError for memory that is not this device's.
  [[nodiscard]] Place locate(const Allocation& memory, std::size_t offset = 0) const;

 private:
  struct Pool {
    Block block;
    Placement placement;
    std::size_t bytes;
    std::map<std::size_t, std::size_t> gaps;  ///< Lengths by offset. No two touch.
  };
  /// Two halves, of which the host uses one while the device copies the other.
  struct Staging {
    ForkSafeMutex mutex{ForkSafeMutex::Hold::Long};
    std::optional<Block> block;
    std::array<Queue::Ticket, 2> copied{};
    std::size_t half = 0;
    std::size_t used = 0;
  };

  [[nodiscard]] std::optional<std::uint64_t> take_gap(std::size_t bytes, Placement placement);
  [[nodiscard]] std::size_t next_block_bytes(Placement placement) const;
  Place room_in(Staging& staging, std::size_t offset);
  Queue::Ticket queue_copy(const Place& to, const Place& from, std::size_t bytes);

  Queue* queue_;
  mutable ForkSafeMutex mutex_;
  std::map<std::uint64_t, Pool> pools_;  ///< By address.
  Staging upload_;
  Staging download_;
};

}  // namespace pellucid::vulkan
