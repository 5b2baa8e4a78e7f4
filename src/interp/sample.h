#pragma once

#include <vector>

#include "pellucid/ir/scalar.h"

/// Rewrites of a tensor graph that prepare it for the bounded interpreter.
namespace pellucid::interp {

/// Replaces each Call by its definition, with the roundings spelled out that a schedule of the call may add.
ir::Node with_calls_opened(const ir::Node& root);

/// Some elements of a tensor: every combination of the coordinates that are picked on each axis.
struct Sample {
  ir::Node tensor;  ///< Computes those elements, and little else.
  std::vector<Ints> picks;
};

/// The whole tensor if evaluating it takes at most about `budget` multiply-adds. Otherwise as much as fits, starting
/// with the corners and with both sides of the first and the last edge of tiles whose extents are in `tiles`.
Sample sample_of(const ir::Node& tensor, const ir::Bindings& bindings, const Ints& tiles, double budget);

}  // namespace pellucid::interp
