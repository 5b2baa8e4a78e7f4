#include "pellucid/symbolic/simplify.h"

#include <algorithm>
#include <array>

#include "base/lasting.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/scalar.h"
#include "symbolic/index_rules.h"

namespace pellucid::ir {
namespace {

Node fold(const Node& node) {
  std::array<Scalar, 3> values{};
  for (std::size_t i = 0; i < node.size(); ++i) {
    if (!node[i].is(Op::Const)) return keep;
    values.at(i) = scalar_of(node[i]);
  }
  const DType operand = node.sources().back().dtype();
  // A constant cannot hold the payload of a NaN, and Narrow need not round.
  if (node.is(Op::Narrow) || (node.is(Op::Bitcast) && is_float(node.dtype()))) return keep;
  return constant(node.dtype(), compute(node.op(), node.dtype(), operand, {values.data(), node.size()}));
}

/// Whether every value of `x` survives a cast to `dtype`.
bool survives(const Node& x, DType dtype) {
  if (is_float(x.dtype())) return is_float(dtype) && size_of(dtype) > size_of(x.dtype());
  if (!is_integer(dtype) || (x.dtype() == DType::UInt64 && x.min() < 0)) return false;
  return x.bounds().within(bounds_of(dtype)) && (is_signed(dtype) || x.min() >= 0);
}

std::vector<Rule> general_rules() {
  const std::vector<DType> integers{DType::Int8,  DType::Int16,  DType::Int32,  DType::Int64,
                                    DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
  const Pattern x = Pattern::variable(0);
  const Pattern y = Pattern::variable(1);
  const Pattern z = Pattern::variable(2);
  const Pattern flag = x.of({DType::Bool});
  const Pattern truth = Pattern(Op::Const).of({DType::Bool}).bound_to(3);
  const auto just_x = [=](const Match& m) { return m[x]; };
  std::vector<Op> arithmetic;
  for (int op = 0; op < kOpCount; ++op) {
    if (is_arithmetic(static_cast<Op>(op))) arithmetic.push_back(static_cast<Op>(op));
  }
  constexpr Fidelity kExact = Fidelity::Exact;
  return {
      {"fold-constants", Pattern(arithmetic), kExact, [](const Match& m) { return fold(m.root()); }},
      {"single-value", Pattern(arithmetic), kExact,
       [](const Match& m) {
         return m.root().min() == m.root().max() ? constant(m.root().dtype(), m.root().min()) : keep;
       }},
      {"add-zero", x.of(integers) + 0, kExact, just_x},
      {"times-one", x * 1, kExact, just_x},
      {"xor-zero", x ^ 0, kExact, just_x},
      {"and-true", flag & 1, kExact, just_x},
      {"or-false", x | 0, kExact, just_x},
      {"double-not", (flag ^ 1) ^ 1, kExact, just_x},
      {"same-twice", Pattern({Op::And, Op::Or, Op::Max, Op::Min}, {x, x}), kExact, just_x},
      {"repeated-conjunct", (flag & y) & y, kExact, [=](const Match& m) { return m[x] & m[y]; }},
      {"known-condition", Pattern(Op::Where, {truth, x, y}), kExact,
       [=](const Match& m) { return m[truth].number() != 0 ? m[x] : m[y]; }},
      {"same-branches", Pattern(Op::Where, {y, x, x}), kExact, just_x},
      {"cast-of-lossless-cast", Pattern(Op::Cast, {Pattern(Op::Cast, {x}).bound_to(1)}), kExact,
       [=](const Match& m) {
         // Hardware converts a 16-bit float to float32 and to nothing else, so that step stays.
         const bool needs_step = is_half(m[x].dtype()) && m[x].dtype() != m.root().dtype();
         return survives(m[x], m[y].dtype()) && !needs_step ? cast(m[x], m.root().dtype()) : keep;
       }},
      {"known-load-gate", Pattern(Op::Load, {x, y, truth}), kExact,
       [=](const Match& m) { return m[truth].number() != 0 ? m.root().with_sources({m[x]}) : m[y]; }},
      {"open-store-gate", Pattern(Op::Store, {x, y, truth}), kExact,
       [=](const Match& m) { return m[truth].number() != 0 ? store(m[x], m[y]) : keep; }},
      {"select-of-gated-load", Pattern(Op::Where, {flag, Pattern(Op::Load, {z, y, flag}), y}), kExact,
       [](const Match& m) { return m.root()[1]; }},
  };
}

}  // namespace

const RuleSet& simplify_rules() {
  return lasting([] {
    std::vector<Rule> all = (RuleSet(general_rules()) + index_rules()).rules();
    // A tensor or a vector keeps its shape, which a constant or a dropped source would lose.
    for (Rule& rule : all) {
      rule.replace = [replace = std::move(rule.replace)](const Match& m) {
        return m.root().rank() == 0 && m.root().lanes() == 1 ? replace(m) : keep;
      };
    }
    return RuleSet(std::move(all));
  });
}

bool provable(const Node& condition) {
  return std::ranges::all_of(conjuncts_of(simplify(condition)), [](const Node& part) {
    return part.min() == 1 || (part.is(Op::Eq) && part[0] == part[1] && !is_float(part[0].dtype()));
  });
}

Node product(const Nodes& extents) {
  std::int64_t known = 1;
  Node rest;
  for (const Node& extent : extents) {
    std::int64_t more = 0;
    if (extent.is(Op::Const) && !__builtin_mul_overflow(known, extent.number(), &more)) {
      known = more;
    } else {
      rest = rest ? rest * extent : extent;
    }
  }
  return rest ? simplify(rest * known) : index(known);
}

Nodes conjuncts_of(const Node& condition) {
  const auto is_and = [](const Node& node) { return node.is(Op::And); };
  Nodes parts = toposort(condition, is_and);
  std::erase_if(parts, is_and);
  return parts;
}

}  // namespace pellucid::ir
