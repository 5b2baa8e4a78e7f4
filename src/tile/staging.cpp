#include "tile/staging.h"

#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What fragment loads need the rows of a tile to start at.
constexpr int kRowAlignment = 16;
/// The bytes of all banks together, and what a swizzled tile starts at.
constexpr int kLineBytes = 128;
constexpr int kSwizzleAlignment = 1024;

Node unwidened(const Node& operand) {
  return operand.is(Op::Cast) && size_of(operand[0].dtype()) < size_of(operand.dtype()) ? operand[0] : operand;
}

/// How many neighbours along `along`, up to `widest`, every load that depends on it can take as one aligned vector.
int widest_vector(const Node& value, const Node& along, int widest) {
  for (int width = widest; width > 1; width /= 2) {
    if (known_divisor(along[0]) % width != 0) continue;
    const Node piece = range(kMapRanges, simplify(along[0] / width));
    const Node lane = range(kMapRanges + 1, index(width));
    const auto is_vector = [&](const Node& access) {
      const Node offset = simplify(substitute(access[0][1], {{along, piece * width + lane}}));
      const Node stride = stride_of(offset, lane);
      return !depends_on(offset, lane) ||
             (stride && is_constant(stride, 1) && known_divisor(simplify(offset - lane)) % width == 0);
    };
    if (std::ranges::all_of(accesses_of(value), is_vector)) return width;
  }
  return 1;
}

/// Deals a tile's vectors to the threads, neighbours to neighbours.
Layout dealt(int rows, int columns, int vector, int threads) {
  while (vector > 1 && (columns % vector != 0 || rows * columns / vector % threads != 0)) vector /= 2;
  const int along = std::gcd(columns / vector, threads);
  const int across = threads / along;
  return {.slots = {{1, vector, 1}, {1, columns / vector / along, vector * along}, {0, rows / across, across}},
          .threads = {{1, along, vector}, {0, across, 1}}};
}

}  // namespace

DType storage_type(const Node& operand) {
  return unwidened(operand.is(Op::Where) && is_constant(operand[2], 0) ? operand[1] : operand).dtype();
}

Place corner(const Node& range, const Node& start, int size) {
  return {range, start, known_divisor(range[0]) % size == 0 ? Edge::Inside : Edge::Gated};
}

// NVIDIA's Vulkan driver gives a processor no more shared memory than one block may have, whatever the hardware has.
int resident_blocks(int registers, int shared_bytes, const Target& target) {
  constexpr int kRegisterFile = 65536;
  return std::max(std::min(kRegisterFile / registers, static_cast<int>(target.local_bytes / shared_bytes)), 1);
}

StagedOperand::StagedOperand(const Node& value, const Node& outer, const Node& k, const Target& target, Banking banking)
    : value_(value),
      outer_(outer),
      k_(k),
      dtype_(storage_type(value)),
      transposed_(contiguous_bytes(value, outer) > contiguous_bytes(value, k)),
      plain_(unwidened(value).is(Op::Load) && depends_on(unwidened(value)[0], k)),
      vector_(widest_vector(value, transposed_ ? outer : k, target.vector_bytes / size_of(dtype_))),
      swizzles_(banking == Banking::Swizzled && target.matrix_loads && (!transposed_ || is_half(dtype_))),
      alignment_(target.matrix_loads ? kSwizzleAlignment : kRowAlignment) {}

// Either way the eight rows of a fragment load hit every bank. A swizzle also keeps each line of a background copy
// whole.
Layout StagedOperand::layout(int rows, int columns) const {
  const int size = size_of(dtype_);
  const int swizzle = std::gcd(columns * size, kLineBytes);
  if (swizzles_ && swizzle > kRowAlignment) return panels(rows, columns, swizzle / size, swizzle);
  // Transposed words are read from four rows, eight from each.
  const int padding = transposed_ && size == 4 ? 2 * kRowAlignment : kRowAlignment;
  return row_major(rows, (static_cast<int>(round_up(std::int64_t{columns} * size, kRowAlignment)) + padding) / size);
}

int StagedOperand::bytes(int extent, int depth) const {
  const int elements = (transposed_ ? layout(depth, extent) : layout(extent, depth)).slot_count();
  return static_cast<int>(round_up(std::int64_t{elements} * size_of(dtype_), alignment_));
}

Node StagedOperand::make_tile(Builder& builder, int extent, int depth, const Node& ring) const {
  const auto [rows, columns] = transposed_ ? std::pair(depth, extent) : std::pair(extent, depth);
  return builder.shared(dtype_, rows, columns, layout(rows, columns), ring);
}

void StagedOperand::fill(Builder& builder, const Node& tile, int threads, const Places& batch, const Node& outer_start,
                         const Node& k_start) const {
  const auto& info = tile.as<TileInfo>();
  const auto [extent, depth] = transposed_ ? std::pair(info.columns, info.rows) : std::pair(info.rows, info.columns);
  builder.map(dealt(info.rows, info.columns, vector_, threads), [&](const Node& r, const Node& c) {
    const Place along_k = corner(k_, k_start, depth).moved(transposed_ ? r : c);
    const Places at = batch + Places{corner(outer_, outer_start, extent).moved(transposed_ ? c : r), along_k};
    // A gated load gives its zeros itself, and so stays a plain copy.
    if (plain_) return write(tile, r, c, place(unwidened(value_), at));
    return write(tile, r, c, cast(where(along_k.valid(), place(value_, at), constant(value_.dtype(), 0)), dtype_));
  });
}

}  // namespace pellucid::tile
