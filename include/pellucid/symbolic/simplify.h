#pragma once

#include "pellucid/rewrite/rewrite.h"

namespace pellucid::ir {

/// Constant folding, exact identities, and index arithmetic by its bounds.
const RuleSet& simplify_rules();

/// Brings index expressions to a normal form: two extents are equal for all values of their symbols if their
/// simplified nodes are the same node.
inline Node simplify(const Node& root) { return rewrite(root, simplify_rules()); }

/// Whether a bool is true for every value of its symbols and ranges. False means that it is not known.
bool provable(const Node& condition);

/// The simplified product of index expressions.
Node product(const Nodes& extents);

/// The conditions that a bool is the And of.
Nodes conjuncts_of(const Node& condition);

}  // namespace pellucid::ir
