#pragma once

#include <optional>

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// A kernel as a stack of matrix products: `group` with `result` standing for the sum over k of a(m, k) * b(n, k).
struct Contraction {
  Nodes batch;
  Node m;
  Node n;
  Node k;
  Node a;
  Node b;
  Node result;
  Node group;

  [[nodiscard]] std::string name() const;
};

/// Whether a product with that many rows and columns reuses its operands enough to be worth tiles.
bool worth_tiling(DType accumulator, const Node& rows, const Node& columns);

/// Recognises a sum of products among the ranges `kept`. `group` is what the kernel does with it.
std::optional<Contraction> find_contraction(const Node& reduce, const Nodes& kept, const Node& group = ir::tuple({}));

/// Tiles a contraction with the best row of the target's matrix table that can take its operands. Gives nothing for
/// a type that no row takes.
std::optional<Tiled> contract(Contraction product, const Target& target, const Planner& planner);

/// The tiles that a plan cuts a stack of products into. Those of a cluster lie one above the other, and count as one.
struct TileGrid {
  struct Position {
    Places batch;
    Node row;  ///< Of the tile's corner.
    Node column;
  };

  TileGrid(const Contraction& product, const Plan& plan);
  /// Where the block with that rank in its cluster finds a unit. Each matrix is walked in bands of tile rows, and each
  /// band column by column.
  [[nodiscard]] Position locate(const Node& unit, const Node& rank) const;

  Nodes batch;
  Plan plan;
  Node rows;
  Node columns;
  Node units;
};

/// The program for a row of subgroup scope, or nothing if no tile of that row fits the target.
std::optional<Tiled> contract_on_subgroups(const Contraction& product, const MatrixRow& row, const Target& target,
                                           const Planner& planner);

/// The program for a row of group scope.
Tiled contract_resident(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner);

/// The programs for a row of thread scope. The second is for blocks of one thread.
Tiled contract_on_threads(const Contraction& product, const MatrixRow& row, const Target& target,
                          const Planner& planner);
Tiled contract_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner);

/// The product on a row of thread scope: adds a(row, k) * b(k, column) to a register tile for each k below `depth`.
void multiply_in_registers(Builder& builder, const Node& accumulator, const ir::Operand& depth, const MapBody& a,
                           const MapBody& b);

}  // namespace pellucid::tile
