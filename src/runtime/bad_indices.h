#pragma once

#include "pellucid/compile/compile.h"
#include "pellucid/ir/graph.h"

/// What an index that is out of range can do to the tensors of a call.
namespace pellucid {

inline constexpr int kNoInput = -1;
inline constexpr int kWholeCall = -2;

/// For each tensor, whose bad indices can reach it: those of the one input that it is computed from, if it takes no
/// index itself. So a failed call spares what it merely advances, such as the random state that all callers share.
ir::NodeMap<int> error_sources(const ir::Node& outputs);

/// Whether the plan computes new floats over the whole of an input, as an optimizer does.
bool replaces_state(const Compiled& plan, const ir::Node& outputs);

}  // namespace pellucid
