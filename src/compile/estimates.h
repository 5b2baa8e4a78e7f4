#pragma once

#include "pellucid/ir/node.h"

namespace pellucid {

/// The arithmetic operations of a kernel, as an index expression.
ir::Node count_operations(const ir::Node& kernel);

/// The fewest bytes that a kernel moves: each element that it needs, once.
ir::Node count_bytes(const ir::Node& kernel);

}  // namespace pellucid
