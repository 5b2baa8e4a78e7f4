#pragma once

#include "ops/check.h"

/// Random numbers as pure functions of a state: two uint64s, the seed and the number of the draw. Element i of a draw
/// comes from Philox 4x32-10 with the seed as its key and (i, draw) as its counter.
namespace pellucid::ops {

/// The state of the next draw.
Node advanced(const Node& state);

Node uniform(const Node& state, const Nodes& shape, DType dtype);
Node normal(const Node& state, const Nodes& shape, DType dtype);
Node randint(const Node& state, std::int64_t low, std::int64_t high, const Nodes& shape, DType dtype);
Node categorical(const Node& state, const Node& logits, int axis);

}  // namespace pellucid::ops
