#pragma once

#include "tile/contraction.h"

/// How the blocked form of a contraction reads its operands, and how large its blocks are.
namespace pellucid::tile {

/// Terms that are summed from zero before they join the rest. One chain over all of k rounds several times worse.
inline constexpr int kChain = 256;

/// Rows of `a` that are staged at once: a multiple of a vector, and of the height of every tile that stages them.
inline constexpr int kStrip = 48;

/// How `a` is read.
struct RowAccess {
  bool in_place = false;
  /// Where its address is linear in k only piece by piece, as a convolution's windows are: the terms in a piece.
  int piece = 0;

  /// The terms in one chain of sums: whole pieces.
  [[nodiscard]] int chain() const { return piece == 0 ? kChain : std::max(kChain / piece, 1) * piece; }
};
RowAccess row_access(const Contraction& product);

/// The width of the panels that `operand` is packed in along `side`, or 0.
int packed_width(const Node& operand, const Node& side, const Node& k);

/// Whether a register tile of that width can read `b` where it lies, its last columns too.
bool columns_in_place(const Contraction& product, int width);

/// The width that a matrix of that many columns is best packed in, or 0 if the target's products take no panels.
int panel_width(std::int64_t columns, DType sum, const Target& target);

/// How many rows each block takes of `extent`.
Node rows_in_block(const Node& extent, const Plan& plan, const RowAccess& a);

/// The height of a second register tile for the last rows of a block, or 0 if that is not worth its code.
int short_height(const Contraction& product, const Plan& plan);

Plan plan_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
