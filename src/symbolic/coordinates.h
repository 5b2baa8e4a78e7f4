#pragma once

#include "pellucid/ir/node.h"

/// Between the coordinates of a row-major array and offsets in it. Nothing here simplifies its result.
namespace pellucid::ir {

Node flatten(std::span<const Node> coordinates, std::span<const Node> extents);

/// The first coordinate is not reduced modulo its extent, so an offset past the end stays past the end.
Nodes unflatten(const Node& offset, std::span<const Node> extents);

Nodes extents_of(const Nodes& ranges);

inline RangeSet bit_of(const Node& range) { return RangeSet{1} << range.number(); }
RangeSet bits_of(const Nodes& ranges);
inline bool depends_on(const Node& expression, const Node& range) { return (expression.ranges() & bit_of(range)) != 0; }

/// The size that plans are made for: an extent itself, or a moderate value of it if it is symbolic.
std::int64_t typical(const Node& extent);

}  // namespace pellucid::ir
