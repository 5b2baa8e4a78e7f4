#pragma once

#include <array>
#include <vector>

#include "pellucid/ir/graph.h"
#include "pellucid/ir/scalar.h"

namespace pellucid {

/// Arithmetic over constants and symbols as a flat list, for what a replay computes on the host at every call.
class ScalarProgram {
 public:
  using Registers = std::vector<ir::Scalar>;

  /// The register that will hold the expression's value. The caller sets those of symbols.
  int add(const ir::Node& expression);

  [[nodiscard]] const Registers& initial_registers() const { return initial_; }
  void run(Registers& registers) const;

 private:
  struct Step {
    ir::Op op;
    DType result;
    DType operand;
    std::size_t count;
    std::array<int, 3> sources;
    int target;
  };

  ir::NodeMap<int> registers_;
  Registers initial_;
  std::vector<Step> steps_;
};

}  // namespace pellucid
