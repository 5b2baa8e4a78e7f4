#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pellucid/base/threads.h"
#include "pellucid/device/allocator.h"

namespace pellucid {

/// Keeps freed memory of any allocator, and hands it out again by size class and spec. Any thread may call it.
///
/// Queued work never sees its memory reused: the next user's work is queued behind it, and memory that the host can
/// touch directly is held back until the queue has passed the point at which it was freed.
class ReusingAllocator {
 public:
  /// A device's queue, as far as reuse cares.
  class Queue {
   public:
    /// A point behind all the work that is queued now.
    virtual std::uint64_t mark() = 0;
    [[nodiscard]] virtual bool reached(std::uint64_t mark) const = 0;

   protected:
    ~Queue() = default;
  };

  ReusingAllocator(std::string name, Allocator& inner, Queue& queue)
      : name_(std::move(name)), inner_(&inner), queue_(&queue) {}
  ~ReusingAllocator() { trim(); }

  /// If there is no room, it empties itself and tries once more, and then throws MemoryError with its figures.
  Allocation allocate(std::size_t bytes, const BufferSpec& spec);
  void free(const Allocation& memory) noexcept;

  /// The arena for one call's temporaries. It is kept between calls, and replaced when it is too small. Each call that
  /// runs at the same time as another has its own.
  Allocation take_arena(std::size_t bytes);
  void return_arena(const Allocation& arena) noexcept;

  void trim() noexcept;
  void set_limit(std::size_t bytes);
  /// The most that is kept, arenas aside. By default the peak of active bytes, and at least 256 MiB.
  void set_cap(std::optional<std::size_t> bytes);
  [[nodiscard]] MemoryStats stats() const;

  [[nodiscard]] Allocator& inner() const { return *inner_; }

  /// The bytes that a request is rounded up to: at most an eighth more, and at most 2 MiB more.
  static std::size_t size_class(std::size_t bytes);

 private:
  struct Kept {
    Allocation memory;
    std::uint64_t mark = 0;  ///< 0 if the host cannot touch the memory.
    std::uint64_t age = 0;
  };
  using Bin = std::pair<std::size_t, unsigned>;

  static Bin bin_of(std::size_t bytes, const BufferSpec& spec);
  Allocation allocate_new(std::size_t bytes, const BufferSpec& spec);
  std::optional<Allocation> try_allocate(std::size_t bytes, const BufferSpec& spec);
  void shrink_to(std::size_t bytes) noexcept;
  void activate(std::size_t bytes);

  std::string name_;
  Allocator* inner_;
  Queue* queue_;

  mutable ForkSafeMutex mutex_;
  std::map<Bin, std::deque<Kept>> bins_;
  std::vector<Allocation> arenas_;
  std::size_t arena_bytes_ = 0;
  std::uint64_t clock_ = 0;
  std::optional<std::size_t> cap_;
  MemoryStats stats_;
};

}  // namespace pellucid
