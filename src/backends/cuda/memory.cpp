#include "backends/cuda/memory.h"

#include <algorithm>
#include <cstring>

namespace pellucid::cuda {
namespace {

constexpr std::size_t kHalfBytes = std::size_t{4} << 20;
constexpr std::size_t kStagingAlignment = 256;

bool is_pinned(const BufferSpec& spec) { return spec.host || spec.cpu_visible; }

}  // namespace

Allocation Memory::allocate(std::size_t bytes, const BufferSpec& spec) {
  const Context::Current current(*context_);
  const Driver& driver = context_->driver();
  Allocation memory{nullptr, bytes, spec};
  if (is_pinned(spec)) {
    driver.call(driver.cuMemHostAlloc, &memory.handle, bytes, kHostAllocPortable | kHostAllocDeviceMap);
  } else {
    Address address = 0;
    driver.call(driver.cuMemAlloc, &address, bytes);
    memory.handle = reinterpret_cast<void*>(address);
  }
  return memory;
}

void Memory::free(const Allocation& memory) noexcept {
  context_->release([&] {
    const Driver& driver = context_->driver();
    driver.call(driver.cuStreamSynchronize, context_->stream());
    if (is_pinned(memory.spec)) return driver.call(driver.cuMemFreeHost, memory.handle);
    driver.call(driver.cuMemFree, address_of(memory.handle));
  });
}

void* Memory::host_pointer(const Allocation& memory) const { return is_pinned(memory.spec) ? memory.handle : nullptr; }

void Memory::prepare(Staging& staging) {
  if (staging.memory != nullptr) return;
  for (auto& event : staging.copied) event = std::make_unique<Event>(*context_, kEventDisableTiming);
  staging.memory = static_cast<std::byte*>(allocate(2 * kHalfBytes, {.host = true}).handle);
}

void Memory::queue_copy(void* to, const void* from, std::size_t bytes) const {
  const Driver& driver = context_->driver();
  driver.call(driver.cuMemcpyAsync, address_of(to), address_of(from), bytes, context_->stream());
}

void Memory::copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) {
  const Context::Current current(*context_);
  if (is_pinned(to.spec)) {
    context_->synchronize();
    std::memmove(address(to, offset), from, bytes);
    return;
  }
  const std::lock_guard lock(upload_.mutex);
  prepare(upload_);
  // Small copies lie side by side in a half, so that they wait for the queue only when one fills up.
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t count = std::min(bytes - done, kHalfBytes);
    if (upload_.used + count > kHalfBytes) {
      upload_.copied[upload_.half]->record();
      upload_.copied[upload_.half ^ 1]->wait();
      upload_.half ^= 1;
      upload_.used = 0;
    }
    std::byte* room = upload_.memory + upload_.half * kHalfBytes + upload_.used;
    std::memcpy(room, static_cast<const std::byte*>(from) + done, count);
    queue_copy(address(to, offset + done), room, count);
    upload_.used += (count + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
    done += count;
  }
}

void Memory::copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) {
  const Context::Current current(*context_);
  if (is_pinned(from.spec)) {
    context_->synchronize();
    std::memmove(to, address(from, offset), bytes);
    return;
  }
  const std::lock_guard lock(download_.mutex);
  prepare(download_);
  const std::size_t pieces = (bytes + kHalfBytes - 1) / kHalfBytes;
  const auto length = [&](std::size_t piece) { return std::min(bytes - piece * kHalfBytes, kHalfBytes); };
  const auto room = [&](std::size_t piece) { return download_.memory + piece % 2 * kHalfBytes; };
  for (std::size_t piece = 0; piece <= pieces; ++piece) {
    if (piece < pieces) {
      queue_copy(room(piece), address(from, offset + piece * kHalfBytes), length(piece));
      download_.copied[piece % 2]->record();
    }
    if (piece == 0) continue;
    download_.copied[(piece - 1) % 2]->wait();
    std::memcpy(static_cast<std::byte*>(to) + (piece - 1) * kHalfBytes, room(piece - 1), length(piece - 1));
  }
}

void Memory::transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                      std::size_t bytes) {
  const Context::Current current(*context_);
  queue_copy(address(to, to_offset), address(from, from_offset), bytes);
}

}  // namespace pellucid::cuda
