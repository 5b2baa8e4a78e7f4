#include "pellucid/device/host_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/fail.h"

namespace pellucid {
namespace {

constexpr std::size_t kAlignment = 64;

std::size_t round_up(std::size_t value, std::size_t step) { return (value + step - 1) / step * step; }

void* map_pages(std::size_t bytes) {
  constexpr std::size_t kHuge = HostAllocator::kHugePage;
  bytes = round_up(bytes, static_cast<std::size_t>(getpagesize()));
  const std::size_t slack = bytes >= kHuge ? kHuge : 0;
  void* mapped = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;

  const auto number = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t head = round_up(number, kHuge) - number;
  std::byte* start = static_cast<std::byte*>(mapped) + head;
  if (head != 0) munmap(mapped, head);
  munmap(start + bytes, slack - head);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

Allocation HostAllocator::allocate(std::size_t bytes, const BufferSpec& spec) {
  void* start = bytes >= kOwnPages ? map_pages(bytes) : std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
  if (start == nullptr) fail<MemoryError>("the host has no room for {} bytes", bytes);
  return {start, bytes, spec};
}

void HostAllocator::free(const Allocation& memory) noexcept {
  if (memory.bytes >= kOwnPages) {
    munmap(memory.handle, memory.bytes);
  } else {
    std::free(memory.handle);
  }
}

void HostAllocator::copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) {
  std::memmove(address(to, offset), from, bytes);
}

void HostAllocator::copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) {
  std::memmove(to, address(from, offset), bytes);
}

void HostAllocator::transfer(const Allocation& to, std::size_t to_offset, const Allocation& from,
                             std::size_t from_offset, std::size_t bytes) {
  copy_in(to, to_offset, address(from, from_offset), bytes);
}

}  // namespace pellucid
