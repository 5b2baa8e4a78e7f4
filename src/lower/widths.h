#pragma once

#include "pellucid/ir/node.h"
#include "pellucid/target/target.h"

namespace pellucid::lower {

/// Gives every index the narrowest integer type that its bounds allow and that the target gains from.
ir::Node choose_widths(const ir::Node& body, const Target& target);

/// Whether the host describes this node, so that its sources are no part of the program.
bool is_described_by_host(const ir::Node& node);

}  // namespace pellucid::lower
