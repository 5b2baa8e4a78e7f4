#pragma once

#include "ops/check.h"

namespace pellucid::ops {

/// The int64 positions of a stable sort along an axis, where NaN is the greatest value.
Node argsort(std::string_view op, const Node& x, int axis, bool descending);

/// For each needle, how many elements of a sorted vector are below it, or with `or_equal` not above it. Both have one
/// type.
Node searchsorted(const Node& haystack, const Node& needles, bool or_equal);

}  // namespace pellucid::ops
