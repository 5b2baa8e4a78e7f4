#pragma once

#include "ops/check.h"

namespace pellucid::ops {

/// The primitive: `x` is not a 16-bit float, and the reduced axes keep extent 1.
Node reduce(Op op, const Node& x, Ints axes);
/// The mean of wide floats. The reduced axes keep extent 1.
Node average(const Node& x, const Ints& axes);

/// What a caller asked to be reduced.
struct Over {
  AxisList axes;
  bool keepdims = false;
};

/// A sum or a product.
Node accumulate(std::string_view name, Op op, const Node& x, const Over& over, std::optional<DType> dtype);
/// A maximum or a minimum.
Node extreme(std::string_view name, Op op, const Node& x, const Over& over);
/// Whether any (Max) or all (Min) elements are not zero.
Node quantify(std::string_view name, Op op, const Node& x, const Over& over);
Node mean(const Node& x, const Over& over);
Node variance(const Node& x, const Over& over, double correction);
Node deviation(const Node& x, const Over& over, double correction);
Node logsumexp(const Node& x, const Over& over);
/// The first position of the maximum or minimum, or of a NaN.
Node arg_extreme(std::string_view name, Op op, const Node& x, std::optional<int> axis, bool keepdims);
/// A running sum or product.
Node cumulative(std::string_view name, Op op, const Node& x, std::optional<int> axis, std::optional<DType> dtype,
                bool include_initial);

}  // namespace pellucid::ops
