#pragma once

#include "pellucid/ir/node.h"

namespace pellucid::lower {

/// Lists nested statements as a program's instructions. A value is computed where it is first needed, and is reused
/// until its scope ends or memory that it read may have changed.
ir::Nodes linearize(const ir::Node& body);

}  // namespace pellucid::lower
