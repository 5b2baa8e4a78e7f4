#pragma once

#include "pellucid/target/target.h"
#include "tile/builder.h"

/// How a block's own threads bring an operand of a subgroup-scope row into shared memory.
namespace pellucid::tile {

/// The type that an operand has before the kernel widens it, or pads it with zeros.
DType storage_type(const Node& operand);

/// Where a tile of `size` starts along a range, gated unless such tiles cover the range exactly.
Place corner(const Node& range, const Node& start, int size);

/// How many blocks that each take that many registers and bytes of shared memory run on one processor together.
int resident_blocks(int registers, int shared_bytes, const Target& target);

/// How a tile's rows are spread over the banks of shared memory.
enum class Banking : std::uint8_t {
  Padded,
  Swizzled,  ///< If the target's special load can read it. It takes less memory, and more registers for addresses.
};

/// An operand as a matrix of [outer, k].
class StagedOperand {
 public:
  StagedOperand(const Node& value, const Node& outer, const Node& k, const Target& target,
                Banking banking = Banking::Swizzled);

  /// Whether its elements lie side by side along `outer`. Its tiles are then [k, outer].
  [[nodiscard]] bool transposed() const { return transposed_; }
  /// Whether it is read as it is stored, in pieces of four bytes or more.
  [[nodiscard]] bool is_plain() const { return plain_ && vector_ * size_of(dtype_) >= 4; }
  /// How many neighbouring elements one load can take.
  [[nodiscard]] int vector() const { return vector_; }

  /// The bytes of one tile, up to where the next may start.
  [[nodiscard]] int bytes(int extent, int depth) const;
  [[nodiscard]] Node make_tile(Builder& builder, int extent, int depth, const Node& ring = {}) const;

  /// Fills a tile from that corner on. It holds zeros past the end of k.
  void fill(Builder& builder, const Node& tile, int threads, const Places& batch, const Node& outer_start,
            const Node& k_start) const;

 private:
  [[nodiscard]] Layout layout(int rows, int columns) const;

  Node value_;
  Node outer_;
  Node k_;
  DType dtype_;
  bool transposed_;
  bool plain_;
  int vector_;
  bool swizzles_;
  int alignment_;
};

}  // namespace pellucid::tile
