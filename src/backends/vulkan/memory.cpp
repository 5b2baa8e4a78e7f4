#include "backends/vulkan/memory.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"

namespace pellucid::vulkan {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::size_t kSmallestBlock = 16 * kMiB;
constexpr std::size_t kLargestBlock = 256 * kMiB;
constexpr std::size_t kHalfBytes = 4 * kMiB;

bool is_mapped(const BufferSpec& spec) { return spec.host || spec.cpu_visible; }
std::uint64_t address_of(const Allocation& memory) { return reinterpret_cast<std::uintptr_t>(memory.handle); }

}  // namespace

/// From the smallest gap that is long enough.
std::optional<std::uint64_t> Memory::take_gap(std::size_t bytes, Placement placement) {
  const std::lock_guard lock(mutex_);
  Pool* best = nullptr;
  std::pair<std::size_t, std::size_t> gap{0, SIZE_MAX};
  for (auto& [address, pool] : pools_) {
    if (pool.placement != placement) continue;
    for (const auto& each : pool.gaps) {
      if (each.second < bytes || each.second >= gap.second) continue;
      best = &pool;
      gap = each;
    }
  }
  if (best == nullptr) return std::nullopt;
  best->gaps.erase(gap.first);
  if (gap.second > bytes) best->gaps.emplace(gap.first + bytes, gap.second - bytes);
  return best->block.address() + gap.first;
}

/// Blocks grow with the memory in use, so that a small program takes little.
std::size_t Memory::next_block_bytes(Placement placement) const {
  const std::lock_guard lock(mutex_);
  std::size_t held = 0;
  for (const auto& [address, pool] : pools_) held += pool.placement == placement ? pool.bytes : 0;
  return std::clamp(held, kSmallestBlock, kLargestBlock);
}

Allocation Memory::allocate(std::size_t bytes, const BufferSpec& spec) {
  const Context& context = queue_->context();
  if (bytes > context.hardware().largest_allocation)
    fail<MemoryError>("the driver allocates at most {} bytes at once", context.hardware().largest_allocation);
  const std::size_t length = ArgumentSet::aligned(bytes);
  const Placement placement = is_mapped(spec) ? Placement::Host : Placement::Device;
  const auto at = [&](std::uint64_t address) { return Allocation{reinterpret_cast<void*>(address), bytes, spec}; };
  if (const auto address = take_gap(length, placement)) return at(*address);

  const auto add_block = [&](std::size_t size) {
    Pool pool{Block(context, size, placement), placement, size, {}};
    if (size > length) pool.gaps.emplace(length, size - length);
    const std::uint64_t address = pool.block.address();
    const std::lock_guard lock(mutex_);
    pools_.emplace(address, std::move(pool));
    return at(address);
  };
  const std::size_t usual = next_block_bytes(placement);
  if (length > usual / 2) return add_block(length);
  try {
    return add_block(usual);
  } catch (const MemoryError&) {
    return add_block(length);
  }
}

void Memory::free(const Allocation& memory) noexcept {
  // The queue orders the device's own next use of a piece, and not the host's.
  if (is_mapped(memory.spec)) queue_->drain();
  decltype(pools_)::node_type emptied;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::prev(pools_.upper_bound(address_of(memory)));
    auto& gaps = found->second.gaps;
    auto gap = gaps.emplace(address_of(memory) - found->first, ArgumentSet::aligned(memory.bytes)).first;
    if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == gap->first) --gap;
    for (auto next = std::next(gap); next != gaps.end() && gap->first + gap->second == next->first;
         next = gaps.erase(next))
      gap->second += next->second;
    if (gap->second == found->second.bytes) emptied = pools_.extract(found);
  }
  if (emptied) queue_->drain();
}

Memory::Place Memory::locate(const Allocation& memory, std::size_t offset) const {
  const std::uint64_t address = address_of(memory);
  if (const std::lock_guard lock(mutex_); pools_.upper_bound(address) != pools_.begin()) {
    const auto& [start, pool] = *std::prev(pools_.upper_bound(address));
    const std::size_t at = address - start + offset;
    if (address - start + memory.bytes <= pool.bytes)
      return {pool.block.buffer(), at, pool.block.host() != nullptr ? pool.block.host() + at : nullptr};
  }
  fail<ValueError>("{} bytes at {} are not memory of this Vulkan device", memory.bytes, memory.handle);
}

void* Memory::host_pointer(const Allocation& memory) const {
  return is_mapped(memory.spec) ? locate(memory).host : nullptr;
}

Memory::Place Memory::room_in(Staging& staging, std::size_t offset) {
  if (!staging.block) staging.block.emplace(queue_->context(), 2 * kHalfBytes, Placement::Host);
  return {staging.block->buffer(), offset, staging.block->host() + offset};
}

Queue::Ticket Memory::queue_copy(const Place& to, const Place& from, std::size_t bytes) {
  const VkBufferCopy region{from.offset, to.offset, bytes};
  return queue_->run([&](VkCommandBuffer commands) {
    queue_->context().driver().CmdCopyBuffer(commands, from.buffer, to.buffer, 1, &region);
  });
}

void Memory::copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) {
  if (is_mapped(to.spec)) {
    queue_->synchronize();
    std::memmove(locate(to, offset).host, from, bytes);
    return;
  }
  const std::lock_guard lock(upload_.mutex);
  // Small copies lie side by side in a half, so that they wait for the queue only when one fills up.
  for (std::size_t done = 0; done < bytes; done += kHalfBytes) {
    const std::size_t count = std::min(bytes - done, kHalfBytes);
    if (upload_.used + count > kHalfBytes) {
      queue_->wait(upload_.copied.at(upload_.half ^ 1));
      upload_.half ^= 1;
      upload_.used = 0;
    }
    const Place room = room_in(upload_, upload_.half * kHalfBytes + upload_.used);
    std::memcpy(room.host, static_cast<const std::byte*>(from) + done, count);
    upload_.copied.at(upload_.half) = queue_copy(locate(to, offset + done), room, count);
    upload_.used += ArgumentSet::aligned(count);
  }
}

void Memory::copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) {
  if (is_mapped(from.spec) || bytes == 0) {
    queue_->synchronize();
    if (bytes != 0) std::memmove(to, locate(from, offset).host, bytes);
    return;
  }
  const std::lock_guard lock(download_.mutex);
  const std::size_t pieces = (bytes + kHalfBytes - 1) / kHalfBytes;
  const auto length = [&](std::size_t piece) { return std::min(bytes - piece * kHalfBytes, kHalfBytes); };
  const auto room = [&](std::size_t piece) { return room_in(download_, piece % 2 * kHalfBytes); };
  for (std::size_t piece = 0; piece <= pieces; ++piece) {
    if (piece < pieces)
      download_.copied.at(piece % 2) =
          queue_copy(room(piece), locate(from, offset + piece * kHalfBytes), length(piece));
    if (piece == 0) continue;
    queue_->wait(download_.copied.at((piece - 1) % 2));
    std::memcpy(static_cast<std::byte*>(to) + (piece - 1) * kHalfBytes, room(piece - 1).host, length(piece - 1));
  }
}

void Memory::transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                      std::size_t bytes) {
  if (bytes != 0) queue_copy(locate(to, to_offset), locate(from, from_offset), bytes);
}

}  // namespace pellucid::vulkan
