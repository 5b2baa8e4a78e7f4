#include "formats/tensor_data.h"

#include <algorithm>

#include "pellucid/device/host_allocator.h"
#include "pellucid/tensor/creation.h"

namespace pellucid::formats {
namespace {

/// Smaller tensors are copied, since a process may hold only some 65000 mappings.
constexpr std::uint64_t kSmallestMapped = 64 << 10;

/// Not through a device, which would keep the memory for reuse after the tensor is dropped.
std::shared_ptr<std::byte> allocate_on_host(std::size_t bytes) {
  const Allocation memory = HostAllocator().allocate(bytes, {});
  return {static_cast<std::byte*>(memory.handle), [memory](std::byte*) { HostAllocator().free(memory); }};
}

}  // namespace

std::optional<std::uint64_t> bytes_of(DType dtype, const std::vector<std::int64_t>& shape) {
  if (shape.size() > ir::kMaxRank) return std::nullopt;
  std::int64_t span = 1;  // An extent of 0 excuses no other.
  for (const std::int64_t extent : shape) {
    if (extent < 0 || extent > kMaxElements / span) return std::nullopt;
    span *= std::max<std::int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) != 0 ? 0 : span * size_of(dtype);
}

Tensor read_tensor(const File& file, std::uint64_t offset, DType dtype, const Shape& shape,
                   const ReadOptions& options) {
  std::uint64_t size = size_of(dtype);
  for (const Size& extent : shape) size *= extent.value();
  if (size < kSmallestMapped || dtype == DType::Bool) {
    std::string bytes = file.read(offset, size);
    if (dtype == DType::Bool) std::replace_if(bytes.begin(), bytes.end(), [](char byte) { return byte != 0; }, 1);
    return asarray(bytes.data(), dtype, shape, {.device = options.device});
  }

  // The data need not be aligned, which protocol buffers never are: a processor's kernels read at any address.
  std::shared_ptr<std::byte> data = options.mmap ? file.map(offset, size) : nullptr;
  if (!data) {
    data = allocate_on_host(size);
    file.read(offset, {data.get(), size});
  }
  return borrow(data.get(), dtype, shape, data, {.device = options.device});
}

}  // namespace pellucid::formats
