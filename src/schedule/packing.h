#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

/// Putting the operands of a product into memory in the order in which its kernel reads them.
namespace pellucid::schedule {

/// Call{"stored"}(x): x, which no kernel computes where it is used.
ir::Node stored(const ir::Node& x);
bool is_stored(const ir::Node& node);

/// Call{"laid_out"}(terms): the terms of a product whose operands are already as its kernel needs them.
ir::Node laid_out(const ir::Node& terms);
bool is_laid_out(const ir::Node& node);

/// The value of `x`, read from memory in which its last axis is contiguous. That is a copy only if the tensor below
/// its views lies otherwise.
ir::Node with_contiguous_rows(const ir::Node& x);

/// The value of `matrices`, which is [stack, columns, depth], read from a copy that a product summed in `sum` takes
/// without staging it. For a processor that copy holds panels as wide as its register tile, one after another.
ir::Node packed(const ir::Node& matrices, DType sum, const Target& target);

}  // namespace pellucid::schedule
