#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace pellucid {

/// What kind of memory a buffer needs.
struct BufferSpec {
  bool uncached = false;     ///< The host's caches need not hold it.
  bool cpu_visible = false;  ///< The host can reach it through host_pointer().
  bool host = false;         ///< It lies in the host's memory, where the device can reach it.
  bool no_reuse = false;     ///< It goes back to the allocator when it is dropped.
  void* external = nullptr;  ///< Someone else's memory, by its address on the device. Nothing allocates or frees it.
  bool read_only = false;    ///< Nothing may write to it. For external memory.

  bool operator==(const BufferSpec&) const = default;
};

/// A piece of a device's memory.
struct Allocation {
  void* handle = nullptr;  ///< Means something to its allocator alone.
  std::size_t bytes = 0;
  BufferSpec spec;
};

/// A back end's memory. Any thread may call it. Copies keep their order with the device's other work.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// `bytes` is not 0. Throws MemoryError when there is no room.
  virtual Allocation allocate(std::size_t bytes, const BufferSpec& spec) = 0;
  /// Queued work that uses the memory must still finish correctly.
  virtual void free(const Allocation& memory) noexcept = 0;

  /// `from` may be changed as soon as this returns.
  virtual void copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) = 0;
  /// Returns once the copy, and all work queued before it, is done.
  virtual void copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) = 0;

  /// What a kernel is passed for the byte at `offset`.
  [[nodiscard]] virtual void* address(const Allocation& memory, std::size_t offset) const {
    return static_cast<std::byte*>(memory.handle) + offset;
  }
  /// Null unless the host can reach the memory directly.
  [[nodiscard]] virtual void* host_pointer(const Allocation& /*memory*/) const { return nullptr; }

  /// Copies within the device. By default, through the host.
  virtual void transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                        std::size_t bytes);
  /// Reads from an open file. By default straight into host_pointer() if there is one, else piece by piece.
  virtual void read_file(const Allocation& to, std::size_t offset, int file, std::int64_t position, std::size_t bytes);
};

struct MemoryStats {
  std::size_t active = 0;  ///< Bytes that buffers hold.
  std::size_t cached = 0;  ///< Bytes kept for reuse.
  std::size_t peak = 0;    ///< The most that was ever active.
  std::size_t limit = 0;   ///< The most that active and cached may come to. 0: no limit.
};

}  // namespace pellucid
