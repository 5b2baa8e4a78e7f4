#pragma once

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// Fills in a new node's shape, bounds and ranges from those of its sources. It takes malformed nodes too, since
/// refusing them is the specs' job.
void derive_facts(Node::Data& node);

/// Whether the node is a well-formed constant: a scalar that holds a value of its type.
bool is_literal(const Node& node);

}  // namespace pellucid::ir
