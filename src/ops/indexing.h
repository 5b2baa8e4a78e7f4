#pragma once

#include "ops/check.h"

namespace pellucid::ops {

/// One item of a NumPy index. Masks are not among them: their callers turn them into arrays of positions.
struct IndexItem {
  enum class Kind : std::uint8_t { Position, Range, Array, NewAxis, Ellipsis };

  Kind kind = Kind::Range;
  Node first;  ///< The position, the array, or the start of the range if it has one.
  Node stop;
  std::int64_t step = 1;
};

/// `x[items]`.
Node get_item(const Node& x, const std::vector<IndexItem>& items);

/// `x` after `x[items] = value`. The value has the type of `x`. Of several writes to one element, the last stays.
/// For an index with arrays, `combine` may be Add, Mul, Max or Min, which then applies every write to the old element.
Node set_item(const Node& x, const std::vector<IndexItem>& items, const Node& value, Op combine = Op::Store);

}  // namespace pellucid::ops
