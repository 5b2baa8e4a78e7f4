#pragma once

#include "pellucid/device/allocator.h"

namespace pellucid {

/// The host's memory, for a back end whose work is done when its launch returns. An allocation starts at a multiple
/// of 64 bytes. A large one has pages of its own, huge where the system allows, which go back when it is freed.
class HostAllocator : public Allocator {
 public:
  Allocation allocate(std::size_t bytes, const BufferSpec& spec) override;
  void free(const Allocation& memory) noexcept override;
  void copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) override;
  void copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) override;
  [[nodiscard]] void* host_pointer(const Allocation& memory) const override { return memory.handle; }
  void transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                std::size_t bytes) override;

  static constexpr std::size_t kHugePage = std::size_t{2} << 20;
  /// From this size on, an allocation starts at a page.
  static constexpr std::size_t kOwnPages = std::size_t{128} << 10;
};

}  // namespace pellucid
