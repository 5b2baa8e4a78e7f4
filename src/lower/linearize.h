#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

namespace pellucid::lower {

/// Lists nested statements as a program's instructions. A value is computed where it is first needed, and is reused
/// until its scope ends or memory that it read may have changed.
///
/// For a processor, a division of integers comes before the loops that do not change it. A C compiler leaves it inside,
/// since it cannot tell that the divisor is not zero.
ir::Nodes linearize(const ir::Node& body, const Target& target);

}  // namespace pellucid::lower
