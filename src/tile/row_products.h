#pragma once

#include <optional>

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

/// Products on a unit of subgroup scope in which each subgroup owns whole rows, so that the results of one can become
/// the weights of the next, as in attention and its gradients.
namespace pellucid::tile {

/// The row that such products of 16-bit floats use, if the target has one.
std::optional<MatrixRow> row_for_weights(DType stored, const Target& target);

/// A range's largest extent, rounded up so that whole fragments cover it along n and along k.
int in_whole_fragments(const Node& range, const MatrixRow& row);

/// What a kernel of such products takes under a plan.
struct RowNeeds {
  std::int64_t staged_bytes = 0;
  int narrowest = 0;  ///< The fewest columns of an operand that is staged.
  int sums = 0;       ///< The columns of all its accumulators.
  int unpacks = 0;
  int weights = 0;          ///< Tiles of them.
  int other_registers = 0;  ///< Of a thread: fragments of the operands, and addresses.
};

struct RowProblem {
  Nodes batch;
  Node rows;
  int width = 0;
  bool copied = false;  ///< What is streamed reaches shared memory in the background.
  std::function<RowNeeds(const Plan&)> needs;
};

/// Every plan that fits, best first.
Plans plans_for_rows(const RowProblem& problem, const MatrixRow& row, const Target& target);

/// A tile as an operand, which is [k, outer] if it is transposed.
struct Factor {
  Node tile;
  bool transposed = false;
};

class RowProducts {
 public:
  /// An accumulator, and the register tile that has its values once it is unpacked. They differ for an opaque row.
  struct Sums {
    Node accumulator;
    Node values;
  };

  RowProducts(Builder& builder, const MatrixRow& row, const Plan& plan) : builder_(builder), row_(row), plan_(plan) {}

  [[nodiscard]] Layout layout(int columns) const;
  Sums sums(int columns);
  void set_product(const Sums& sums, const Factor& a, const Factor& b) { multiply(sums, a, b, false); }
  void add_product(const Sums& sums, const Factor& a, const Factor& b) { multiply(sums, a, b, true); }
  void unpack(const Sums& sums);
  /// A register tile of weights as an `a`. An opaque row gets a copy of it in shared memory.
  Factor as_factor(const Node& weights);

 private:
  void multiply(const Sums& sums, const Factor& a, const Factor& b, bool adds);

  Builder& builder_;
  const MatrixRow& row_;
  const Plan& plan_;
};

}  // namespace pellucid::tile
