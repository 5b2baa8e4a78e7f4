#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "pellucid/base/dtype.h"
#include "pellucid/device/allocator.h"

namespace pellucid {

class Buffer;
class Device;
class PendingErrors;

using BufferPtr = std::shared_ptr<Buffer>;

/// Elements in a device's memory, made by Device::create_buffer. The memory is allocated on first use, and may be
/// dropped while queued work still uses it. Any number of threads may read one buffer at once.
class Buffer {
 public:
  /// `owner` lives as long as the buffer, for the sake of external memory.
  Buffer(Device& device, std::int64_t size, DType dtype, const BufferSpec& spec, std::shared_ptr<const void> owner);
  /// A view that starts `offset` bytes into `base`, and keeps it alive.
  Buffer(const BufferPtr& base, std::size_t offset, std::int64_t size, DType dtype);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const BufferSpec& spec() const { return root().spec_; }
  [[nodiscard]] bool allocated() const { return root().allocated_.load(std::memory_order_acquire); }

  /// What a kernel is passed, and what DLPack shares. Never null.
  [[nodiscard]] void* address() const { return allocated() && !base_ ? address_ : find_address(); }
  /// Null unless the host can reach the memory directly. Call wait() before reading through it.
  [[nodiscard]] void* host_pointer() const;

  /// Offsets are in bytes. `from` may be changed as soon as this returns.
  void copy_in(const void* from, std::size_t bytes, std::size_t offset = 0);
  /// Waits for the value. Throws IndexError if a call that it was computed from had an index out of range.
  void copy_out(void* to, std::size_t bytes, std::size_t offset = 0) const;
  /// Copies all of a buffer of the same length in bytes, from any device.
  void copy_from(const Buffer& source);
  /// Fills the buffer from an open file, starting at `position`.
  void read_file(int file, std::int64_t position);
  /// Waits for the value, and throws as copy_out() does.
  void wait() const;

  /// The error words of the calls that the value depends on. Null once none can have failed.
  [[nodiscard]] const std::shared_ptr<const PendingErrors>& errors() const { return root().errors_; }
  /// For whoever has just queued a write to the buffer.
  void set_errors(std::shared_ptr<const PendingErrors> errors) {
    (base_ ? *base_ : *this).errors_ = std::move(errors);
    note_write();
  }

  /// A number that no other buffer's memory has, and that this one has only until the next note_write().
  [[nodiscard]] std::uint64_t version() const;
  void note_write() { root().version_.store(0, std::memory_order_relaxed); }

 private:
  [[nodiscard]] const Buffer& root() const { return base_ ? *base_ : *this; }
  [[nodiscard]] const Allocation& memory() const;
  [[nodiscard]] void* find_address() const;
  void check_span(std::size_t offset, std::size_t bytes) const;
  void check_writable() const;

  Device* device_;
  std::int64_t size_;
  DType dtype_;
  std::size_t bytes_;
  BufferSpec spec_;
  BufferPtr base_;
  std::size_t offset_ = 0;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const PendingErrors> errors_;
  mutable Allocation memory_;
  mutable void* address_ = nullptr;
  mutable std::atomic<bool> allocated_{false};
  mutable std::atomic<std::uint64_t> version_{0};  ///< 0 until somebody asks.
};

/// `size` elements that start `offset` bytes into `base`.
inline BufferPtr create_view(const BufferPtr& base, std::size_t offset, std::int64_t size, DType dtype) {
  return std::make_shared<Buffer>(base, offset, size, dtype);
}

}  // namespace pellucid
