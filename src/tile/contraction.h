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

/// Tiles a contraction with the best row of the target's matrix table that can take its operands.
Tiled contract(Contraction product, const Target& target, const Planner& planner);

/// The two programs of the family. The second is for blocks of one thread.
Tiled contract_resident(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner);
Tiled contract_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner);

/// The product on a row of thread scope: adds a(row, k) * b(k, column) to a register tile for each k below `depth`.
void multiply_in_registers(Builder& builder, const Node& accumulator, const ir::Operand& depth, const MapBody& a,
                           const MapBody& b);

}  // namespace pellucid::tile
