#pragma once

#include <vector>

#include "interp/bounded.h"
#include "pellucid/interp/interp.h"

/// What the reductions mean, at every stage that has them.
namespace pellucid::interp {

/// A running Reduce or Scan. Float sums and products are kept in float64.
class Accumulator {
 public:
  Accumulator(ir::Op op, DType dtype, Mode mode);

  void add(const Value& term);
  /// In strict mode, rounded to the type. In bounded mode, a float64 with its radius.
  [[nodiscard]] Value result() const;

 private:
  Operation operation_;
  Mode mode_;
  std::int64_t terms_ = 0;
  Value value_;
  Sum sum_;
  PartialProducts partials_;
};

/// The position of each rank in a stable ascending sort of integer keys.
std::vector<Value> sorted_positions(DType dtype, const std::vector<Value>& keys);

/// The float64 sum of softmax(score) * value, with its radius, for an Attend. `terms` holds each score and then its
/// value.
Value attend(const ir::Node& node, const std::vector<Value>& terms);

}  // namespace pellucid::interp
