#pragma once

#include <optional>

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// A kernel of two products in a row, as the gradients of attention are. Each row meets each position of a stream in
/// some dot products, those give weights, and the weights mix the stream's values. No weight is ever stored.
struct Chain {
  /// `result` stands for the sum over `range` of owned(row) * streamed(position).
  struct Dot {
    Node range;
    Node owned;
    Node streamed;
    Node result;
  };
  /// `result` stands for the sum over the positions of weight(row, position) * value(position, width).
  struct Mix {
    Node weight;
    Node value;
    Node result;
  };

  Nodes batch;
  Node row;
  Node position;
  Node width;
  std::vector<Dot> dots;
  std::vector<Mix> mixes;
  Node group;

  /// Every weight of a row counts as 0 outside [first, limit). Neither falls as the rows go on.
  Node first;
  Node limit;

  /// The positions that any of `count` rows from `first_row` on sees, and those that all of them do.
  [[nodiscard]] std::pair<Node, Node> seen_by_any(const Places& places, const Node& first_row, int count) const;
  [[nodiscard]] std::pair<Node, Node> seen_by_all(const Places& places, const Node& first_row, int count) const;
  [[nodiscard]] Node masked(const Node& weight, const Places& places, const Node& at_row, const Node& at) const;
  [[nodiscard]] std::string name() const;
};

/// The widest rows for which two mixes fit in one kernel's registers.
inline constexpr std::int64_t kMaxSharedWidth = 128;

/// Tiles such a kernel, whose last two ranges are the row and the width.
Tiled chain(const Node& kernel, const Target& target, const Planner& planner);

/// The programs of the family. The first gives nothing if the copy engine cannot reach an operand.
std::optional<Tiled> chain_on_unit(const Chain& chain, const MatrixRow& row, const Target& target,
                                   const Planner& planner);
/// Gives nothing unless every operand is stored in the row's type, and a plan fits the target.
std::optional<Tiled> chain_on_subgroups(const Chain& chain, const MatrixRow& row, const Target& target,
                                        const Planner& planner);
Tiled chain_in_lanes(const Chain& chain, const Target& target, const Planner& planner);

}  // namespace pellucid::tile
