#include "collectives/stored.h"

#include "pellucid/ir/build.h"

namespace pellucid::collectives {

Nodes bound_shape(const Nodes& shape, const ir::Bindings& bindings) {
  Nodes bound = shape;
  for (Node& extent : bound) {
    if (!extent.is(Op::Const)) extent = ir::index(ir::evaluate(extent, bindings).integer());
  }
  return bound;
}

std::optional<Split> split_of(const Buffer& buffer, Device& group, const Nodes& shape, const ir::Bindings& bindings) {
  if (&buffer.device() != &group) return std::nullopt;
  const MultiBuffer& stored = pieces_of(buffer);
  if (stored.rounds() == 0) return Split{};
  const auto members = static_cast<int>(stored.pieces().size());
  // The same as reshaped(), in plain numbers, since every call asks it of every input.
  std::int64_t rounds = stored.rounds();
  for (int axis = 0; const Node& extent : bound_shape(shape, bindings)) {
    const Split split{axis++, rounds};
    if (extent.number() % (rounds * members) == 0)
      return divides(shape, split, members) ? std::optional(split) : std::nullopt;
    if (rounds % extent.number() != 0) break;
    rounds /= extent.number();
  }
  return std::nullopt;
}

}  // namespace pellucid::collectives
