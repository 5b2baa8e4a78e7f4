#pragma once

#include <vector>

#include "spec/inequalities.h"

namespace pellucid::ir {

/// A value for each unknown.
using Point = std::vector<std::int64_t>;

/// Nothing if it overflows.
std::optional<Wide> value_at(const Polynomial& polynomial, const Point& point);

/// Seeded points at which `given` and the definitions of the `wanted` unknowns hold. Many lie on an edge.
std::vector<Point> sample_points(const std::vector<Unknown>& unknowns, const std::vector<bool>& wanted,
                                 const Facts& given);

}  // namespace pellucid::ir
