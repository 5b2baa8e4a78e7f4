#pragma once

#include <cstdint>
#include <vector>

namespace pellucid {

using Ints = std::vector<std::int64_t>;

/// One digit of a mixed-radix number. Its value, below `extent`, times `place` is added to coordinate `axis`.
struct Digit {
  static constexpr int kReplicated = -1;  ///< As an axis: every value of the digit holds the same element.

  int axis = 0;
  int extent = 1;
  int place = 1;

  bool operator==(const Digit&) const = default;
};

/// Says which element of a tile lies where. Digits are listed least significant first.
///
/// In registers, a thread's number is split into `threads` and the number of one of its registers into
/// `slots`. In memory there are no thread digits, and `slots` splits the address, counted in elements. A digit
/// of a memory layout may reach past the tile's shape, which pads it.
struct Layout {
  std::vector<Digit> slots;
  std::vector<Digit> threads;
  /// In memory: 0, or the bytes of a row (32, 64 or 128) whose 16-byte chunks are XORed with bits 7 and up of the
  /// address.
  int swizzle = 0;

  bool operator==(const Layout&) const = default;

  [[nodiscard]] int slot_count() const;
  [[nodiscard]] int thread_count() const;

  /// How many coordinates the layout covers along `axis`.
  [[nodiscard]] int extent(int axis) const;

  /// How many neighbouring slots hold neighbouring elements, and along which axis.
  [[nodiscard]] int vector_width() const;
  [[nodiscard]] int vector_axis() const;

  /// The coordinate along `axis` of what `thread` holds in `slot`.
  [[nodiscard]] int coordinate(int axis, int slot, int thread) const;

  /// The slot, or the address before swizzling, that holds the element at `coordinates`.
  [[nodiscard]] int slot_of(const Ints& coordinates) const;

  /// The layout of a reduction's result: `axis` has extent one, and the threads that spanned it hold copies.
  [[nodiscard]] Layout reduced(int axis) const;

  /// The same threads with only the slots whose coordinate along `axis` is below `extent`.
  [[nodiscard]] Layout sliced(int axis, int extent) const;
};

/// Rows one after another, `pitch` elements apart.
Layout row_major(int rows, int pitch);

/// Panels of `width` columns one after another, each of them row-major.
Layout panels(int rows, int columns, int width, int swizzle = 0);

/// Where the byte at `offset` of a tile really lies, for a tile that starts at a multiple of 1024.
constexpr std::int64_t swizzled(std::int64_t offset, int swizzle) {
  return swizzle == 0 ? offset : offset ^ ((offset >> 7) % (swizzle / 16) << 4);
}

}  // namespace pellucid
