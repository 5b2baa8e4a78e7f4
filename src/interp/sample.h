#pragma once

#include <utility>
#include <vector>

#include "pellucid/ir/scalar.h"

/// Rewrites of a tensor graph that prepare it for the bounded interpreter.
namespace pellucid::interp {

/// Replaces each Call by its definition, with the roundings spelled out that a schedule of the call may add.
ir::Node with_calls_opened(const ir::Node& root);

/// Some elements of a tensor: every combination of the coordinates that are picked on each axis.
struct Part {
  Ints extents;             ///< Of the whole.
  std::vector<Ints> picks;  ///< Empty for an axis that is taken whole.

  [[nodiscard]] std::int64_t size() const;
  /// Where each element lies in the whole, in row-major order.
  [[nodiscard]] Ints positions() const;
  auto operator<=>(const Part&) const = default;
};

struct Sample {
  Part part;
  ir::Node tensor;  ///< Computes that part, and little else.
  /// For each Param of `tensor` by slot, the slot of the given graph's Param that it is a part of, and which part.
  std::vector<std::pair<int, Part>> inputs;
  double cost = 0;  ///< Of evaluating it, in multiply-adds.
};

/// The whole tensor if evaluating it takes at most about `budget` multiply-adds. Otherwise as much as fits, starting
/// with the corners and with both sides of the first and the last edge of tiles whose extents are in `tiles`.
Sample sample_of(const ir::Node& tensor, const ir::Bindings& bindings, const Ints& tiles, double budget);

}  // namespace pellucid::interp
