#pragma once

#include <cstdint>
#include <string>

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// One kernel at the last stage: what every thread of every block runs.
///
/// Each instruction's sources come earlier in the list, in its own scope or one around it. A node may be listed
/// more than once, in another scope or after a store, and a source means its latest listing that is still in
/// scope. Range opens a loop that End closes, and If a branch that Else and EndIf close. Params, Views and the
/// size of a Launch are described by the host: their sources are not listed, and may be of type index.
struct Program {
  std::string name;
  Nodes instructions;

  Nodes buffers;  ///< The Params, by slot.
  Nodes scalars;  ///< The Symbols, each passed as 8 bytes: an int64, or a double for a float of any width.
  Nodes views;    ///< The Views, each passed as a tensor map that the host builds.

  Node blocks;  ///< An index expression over symbols. Nothing runs when it is 0.
  int threads = 1;
  int cluster = 1;
  std::int64_t local_bytes = 0;  ///< The Local memory of a block, which starts at a multiple of 1024.
};

}  // namespace pellucid::ir
