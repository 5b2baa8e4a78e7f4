#pragma once

#include <vector>

#include "pellucid/ir/node.h"

namespace pellucid::schedule {

/// Another way to keep a computed tensor in memory. Its kernel writes it so at no cost, where a copy would be a pass.
struct Relayout {
  ir::Nodes views;  ///< Invertible views to store it through, in the order in which they apply.
  int unit = 1;     ///< What its rows are padded to a multiple of.

  /// What is stored of `x`.
  [[nodiscard]] ir::Node stored(const ir::Node& x) const;
  /// `x` again, as a view of that.
  [[nodiscard]] ir::Node restored(const ir::Node& x) const;
};

/// The ways that may suit a reader of `view`, which is a chain of views of `base`.
std::vector<Relayout> relayouts_for(const ir::Node& view, const ir::Node& base, int unit);

}  // namespace pellucid::schedule
