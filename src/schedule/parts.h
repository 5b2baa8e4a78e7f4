#pragma once

#include <optional>

#include "pellucid/ir/graph.h"

namespace pellucid::schedule {

/// A view of a concatenation, as the concatenation of views that it equals.
struct Parts {
  int axis = 0;
  ir::Nodes views;
  ir::Nodes joins;  ///< The Concats that they were found in.
};

/// Nothing unless `x` is such a view, with parts of fixed extents. Parts that are joined along that axis are taken
/// apart.
std::optional<Parts> parts_of(const ir::Node& x);

}  // namespace pellucid::schedule
