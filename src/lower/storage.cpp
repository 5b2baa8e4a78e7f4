#include "lower/storage.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::lower {

using namespace ir;

Node Storage::local(DType dtype, std::int64_t size, int swizzle) {
  const std::int64_t alignment = swizzle != 0 ? 1024 : std::max(target_.vector_bytes, target_.copy_engine ? 128 : 16);
  const std::int64_t offset = (local_bytes_ + alignment - 1) / alignment * alignment;
  local_bytes_ = offset + size * size_of(dtype);
  Node buffer(Op::Local, dtype, {}, StorageInfo{next_id_++, size, offset});
  if (swizzle != 0) swizzles_.emplace(buffer, swizzle);
  return buffer;
}

Node Storage::alias(const Node& local, DType dtype, int swizzle) {
  const auto& info = local.as<StorageInfo>();
  Node buffer(Op::Local, dtype, {},
              StorageInfo{next_id_++, info.size * size_of(local.dtype()) / size_of(dtype), info.offset});
  swizzles_.emplace(buffer, swizzle);
  return buffer;
}

Node Storage::registers(Type type, std::int64_t size) {
  return {Op::Register, type, {}, StorageInfo{next_id_++, size}};
}

Node Storage::of(const Node& tile) {
  const auto& info = tile.as<TileInfo>();
  Node& buffer = tiles_[info.id];
  if (buffer) return buffer;
  const int slots = info.layout.slot_count();
  if (info.space == Space::Shared) {
    const int stages = tile.size() > 0 ? tile[0].as<RingInfo>().depth : 1;
    return buffer = local(tile.dtype(), std::int64_t{slots} * stages, info.layout.swizzle);
  }
  // Without vector arithmetic, 16-bit values are still kept in pairs, as matrix instructions and stores take them.
  const int width = info.layout.vector_width();
  const int lanes = target_.vector_arithmetic ? width : std::min(width, is_half(tile.dtype()) ? 2 : 1);
  return buffer = registers({tile.dtype(), lanes}, slots / lanes);
}

Node Storage::element(const Node& tile, const Node& row, const Node& column) {
  const Layout& layout = tile.as<TileInfo>().layout;
  Node offset = tile.size() > 1 ? tile[1] * layout.slot_count() : index(0);
  int weight = 1;
  for (const Digit& digit : layout.slots) {
    const Node value = (digit.axis == 0 ? row : column) / digit.place;
    const bool highest = digit.place * digit.extent >= layout.extent(digit.axis);
    offset = offset + (highest ? value : value % digit.extent) * weight;
    weight *= digit.extent;
  }
  return address(of(tile), offset);
}

Node Storage::swizzle(const Node& address) const {
  const auto found = swizzles_.find(address[0]);
  if (found == swizzles_.end()) return address;
  const int chunk = 16 / size_of(address.dtype());
  const int chunks = found->second / 16;
  const Node& offset = address[1];
  const auto swizzled = [&](const Node& at) {
    const Node position = at / chunk % chunks;
    return at + ((position ^ at / (8 * chunk) % chunks) - position) * chunk;
  };
  // A constant step along the row that never carries is applied last, so that all steps share one register.
  // The few accesses that threads make beside a copy engine have no need of that.
  const std::int64_t step = Linear::of(offset).constant % (chunks * chunk) / chunk;
  if (step > 0 && !target_.copy_engine) {
    const std::int64_t lines = Linear::of(offset).constant / (8 * chunks * chunk) * (8 * chunks * chunk);
    const Node rest = simplify(offset - index(step * chunk + lines));
    if (simplify(rest / chunk % chunks).max() < (step & -step))
      return ir::address(address[0],
                         (simplify(swizzled(rest) / chunk) ^ index(step)) * chunk + rest % chunk + index(lines));
  }
  return ir::address(address[0], swizzled(offset));
}

Node thread_number(int threads) {
  return threads == 1 ? index(0) : Node(Op::Launch, DType::Index, {index(threads)}, LaunchAxis::Thread);
}

Node thread_coordinate(const Layout& layout, int axis, const Node& thread) {
  Node coordinate = index(0);
  int below = 1;
  for (const Digit& digit : layout.threads) {
    if (digit.axis == axis)
      coordinate = coordinate + thread / below % digit.extent * (axis == Digit::kReplicated ? below : digit.place);
    below *= digit.extent;
  }
  return coordinate;
}

Node block_of(Nodes statements) { return statement(Op::Block, std::move(statements)); }

Node only_if(const Node& condition, Nodes statements) {
  return statement(Op::If, {condition, block_of(std::move(statements))});
}

}  // namespace pellucid::lower
