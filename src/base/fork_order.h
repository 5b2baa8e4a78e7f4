#pragma once

namespace pellucid {

/// Priorities for the constructor functions that call pthread_atfork. A fork runs the last handler first, and so takes
/// the locks in the order in which any thread may: that of the cells, then the brief ones, then those of the nodes.
inline constexpr int kForkOrderOfNodes = 101;
inline constexpr int kForkOrderOfMutexes = 102;
inline constexpr int kForkOrderOfCells = 103;

}  // namespace pellucid
