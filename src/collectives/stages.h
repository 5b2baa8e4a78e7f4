#pragma once

#include <vector>

#include "collectives/operands.h"

namespace pellucid::collectives {

/// A collective, over the numbers of values.
struct Exchange {
  Node collective;
  int operand = 0;
  int result = 0;
};

/// A graph that a device compiles, and the collectives that start when it has been queued.
struct Stage {
  Node outputs;             ///< A Tuple, which may be empty.
  std::vector<int> inputs;  ///< The value of each slot.
  std::vector<int> donated;
  std::vector<int> results;  ///< The value of each output.
  std::vector<Exchange> exchanges;
  std::vector<int> expired;  ///< The values that nothing later needs.
};

struct Staging {
  std::vector<Stage> stages;
  int values = 0;  ///< The first ones are the graph's inputs, by slot.
  int inputs = 0;
  std::vector<int> outputs;
};

enum class Across : std::uint8_t {
  Devices,    ///< In as few stages as can be.
  Processes,  ///< In the order of their turns, each as soon as its operand is there.
};

/// Cuts a graph at one kind of collective. Work goes to the first stage that needs it, so whatever no collective waits
/// for runs while they do. What is cheaper to compute again than to keep is repeated in later stages.
Staging cut_into_stages(const Node& outputs, const std::vector<int>& donated, Across across);

}  // namespace pellucid::collectives
