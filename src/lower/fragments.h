#pragma once

#include <functional>
#include <map>

#include "lower/lanes.h"
#include "pellucid/target/tables.h"

namespace pellucid::lower {

/// Lowers the statements that use a matrix row of subgroup scope.
class Fragments {
 public:
  /// Finds the row of each accumulator among the products of `body`.
  Fragments(const Node& body, const Context& context);

  /// Whether `node` is an Mma of subgroup scope, an Unpack, or a Map that fills a tile of fragments.
  [[nodiscard]] bool takes(const Node& node) const;

  /// An Mma's instructions are spread out by `between`, statements that may run at any time during it.
  Node lower(const Node& node, Nodes between = {});

  /// A For that `lower_loop` lowers. Where it does nothing with an accumulator but add one product a round, the last
  /// instructions of each round are left to the next. The unit then has work while that round's first loads run.
  Node around(const Node& loop, const std::function<Node()>& lower_loop);

 private:
  struct Accumulator {
    const MatrixRow* row = nullptr;
    Layout layout;
    int height = 0;  ///< Of one subgroup's block, in fragments.
    int width = 0;
    Nodes fragments;  ///< Row by row: Fragments, or addresses in the tile's Register.
  };

  /// One operand of an Mma, as a subgroup sees it.
  struct Side {
    MatrixOperand operand;
    Node tile;
    bool transposed;
    int size;  ///< The m or n of a fragment.
    int count;
    Node first;  ///< The subgroup's first row of a, or column of b.
  };

  /// What a loop needs on each side, if it leaves part of a product to its next round.
  struct Deferred {
    Nodes before;
    Nodes after;
  };

  [[nodiscard]] bool may_defer(const Node& product, const Node& body) const;
  [[nodiscard]] const Accumulator& of(const Node& tile) const { return accumulators_.at(tile.as<ir::TileInfo>().id); }
  Node fragment(DType dtype, ir::FragmentUse use, int rows, int columns);
  [[nodiscard]] Node fill(const Accumulator& sums, const Node& value) const;
  Node multiply(const Node& node, const Nodes& between);
  /// Adds the loads of the fragments at `k` to `steps`, and returns where they are.
  Nodes load(const MatrixRow& row, const Side& side, int k, Nodes& steps);
  Node gather(const Node& node);
  Node unpack(const Node& node);

  const Context& context_;
  std::map<int, Accumulator> accumulators_;
  ir::NodeMap<Deferred> deferred_;  ///< By Mma.
  int next_id_ = 0;
};

}  // namespace pellucid::lower
