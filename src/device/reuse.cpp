#include "pellucid/device/reuse.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "device/counting.h"
#include "pellucid/base/decisions.h"

namespace pellucid {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

std::string in_mib(std::size_t bytes) { return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / kMiB); }

}  // namespace

std::size_t ReusingAllocator::size_class(std::size_t bytes) {
  const std::size_t step = std::clamp<std::size_t>(std::bit_floor(bytes) / 8, 64, 2 * kMiB);
  return std::max((bytes + step - 1) / step * step, step);
}

ReusingAllocator::Bin ReusingAllocator::bin_of(std::size_t bytes, const BufferSpec& spec) {
  return {bytes, unsigned{spec.uncached} | unsigned{spec.cpu_visible} << 1 | unsigned{spec.host} << 2};
}

void ReusingAllocator::activate(std::size_t bytes) {
  stats_.cached -= bytes;
  stats_.active += bytes;
  stats_.peak = std::max(stats_.peak, stats_.active);
}

Allocation ReusingAllocator::allocate(std::size_t bytes, const BufferSpec& spec) {
  if (spec.no_reuse) return allocate_new(std::max<std::size_t>(bytes, 1), spec);
  bytes = size_class(bytes);
  {
    const std::lock_guard lock(mutex_);
    if (const auto bin = bins_.find(bin_of(bytes, spec)); bin != bins_.end() && !bin->second.empty()) {
      // The newest is the likeliest to be in a cache, and to be the address that a recorded graph has already.
      std::deque<Kept>& kept = bin->second;
      const bool newest = queue_->reached(kept.back().mark);
      if (newest || queue_->reached(kept.front().mark)) {
        const Allocation memory{(newest ? kept.back() : kept.front()).memory.handle, bytes, spec};
        newest ? kept.pop_back() : kept.pop_front();
        activate(bytes);
        return memory;
      }
    }
  }
  return allocate_new(bytes, spec);
}

std::optional<Allocation> ReusingAllocator::try_allocate(std::size_t bytes, const BufferSpec& spec) {
  {
    // The bytes count from now on, so that threads cannot pass the limit together.
    const std::lock_guard lock(mutex_);
    if (stats_.limit != 0 && stats_.active + stats_.cached + bytes > stats_.limit) return std::nullopt;
    stats_.active += bytes;
  }
  const auto undo = [&] {
    const std::lock_guard lock(mutex_);
    stats_.active -= bytes;
  };
  try {
    const Allocation memory{inner_->allocate(bytes, spec).handle, bytes, spec};
    ++counting::allocations;
    const std::lock_guard lock(mutex_);
    activate(0);
    return memory;
  } catch (const MemoryError&) {
    undo();
    return std::nullopt;
  } catch (...) {
    undo();
    throw;
  }
}

Allocation ReusingAllocator::allocate_new(std::size_t bytes, const BufferSpec& spec) {
  if (const auto memory = try_allocate(bytes, spec)) return *memory;
  const MemoryStats before = stats();
  trim();
  if (const auto memory = try_allocate(bytes, spec)) {
    publish({.site = "memory",
             .op = name_,
             .chose = "to free all cached memory",
             .instead_of = "keeping it for reuse",
             .because = "an allocation failed",
             .required = static_cast<std::int64_t>(bytes),
             .available = static_cast<std::int64_t>(before.cached),
             .slow_path = true});
    return *memory;
  }
  const MemoryStats now = stats();
  fail<MemoryError>("{} is out of memory: cannot allocate {} with {} active, {} cached, a peak of {} and {}. {}", name_,
                    in_mib(bytes), in_mib(now.active), in_mib(now.cached), in_mib(now.peak),
                    now.limit == 0 ? "no limit set" : "a limit of " + in_mib(now.limit),
                    "Drop tensors that are no longer needed, or use a smaller batch or a narrower type.");
}

void ReusingAllocator::free(const Allocation& memory) noexcept {
  if (memory.spec.no_reuse) {
    inner_->free(memory);
    const std::lock_guard lock(mutex_);
    stats_.active -= memory.bytes;
    return;
  }
  const std::uint64_t mark = inner_->host_pointer(memory) != nullptr ? queue_->mark() : 0;
  std::size_t cap = 0;
  {
    const std::lock_guard lock(mutex_);
    bins_[bin_of(memory.bytes, memory.spec)].push_back({memory, mark, ++clock_});
    stats_.active -= memory.bytes;
    stats_.cached += memory.bytes;
    cap = cap_.value_or(std::max(stats_.peak, 256 * kMiB));
    if (stats_.cached - arena_bytes_ <= cap) return;
  }
  shrink_to(cap);
}

void ReusingAllocator::shrink_to(std::size_t bytes) noexcept {
  for (;;) {
    Allocation evicted;
    {
      const std::lock_guard lock(mutex_);
      std::erase_if(bins_, [](const auto& bin) { return bin.second.empty(); });
      if (stats_.cached - arena_bytes_ <= bytes) return;
      auto& oldest =
          std::ranges::min_element(bins_, {}, [](const auto& bin) { return bin.second.front().age; })->second;
      evicted = oldest.front().memory;
      oldest.pop_front();
      stats_.cached -= evicted.bytes;
    }
    inner_->free(evicted);
  }
}

Allocation ReusingAllocator::take_arena(std::size_t bytes) {
  std::optional<Allocation> too_small;
  if (const std::lock_guard lock(mutex_); !arenas_.empty()) {
    const Allocation arena = arenas_.back();
    arenas_.pop_back();
    arena_bytes_ -= arena.bytes;
    if (arena.bytes >= bytes) {
      activate(arena.bytes);
      return arena;
    }
    stats_.cached -= arena.bytes;
    too_small = arena;
  }
  if (too_small) inner_->free(*too_small);
  return allocate_new(size_class(bytes), {});
}

void ReusingAllocator::return_arena(const Allocation& arena) noexcept {
  const std::lock_guard lock(mutex_);
  arenas_.push_back(arena);
  arena_bytes_ += arena.bytes;
  stats_.active -= arena.bytes;
  stats_.cached += arena.bytes;
}

void ReusingAllocator::trim() noexcept {
  std::vector<Allocation> arenas;
  {
    const std::lock_guard lock(mutex_);
    arenas.swap(arenas_);
    stats_.cached -= std::exchange(arena_bytes_, 0);
  }
  for (const Allocation& arena : arenas) inner_->free(arena);
  shrink_to(0);
}

void ReusingAllocator::set_limit(std::size_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    stats_.limit = bytes;
  }
  // Reuse does not look at the limit, so nothing from before it may stay cached.
  if (bytes != 0) trim();
}

void ReusingAllocator::set_cap(std::optional<std::size_t> bytes) {
  {
    const std::lock_guard lock(mutex_);
    cap_ = bytes;
  }
  if (bytes) shrink_to(*bytes);
}

MemoryStats ReusingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

}  // namespace pellucid
