#pragma once

#include <span>
#include <string>
#include <vector>

#include "pellucid/ir/program.h"

/// Proofs that accesses stay inside their buffers, for every value of the symbols and without running anything.
namespace pellucid::ir {

/// An access that is not proved to be inside its buffer.
struct AccessDoubt {
  enum class Kind : std::uint8_t {
    Unproved,
    Wrong,  ///< Some values of the symbols, ranges and launch indices reach it and put it outside.
  };

  Kind kind = Kind::Unproved;
  Node access;
  std::string message;
};

/// Tries each access from the bounds of its offset, narrowed by its gate, by the conditions around it, and by
/// `assumptions`, which are bools over symbols. An access that is never reached is inside. Empty if all are proved.
std::vector<AccessDoubt> doubtful_accesses(const Program& program, std::span<const Node> assumptions = {});
/// The same for the loads and stores under a node of the kernel stage.
std::vector<AccessDoubt> doubtful_accesses(const Node& kernel, std::span<const Node> assumptions = {});

}  // namespace pellucid::ir
