#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/check.h"

namespace pellucid {

/// How the arguments and results of a captured function map to its graph: all that a caller needs who does without the
/// replay. Shapes and conditions are over the symbols in the arguments.
struct CallForm {
  struct Argument {
    int position = 0;
    ir::Node stand_in;  ///< A Param for a tensor. Otherwise a symbol, its cast, or a constant.
  };
  /// A result, or what the function leaves in a tensor that it writes.
  struct Output {
    int output = -1;  ///< Of the graph, or -1 for a number.
    bool written = false;
    int argument = -1;  ///< That is written, or -1 for a captured tensor.
  };

  ir::Node graph;  ///< As it was captured, with the work on constants still in it.
  std::vector<Argument> arguments;
  std::vector<int> slots;  ///< For each Param of the graph, its argument, or -1 for a tensor that is not one.
  std::vector<Output> outputs;
  std::map<std::string, ir::Node> hoisted;           ///< What the graph's own float symbols stand for.
  std::map<std::string, ir::Node> captured_numbers;  ///< The present value of each one's symbol.
  std::vector<ops::Assumption> assumptions;
  bool precomputes = false;  ///< The replay does the work on captured tensors once.
};

}  // namespace pellucid
