#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "pellucid/ir/graph.h"
#include "pellucid/ir/scalar.h"

namespace pellucid {

/// Expressions over symbols as one flat list of steps, so that a call evaluates them all with no lookup.
class Formulas {
 public:
  using Values = std::vector<ir::Scalar>;

  /// Symbol i is value i.
  explicit Formulas(const ir::Nodes& symbols = {});

  /// Returns where the caller puts the value of one more symbol.
  std::uint32_t add_symbol(const ir::Node& symbol);

  /// Returns where the expression will be among the values.
  std::uint32_t add(const ir::Node& expression);

  /// Room for the values, with the constants in place.
  [[nodiscard]] const Values& initial() const { return initial_; }
  /// Computes every value from those of the symbols. Throws ValueError if an index overflows.
  void evaluate(Values& values) const;

 private:
  struct Step {
    ir::Op op;
    DType type;
    DType operand;
    std::uint8_t count;
    std::uint32_t result;
    std::array<std::uint32_t, 3> sources;
  };

  ir::NodeMap<std::uint32_t> places_;
  Values initial_;
  std::vector<Step> steps_;
};

/// The symbol's value. Throws ValueError if it has none, or one that its SymbolInfo forbids.
ir::Scalar checked_value(const ir::Node& symbol, const ir::Bindings& bindings);

}  // namespace pellucid
