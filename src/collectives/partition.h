#pragma once

#include <string>

#include "collectives/splits.h"
#include "pellucid/base/decision.h"

namespace pellucid::collectives {

/// The Symbol that counts the members of a group, from 0.
inline constexpr const char* kMemberSymbol = "_member";

/// How the input of each slot lies. Nothing stands for one that is elsewhere, and can be brought in any split.
using Given = std::vector<std::optional<Split>>;

struct Partition {
  Node outputs;  ///< What every member computes: its pieces of the outputs, from its pieces of the inputs.
  std::vector<Split> inputs;
  std::vector<Split> results;
  std::vector<Decision> decisions;  ///< One for each collective that was inserted.
};

/// Turns a graph over whole tensors into the graph of one member of a group. An op follows the split of its operands,
/// and gets a collective where it cannot. The result has no Copy, Shard or placed_like.
Partition partition(const Node& outputs, const Given& inputs, const std::vector<std::string>& members);

/// How each output will lie.
std::vector<Split> splits_of(const Node& outputs, const Given& inputs, int members);

}  // namespace pellucid::collectives
