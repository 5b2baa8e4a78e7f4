#pragma once

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// Fills in a new node's shape, bounds and ranges from those of its sources. It takes malformed nodes too, since
/// refusing them is the specs' job.
void derive_facts(Node::Data& node);

}  // namespace pellucid::ir
