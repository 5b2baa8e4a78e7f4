#include "runtime/probes.h"

#include <algorithm>
#include <array>
#include <functional>

#include "pellucid/ir/build.h"
#include "pellucid/runtime/executable.h"
#include "runtime/watching.h"

namespace pellucid {
namespace {

using namespace ir;

constexpr std::int64_t kMostElements = std::int64_t{1} << 40;
constexpr std::int64_t kRow = 4096;
/// Copying this much to the host takes less time than compiling a kernel that picks from it.
constexpr std::size_t kCheapBytes = std::size_t{4} << 20;

BufferPtr run_unwatched(const Node& result, std::span<const BufferPtr> inputs, const Bindings& bindings) {
  const WatchWith unwatched(nullptr);
  return make_executable(tuple({result}), inputs[0]->device())->run(inputs, bindings)[0];
}

Node largest_of_row(const Node& x) {
  return {Op::Reduce, x.type(), {x, tuple({x.shape()[0], index(1)})}, ReduceInfo{Op::Max, {1}}};
}

/// Whether `test` holds anywhere. It gets the buffers as matrices, so that all of a device takes part.
bool holds_anywhere(const std::vector<BufferPtr>& buffers, const std::function<Node(const Nodes&)>& test) {
  const DType dtype = buffers[0]->dtype();
  const Nodes shape{symbol("rows", 1, kMostElements), symbol("columns", 1, 2 * kRow)};
  Nodes matrices;
  for (int slot = 0; slot < std::ssize(buffers); ++slot)
    matrices.push_back(cast(param(slot, dtype, shape), widened(dtype)));
  const Node flags = largest_of_row(cast(test(matrices), DType::Int32));

  const auto holds_in = [&](std::int64_t first, std::int64_t rows, std::int64_t columns) {
    if (rows * columns == 0) return false;
    std::vector<BufferPtr> views;
    for (const BufferPtr& each : buffers)
      views.push_back(create_view(each, first * size_of(dtype), rows * columns, dtype));
    const BufferPtr result = run_unwatched(flags, views, {{"rows", {rows}}, {"columns", {columns}}});
    std::vector<std::int32_t> found(rows);
    result->copy_out(found.data(), result->bytes());
    return std::ranges::count(found, 1) != 0;
  };
  // The last row takes what is left over too.
  const std::int64_t rows = std::max<std::int64_t>(buffers[0]->size() / kRow - 1, 0);
  return holds_in(0, rows, kRow) || holds_in(rows * kRow, 1, buffers[0]->size() - rows * kRow);
}

BufferPtr take(const BufferPtr& buffer, const Ints& positions) {
  const BufferPtr places = buffer->device().create_buffer(std::ssize(positions), DType::Int64);
  places->copy_in(positions.data(), places->bytes());
  const Nodes sources{param(0, buffer->dtype(), {symbol("elements", 1, kMostElements)}),
                      param(1, DType::Int64, {symbol("places", 1, kMostElements)})};
  return run_unwatched({Op::Gather, buffer->dtype(), sources, std::int64_t{0}}, std::array{buffer, places},
                       {{"elements", {buffer->size()}}, {"places", {places->size()}}});
}

std::vector<std::byte> download(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.bytes());
  buffer.copy_out(bytes.data(), bytes.size());
  return bytes;
}

}  // namespace

BufferPtr copy_of(const Buffer& buffer) {
  BufferPtr copy = buffer.device().create_buffer(buffer.size(), buffer.dtype());
  copy->copy_from(buffer);
  return copy;
}

void fill_with(const BufferPtr& buffer, std::span<const std::byte> pattern) {
  const std::size_t bytes = buffer->bytes();
  std::size_t done = std::min(pattern.size(), bytes);
  buffer->copy_in(pattern.data(), done);
  for (; done < bytes; done *= 2) {
    const auto count = static_cast<std::int64_t>(std::min(done, bytes - done));
    create_view(buffer, done, count, DType::UInt8)->copy_from(*create_view(buffer, 0, count, DType::UInt8));
  }
}

bool holds_nan(const BufferPtr& buffer) {
  return is_float(buffer->dtype()) &&
         holds_anywhere({buffer}, [](const Nodes& x) { return logical_not(eq(x[0], x[0])); });
}

bool are_close(const BufferPtr& got, const BufferPtr& wanted) {
  const double tolerance = is_half(got->dtype()) ? 0x1p-5 : 0x1p-7;
  return !holds_anywhere({got, wanted}, [&](const Nodes& both) {
    const Node& a = both[0];
    const Node& b = both[1];
    if (!is_float(a.dtype())) return logical_not(eq(a, b));
    const auto magnitude = [](const Node& x) { return maximum(x, -x); };
    const Node scale = largest_of_row(where(eq(b - b, 0), magnitude(b), constant(b.dtype(), 0)));
    const Node slack = Node(Op::Expand, b.type(), {scale, tuple(b.shape())}) * tolerance;
    return logical_not(eq(a, b) | le(magnitude(a - b), slack)) & (eq(a, a) | eq(b, b));
  });
}

HostPart::HostPart(const BufferPtr& buffer, const interp::Part& part) {
  const bool whole = std::ranges::all_of(part.picks, &Ints::empty);
  const std::size_t size = size_of(buffer->dtype());
  if (buffer->device().uses_host_memory()) {
    buffer->wait();
    borrowed_ = {static_cast<std::byte*>(buffer->address()), buffer->bytes()};
  } else if (whole || buffer->bytes() <= kCheapBytes + sizeof(std::int64_t) * part.size()) {
    copy_ = download(*buffer);
  } else {
    if (part.size() != 0) copy_ = download(*take(buffer, part.positions()));
    return;
  }
  if (whole) return;
  const std::span<const std::byte> all = bytes();
  std::vector<std::byte> picked(part.size() * size);
  std::byte* to = picked.data();
  for (const std::int64_t position : part.positions()) to = std::copy_n(&all[position * size], size, to);
  copy_ = std::move(picked);
}

}  // namespace pellucid
