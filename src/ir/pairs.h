#pragma once

#include <array>
#include <optional>

#include "pellucid/ir/build.h"

/// Two int16 values in one int32. Their products are written in plain arithmetic, so that every pass knows what they
/// mean, and a renderer whose target has one instruction for them finds them again.
namespace pellucid::ir {

/// Keeps 16 bits of each of two int32 values.
inline Node pair_of(const Node& low, const Node& high) { return (low & 0xffff) | (high << 16); }

/// sum + a.low * b.low + a.high * b.high
inline Node add_pair_products(const Node& a, const Node& b, const Node& sum) {
  return fma((a << 16) >> 16, (b << 16) >> 16, fma(a >> 16, b >> 16, sum));
}

/// The a, b and sum of such a node, also once it works on vectors. Then a or b may be a scalar, which all lanes share.
inline std::optional<std::array<Node, 3>> find_pair_products(const Node& node) {
  if (!node.is(Op::Fma) || node.dtype() != DType::Int32 || !node[2].is(Op::Fma)) return std::nullopt;
  const auto shared = [](const Node& x) {
    for (const Node& lane : x.sources()) {
      if (!x.is(Op::Vector) || lane != x[0]) return x;
    }
    return x.is(Op::Vector) ? x[0] : x;
  };
  const auto shifted = [&](const Node& x, Op op) {
    const Node shift = x ? shared(x) : x;
    return shift && shift.is(op) && is_constant(shared(shift[1]), 16) ? shift[0] : Node();
  };
  std::array<Node, 3> found{Node(), Node(), node[2][2]};
  for (const std::size_t i : {0, 1}) {
    found.at(i) = shifted(node[2][i], Op::Shr);
    if (!found.at(i) || found.at(i) != shifted(shifted(node[i], Op::Shr), Op::Shl)) return std::nullopt;
  }
  return found;
}

}  // namespace pellucid::ir
