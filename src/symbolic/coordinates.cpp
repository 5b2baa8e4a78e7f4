#include "symbolic/coordinates.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ir {

Node flatten(std::span<const Node> coordinates, std::span<const Node> extents) {
  Node offset = index(0);
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    offset = axis == 0 ? coordinates[0] : offset * extents[axis] + coordinates[axis];
  }
  return offset;
}

Nodes unflatten(const Node& offset, std::span<const Node> extents) {
  Nodes coordinates(extents.size());
  Node rest = offset;
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    coordinates[axis] = axis == 0 ? rest : rest % extents[axis];
    if (axis != 0) rest = rest / extents[axis];
  }
  return coordinates;
}

Nodes extents_of(const Nodes& ranges) {
  Nodes extents;
  for (const Node& range : ranges) extents.push_back(range[0]);
  return extents;
}

RangeSet bits_of(const Nodes& ranges) {
  RangeSet bits = 0;
  for (const Node& range : ranges) bits |= bit_of(range);
  return bits;
}

std::int64_t typical(const Node& extent) {
  constexpr std::int64_t kModerate = 512;
  if (extent.is(Op::Const)) return extent.number();
  Bindings values;
  for (const Node& symbol : find_all(extent, Op::Symbol)) {
    values[symbol.as<SymbolInfo>().name] = Scalar::of(std::clamp(kModerate, symbol.min(), symbol.max()));
  }
  const std::int64_t value = evaluate(extent, values).integer();
  return value > 0 ? value : std::clamp<std::int64_t>(extent.max(), 1, kModerate);
}

}  // namespace pellucid::ir
