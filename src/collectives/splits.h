#pragma once

#include <optional>
#include <vector>

#include "collectives/operands.h"

/// How a tensor lies on the members of a group, and what each op makes of that.
namespace pellucid::collectives {

/// Each member has the whole tensor, or a piece. For pieces, the axis is seen as [rounds, members, block], and a member
/// has its own block of each round. More than one round comes of a reshape that joins the axis to an earlier one.
struct Split {
  int axis = -1;
  std::int64_t rounds = 1;

  [[nodiscard]] bool is_whole() const { return axis < 0; }
  bool operator==(const Split&) const = default;
};

/// A way to compute a node in which each member reads only its own pieces.
struct Way {
  Split result;
  std::vector<Split> operands;
  std::optional<Op> combine;  ///< Each member has a whole partial result, and this op combines them.
};

/// The way that gives the result that split, if the op has one. Every op can be computed whole.
std::optional<Way> way_to(const Node& node, Split result, int members);

/// The way that takes one operand as it is split, if the op has one.
std::optional<Way> way_from(const Node& node, std::size_t operand, Split given, int members);

/// Whether the axis divides into equal blocks, for all values of its symbols.
bool divides(const Nodes& shape, Split split, int members);

/// The split of `to` that gives each member the same elements in row-major order, if there is one.
std::optional<Split> reshaped(const Nodes& from, Split split, const Nodes& to, int members);

/// The shape of one member's piece.
Nodes piece_shape(const Nodes& shape, Split split, int members);

/// The rounds in which the elements, in row-major order, are dealt out: see MultiBuffer.
Node rounds_of(const Nodes& shape, Split split);

}  // namespace pellucid::collectives
