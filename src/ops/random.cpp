#include "ops/random.h"

#include <array>
#include <cmath>
#include <numbers>

#include "base/fail.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using Words = std::array<Node, 4>;

Node low_word(const Node& x) { return ir::cast(x, DType::UInt32); }
Node high_word(const Node& x) { return ir::cast(x >> 32, DType::UInt32); }
Node joined(const Node& high, const Node& low) {
  return ir::cast(high, DType::UInt64) << 32 | ir::cast(low, DType::UInt64);
}

Words philox(std::string_view op, const Node& state, const Nodes& shape) {
  check_shape(op, shape);
  const auto part = [&](int i) {
    return broadcast_to(op, reshape(slice_axis(state, 0, ir::index(i), ir::index(1)), {}), shape);
  };
  const Node position = ir::cast(reshape(iota({ir::product(shape)}, 0), shape), DType::UInt64);
  Words words{low_word(position), high_word(position), low_word(part(1)), high_word(part(1))};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const Node first = ir::cast(words[0], DType::UInt64) * 0xD2511F53U;
    const Node second = ir::cast(words[2], DType::UInt64) * 0xCD9E8D57U;
    words = {high_word(second) ^ words[1] ^ (low_word(part(0)) + round * 0x9E3779B9U), low_word(second),
             high_word(first) ^ words[3] ^ (high_word(part(0)) + round * 0xBB67AE85U), low_word(first)};
  }
  return words;
}

int precision_of(DType dtype) {
  switch (dtype) {
    case DType::BFloat16: return 8;
    case DType::Float16: return 11;
    case DType::Float32: return 24;
    default: return 53;
  }
}

/// A multiple of 2^-bits in [0, 1), of the widened type.
Node fraction(const Node& high, const Node& low, DType dtype, int bits) {
  const Node whole = bits > 32 ? ir::cast(joined(high, low) >> (64 - bits), DType::Int64)
                               : ir::cast(high >> (32 - bits), DType::Int32);
  return ir::cast(whole, widened(dtype)) * std::ldexp(1.0, -bits);
}

/// In (0, 1), so that its logarithm is finite and not 0.
Node open_fraction(const Node& high, const Node& low, DType dtype) {
  const int bits = precision_of(dtype) - 1;
  return fraction(high, low, dtype, bits) + std::ldexp(0.5, -bits);
}

void check_float(std::string_view op, DType dtype) {
  if (!is_float(dtype)) fail<TypeError>("{}: gives floats, not {}", op, name_of(dtype));
}

}  // namespace

Node advanced(const Node& state) { return state + ir::cast(iota(state.shape(), 0), DType::UInt64); }

Node uniform(const Node& state, const Nodes& shape, DType dtype) {
  check_float("uniform", dtype);
  const Words words = philox("uniform", state, shape);
  return convert(fraction(words[0], words[1], dtype, precision_of(dtype)), dtype);
}

Node normal(const Node& state, const Nodes& shape, DType dtype) {
  check_float("normal", dtype);
  const Words words = philox("normal", state, shape);
  const DType wide = widened(dtype);
  const Node radius = sqrt(log(open_fraction(words[0], words[1], wide)) * -2.0);
  const Node angle = fraction(words[2], words[3], wide, precision_of(wide)) * (2 * std::numbers::pi);
  // A Cast, not a Narrow: every kernel that recomputes the draw must see the same weights.
  return ir::cast(radius * cos(angle), dtype);
}

Node randint(const Node& state, std::int64_t low, std::int64_t high, const Nodes& shape, DType dtype) {
  if (!is_integer(dtype)) fail<TypeError>("randint: gives integers, not {}", name_of(dtype));
  if (low >= high) fail<ValueError>("randint: there is no integer in [{}, {})", low, high);
  if (!ir::Bounds{low, high - 1}.within(ir::bounds_of(dtype)) || (low < 0 && is_unsigned(dtype))) {
    fail<ValueError>("randint: [{}, {}) does not fit in {}", low, high, name_of(dtype));
  }
  const Words words = philox("randint", state, shape);
  const std::uint64_t span = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  return ir::cast(joined(words[0], words[1]) % span + low, dtype);
}

// The greatest of the logits plus Gumbel noise falls on each class with its softmax probability.
Node categorical(const Node& state, const Node& logits, int axis) {
  const Node wide = wide_float(logits);
  const Words words = philox("categorical", state, logits.shape());
  const Node noisy = wide - log(-log(open_fraction(words[0], words[1], wide.dtype())));
  return arg_extreme("categorical", Op::Max, noisy, axis, false);
}

}  // namespace pellucid::ops
