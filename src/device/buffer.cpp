#include "pellucid/device/buffer.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/fail.h"
#include "base/lasting.h"
#include "base/posix.h"
#include "device/timeline.h"
#include "pellucid/device/group.h"

namespace pellucid {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{8} << 20;

std::size_t bytes_of(std::int64_t size, DType dtype) {
  if (dtype == DType::Index || dtype == DType::Void) fail<TypeError>("a buffer cannot hold {}", name_of(dtype));
  if (size < 0) fail<ValueError>("a buffer cannot have {} elements", size);
  if (size > (INT64_MAX >> 4)) fail<MemoryError>("no device has room for {} elements of {}", size, name_of(dtype));
  return static_cast<std::size_t>(size) * size_of(dtype);
}

void read_exactly(int file, std::int64_t position, std::byte* to, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = pread(file, to + done, bytes - done, position + static_cast<off_t>(done));
    if (count == 0) fail<FileError>("the file ends {} bytes too early", bytes - done);
    if (count < 0 && errno != EINTR) fail<FileError>("cannot read the file: {}", posix::last_error());
    if (count > 0) done += count;
  }
}

/// Calls `move(room, offset, bytes)` for each piece of a long copy.
template <class Move>
void in_pieces(std::size_t bytes, const Move& move) {
  std::vector<std::byte> room(std::min(bytes, kPieceBytes));
  for (std::size_t done = 0; done < bytes; done += kPieceBytes) {
    move(room.data(), done, std::min(bytes - done, kPieceBytes));
  }
}

}  // namespace

void Allocator::transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                         std::size_t bytes) {
  in_pieces(bytes, [&](std::byte* room, std::size_t done, std::size_t count) {
    copy_out(room, from, from_offset + done, count);
    copy_in(to, to_offset + done, room, count);
  });
}

void Allocator::read_file(const Allocation& to, std::size_t offset, int file, std::int64_t position,
                          std::size_t bytes) {
  if (auto* host = static_cast<std::byte*>(host_pointer(to))) return read_exactly(file, position, host + offset, bytes);
  in_pieces(bytes, [&](std::byte* room, std::size_t done, std::size_t count) {
    read_exactly(file, position + static_cast<std::int64_t>(done), room, count);
    copy_in(to, offset + done, room, count);
  });
}

Buffer::Buffer(Device& device, std::int64_t size, DType dtype, const BufferSpec& spec,
               std::shared_ptr<const void> owner)
    : device_(&device),
      size_(size),
      dtype_(dtype),
      bytes_(bytes_of(size, dtype)),
      spec_(spec),
      owner_(std::move(owner)) {
  if (spec.external == nullptr) return;
  memory_ = {spec.external, bytes_, spec};
  address_ = spec.external;
  allocated_ = true;
}

Buffer::Buffer(const BufferPtr& base, std::size_t offset, std::int64_t size, DType dtype)
    : device_(base->device_),
      size_(size),
      dtype_(dtype),
      bytes_(bytes_of(size, dtype)),
      base_(base->base_ ? base->base_ : base),
      offset_(base->offset_ + offset) {
  base->check_span(offset, bytes_);
}

Buffer::~Buffer() {
  if (allocated_ && spec_.external == nullptr) device_->allocator().free(memory_);
  try {
    // The owner may free the memory at once, and knows nothing of this device's queue.
    if (owner_) device_->synchronize();
  } catch (const Error&) {
    // A device that has failed runs nothing more, and reports that to its next caller.
    return;
  }
}

const Allocation& Buffer::memory() const {
  const Buffer& whole = root();
  if (allocated()) return whole.memory_;

  auto& mutex = lasting([] { return ForkSafeMutex(); });
  ReusingAllocator& allocator = device_->allocator();
  const Allocation fresh = allocator.allocate(whole.bytes_, whole.spec_);
  void* const start = allocator.inner().address(fresh, 0);
  if (const std::lock_guard lock(mutex); !allocated()) {
    whole.memory_ = fresh;
    whole.address_ = start;
    whole.allocated_.store(true, std::memory_order_release);
    return whole.memory_;
  }
  allocator.free(fresh);
  return whole.memory_;
}

void* Buffer::find_address() const { return device_->allocator().inner().address(memory(), offset_); }

void* Buffer::host_pointer() const {
  auto* start = static_cast<std::byte*>(device_->allocator().inner().host_pointer(memory()));
  return start == nullptr ? nullptr : start + offset_;
}

void Buffer::check_span(std::size_t offset, std::size_t bytes) const {
  if (offset > bytes_ || bytes > bytes_ - offset) {
    fail<ValueError>("{} bytes at offset {} do not fit a buffer of {} bytes", bytes, offset, bytes_);
  }
}

void Buffer::check_writable() const {
  if (spec().read_only) fail<ValueError>("the buffer is read-only");
}

std::uint64_t Buffer::version() const {
  static std::atomic<std::uint64_t> count{0};
  std::uint64_t seen = root().version_.load(std::memory_order_relaxed);
  if (seen != 0) return seen;
  const std::uint64_t fresh = ++count;
  return root().version_.compare_exchange_strong(seen, fresh) ? fresh : seen;
}

void Buffer::copy_in(const void* from, std::size_t bytes, std::size_t offset) {
  check_span(offset, bytes);
  check_writable();
  note_write();
  if (bytes != 0) device_->allocator().inner().copy_in(memory(), offset_ + offset, from, bytes);
  if (bytes == root().bytes_) set_errors(nullptr);
}

void Buffer::copy_out(void* to, std::size_t bytes, std::size_t offset) const {
  check_span(offset, bytes);
  Timeline& timeline = device_->timeline();
  if (bytes != 0) {
    const std::uint64_t mark = timeline.mark();
    device_->allocator().inner().copy_out(to, memory(), offset_ + offset, bytes);
    timeline.reach(mark);
  }
  timeline.check(errors());
}

void Buffer::copy_from(const Buffer& source) {
  if (source.bytes_ != bytes_) fail<ValueError>("cannot copy {} bytes into a buffer of {}", source.bytes_, bytes_);
  check_writable();
  note_write();
  if (source.device_ == device_) {
    if (&source.root() == &root() && std::max(offset_, source.offset_) - std::min(offset_, source.offset_) < bytes_) {
      fail<ValueError>("cannot copy between buffers that overlap");
    }
    if (bytes_ != 0) device_->allocator().inner().transfer(memory(), offset_, source.memory(), source.offset_, bytes_);
    if (source.errors() || bytes_ == root().bytes_) set_errors(source.errors());
    return;
  }
  if (device_->uses_host_memory() && !device_->backend().traits().queues) {
    source.copy_out(host_pointer(), bytes_);
  } else if (const void* host = source.host_pointer()) {
    source.wait();
    copy_in(host, bytes_);
  } else {
    in_pieces(bytes_, [&](std::byte* room, std::size_t done, std::size_t count) {
      source.copy_out(room, count, done);
      copy_in(room, count, done);
    });
  }
  if (bytes_ == root().bytes_) set_errors(nullptr);
}

void Buffer::read_file(int file, std::int64_t position) {
  check_writable();
  note_write();
  if (bytes_ == 0) return;
  if (host_pointer() != nullptr) device_->synchronize();
  device_->allocator().inner().read_file(memory(), offset_, file, position, bytes_);
  if (bytes_ == root().bytes_) set_errors(nullptr);
}

void Buffer::wait() const {
  if (is_group(*device_)) {
    for (const BufferPtr& piece : pieces_of(root()).pieces()) piece->wait();
    return;
  }
  device_->synchronize();
  device_->timeline().check(errors());
}

}  // namespace pellucid
