#include "ops/sort.h"

#include <bit>
#include <limits>

#include "base/fail.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/promotion.h"

namespace pellucid::ops {
namespace {

/// Integers in the order of the elements. Both zeros have one key, and so have all NaNs.
Node keys_of(const Node& x) {
  if (!is_float(x.dtype())) return x.dtype() == DType::Bool ? ir::cast(x, DType::UInt8) : x;
  const Node bits = bits_of(x);
  const double infinity = std::numeric_limits<double>::infinity();
  const Node ordered = ir::where(ir::lt(bits, 0), like(bits, -infinity) - bits, bits);
  return ir::where(isnan(widen(x)), like(bits, infinity), ordered);
}

}  // namespace

Node argsort(std::string_view op, const Node& x, int axis, bool descending) {
  axis = normal_axis(op, axis, x.rank());
  const Node keys = move_axis(keys_of(x), axis, -1);
  return move_axis(Node(Op::Sort, DType::Int64, {descending ? invert(keys) : keys}), -1, axis);
}

Node searchsorted(const Node& haystack, const Node& needles, bool or_equal) {
  const std::string_view op = "searchsorted";
  if (haystack.rank() != 1) fail<ValueError>("{}: the haystack {} is not a vector", op, describe(haystack.shape()));
  const Node keys = keys_of(haystack);
  const Node wanted = keys_of(needles);
  const Node length = convert(haystack.shape()[0], DType::Int64);
  // A binary search that settles one bit of the answer at each step.
  Node count = broadcast_to(op, like(length, 0), needles.shape());
  for (std::uint64_t step = std::bit_floor<std::uint64_t>(haystack.shape()[0].max()); step != 0; step /= 2) {
    const Node further = count + step;
    const Node probe = take(op, keys, ir::minimum(further, length) - 1, 0);
    count = ir::where(ir::le(further, length) & ir::binary(or_equal ? Op::Le : Op::Lt, probe, wanted), further, count);
  }
  return count;
}

}  // namespace pellucid::ops
