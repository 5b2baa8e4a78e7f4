#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "backends/cuda/context.h"
#include "pellucid/device/allocator.h"

namespace pellucid::cuda {

/// A handle is an address, which with unified addressing is the same on the host and on the GPU.
class Memory final : public Allocator {
 public:
  explicit Memory(Context& context) : context_(&context) {}

  Allocation allocate(std::size_t bytes, const BufferSpec& spec) override;
  void free(const Allocation& memory) noexcept override;
  void copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) override;
  void copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) override;
  [[nodiscard]] void* host_pointer(const Allocation& memory) const override;
  void transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                std::size_t bytes) override;

 private:
  /// Pinned memory in two halves, so that the host works on one while the GPU copies the other.
  struct Staging {
    std::mutex mutex;
    std::byte* memory = nullptr;
    std::array<std::unique_ptr<Event>, 2> copied;
    std::size_t half = 0;
    std::size_t used = 0;
  };

  void prepare(Staging& staging);
  void queue_copy(void* to, const void* from, std::size_t bytes) const;

  Context* context_;
  Staging upload_;
  Staging download_;
};

}  // namespace pellucid::cuda
