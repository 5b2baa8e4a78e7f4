#include "symbolic/index_rules.h"

#include <algorithm>
#include <numeric>

#include "pellucid/ir/build.h"

namespace pellucid::ir {
namespace {

std::int64_t floor_div(std::int64_t a, std::int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

Linear difference(const Node& a, const Node& b) {
  Linear sum = Linear::of(a);
  sum.add(Linear::of(b), -1);
  return sum;
}

bool at_most(const Node& a, const Node& b, std::int64_t margin = 0) {
  Linear gap = difference(b, a);
  gap.constant -= margin;
  return never_negative(std::move(gap));
}

/// Whether a divisor of `x` is positive wherever `x` has a value. A size that may be 0 is, if a range of `x` runs over
/// it.
bool is_positive(const Node& divisor, const Node& x) {
  if (divisor.min() != 0 || x.ranges() == 0) return divisor.min() > 0;
  const Nodes ranges = toposort(x, [](const Node& node) { return is_arithmetic(node.op()); });
  return std::ranges::all_of(factors_of(divisor), [&](const Node& factor) {
    const auto runs_over = [&](const Node& range) { return range.is(Op::Range) && exact_quotient(range[0], factor); };
    return factor.min() > 0 || (factor.min() == 0 && std::ranges::any_of(ranges, runs_over));
  });
}

/// Whether a node is a FloorDiv or a Mod by a positive divisor.
bool is_proper(const Node& node, Op op) { return node.is(op) && is_positive(node[1], node[0]); }

/// An expression that a factor never exceeds, where that says more than its numeric bound.
Node symbolic_ceiling(const Node& factor) {
  Node extent;
  if (factor.is(Op::Range) || factor.is(Op::Launch)) extent = factor[0];
  if (is_proper(factor, Op::Mod)) extent = factor[1];
  if (extent) return extent.is(Op::Const) ? Node() : extent - 1;
  if (!is_proper(factor, Op::FloorDiv)) return {};
  const Node inner = symbolic_ceiling(factor[0]);
  const Node whole = inner ? exact_quotient(inner + 1, factor[1]) : Node();
  return whole ? whole - 1 : Node();
}

/// The product of `factors` with the one at `position` replaced.
Node product_with(const Nodes& factors, std::size_t position, Node replacement) {
  for (std::size_t i = 0; i < factors.size(); ++i) {
    if (i != position) replacement = replacement * factors[i];
  }
  return replacement;
}

/// Replaces one negative term by one that is no greater and closer to the symbols. Returns false if there is none.
bool lower_once(Linear& sum) {
  for (const auto& [atom, factor] : sum.terms) {
    const Nodes factors = factors_of(atom);
    if (factor > 0 || !std::ranges::all_of(factors, [](const Node& x) { return x.min() >= 0; })) continue;
    for (std::size_t i = 0; i < factors.size(); ++i) {
      Node ceiling = symbolic_ceiling(factors[i]);
      if (!ceiling && factors.size() > 1 && factors[i].is(Op::Range)) ceiling = index(factors[i].max());
      if (!ceiling) continue;
      sum.add(difference(product_with(factors, i, ceiling), atom), factor);
      return true;
    }
  }
  return false;
}

/// A sum as a multiple of `unit` plus a part that lies in [0, unit), its constant included.
struct Digits {
  Linear high;
  Linear low;
  std::int64_t unit = 1;
};

/// The split with the greatest unit above 1 that divides `modulus` (any unit, for a modulus of 0).
std::optional<Digits> split_digits(const Linear& sum, std::int64_t modulus) {
  std::vector<std::pair<std::int64_t, Linear::Term>> terms;
  for (const Linear::Term& term : sum.terms) {
    const bool plain = modulus != 0 || !(term.atom.is(Op::Symbol) || term.atom.is(Op::Mul));
    terms.emplace_back(std::abs(term.factor) * (plain ? 1 : known_divisor(term.atom)), term);
  }
  std::ranges::stable_sort(terms, std::greater(), [](const auto& term) { return term.first; });
  Digits digits{.low = sum, .unit = modulus};
  for (const auto& [step, term] : terms) {
    digits.unit = std::gcd(digits.unit, step);
    if (digits.unit <= 1) break;
    const Linear moved{.terms = {term}};
    digits.high.add(moved);
    digits.low.add(moved, -1);
    const Bounds low = digits.low.node().bounds();
    if (low.min == INT64_MIN || low.max == INT64_MAX) continue;
    const std::int64_t carry = floor_div(low.min, digits.unit);
    if (carry != floor_div(low.max, digits.unit)) continue;
    digits.high.constant = carry * digits.unit;
    digits.low.constant -= carry * digits.unit;
    return digits;
  }
  return std::nullopt;
}

/// Reduces each factor modulo `modulus` if the sum then stays below it. A sliding window is such a sum: it is read
/// from rows that are a little longer than the axis which they repeat.
void take_whole_turns(Linear& quotient, Linear& rest, std::int64_t modulus) {
  Linear turns;
  for (const auto& [atom, factor] : rest.terms) turns.add({.terms = {{atom, floor_div(factor, modulus)}}});
  Linear left = rest;
  left.add(turns, -modulus);
  if (!left.node().bounds().within({0, modulus - 1})) return;
  quotient.add(turns);
  rest = std::move(left);
}

struct Parts {
  Node quotient;
  Node remainder;
};

/// Simplifies x / d and x % d in the same way, so that a later sum can put the two together again.
Parts divide_parts(const Node& x, const Node& d) {
  auto [quotient, rest] = divide(Linear::of(x), Linear::of(d));
  const std::optional<std::int64_t> modulus = integer_of(d);
  if (modulus) {
    take_whole_turns(quotient, rest, *modulus);
    const Bounds span = rest.node().bounds();
    const bool one_bucket = floor_div(span.min, *modulus) == floor_div(span.max, *modulus);
    const std::int64_t whole = floor_div(one_bucket ? span.min : rest.constant, *modulus);
    quotient.constant += whole;
    rest.constant -= whole * *modulus;
  }
  const Node left = rest.node();
  if (left.min() >= 0 && at_most(left, d, 1)) return {quotient.node(), left};
  const auto with_quotient = [&](const Node& more) {
    return quotient.terms.empty() && quotient.constant == 0 ? more : quotient.node() + more;
  };
  if (const std::optional<Digits> digits = modulus ? split_digits(rest, *modulus) : std::nullopt) {
    const Node high = exact_quotient(digits->high.node(), index(digits->unit));
    const Node smaller = exact_quotient(d, index(digits->unit));
    return {with_quotient(high / smaller), high % smaller * digits->unit + digits->low.node()};
  }
  return {with_quotient(left / d), left % d};
}

/// Replaces (x / d) * d + x % d by x, and (x / d % e) * d + x % d by x % (d * e).
bool recombine(Linear& sum) {
  for (const auto& [atom, factor] : sum.terms) {
    const Nodes factors = factors_of(atom);
    for (std::size_t i = 0; i < factors.size(); ++i) {
      if (!is_proper(factors[i], Op::Mod)) continue;
      const Node& x = factors[i][0];
      const Node& d = factors[i][1];
      const bool nested = is_proper(x, Op::FloorDiv);
      const Node quotient = nested ? x[0] / Linear::of(x[1] * d).node() : x / d;
      std::vector<Parts> candidates{{quotient, x}};
      for (const Linear::Term& other : sum.terms) {
        for (const Node& part : factors_of(other.atom)) {
          if (is_proper(part, Op::Mod) && part[0] == quotient) candidates.push_back({part, x % (d * part[1])});
        }
      }
      for (const auto& [upper, whole] : candidates) {
        const Linear pair = Linear::of((product_with(factors, i, upper * d) + atom) * factor);
        if (!sum.contains(pair)) continue;
        sum.add(Linear::of(product_with(factors, i, whole)), factor);
        sum.add(pair, -1);
        return true;
      }
    }
  }
  return false;
}

Node normal_sum(const Node& node) {
  Linear sum = Linear::of(node);
  recombine(sum);
  return sum.node();
}

/// The normal form of a < b has every variable on the left, so that unrolled copies differ in one constant.
Node normal_comparison(const Node& a, const Node& b) {
  if (at_most(a, b, 1)) return boolean(true);
  if (at_most(b, a)) return boolean(false);
  Linear sum = difference(a, b);
  // high + low < 0 exactly when high < 0, so the low digits, such as a vector's lane, drop out.
  if (const std::optional<Digits> digits = split_digits(sum, 0)) sum = digits->high;
  const std::int64_t limit = -std::exchange(sum.constant, 0);
  return lt(sum.node(), limit);
}

}  // namespace

bool never_negative(Linear sum) {
  for (int step = 0; step < 2 * kMaxRank; ++step) {
    if (sum.node().min() >= 0) return true;
    if (!lower_once(sum)) break;
  }
  return false;
}

std::vector<Rule> index_rules() {
  const Pattern x = Pattern::variable(0).of({DType::Index});
  const Pattern y = Pattern::variable(1).of({DType::Index});
  const Pattern z = Pattern::variable(2).of({DType::Index});
  const Pattern c = Pattern(Op::Const).bound_to(3);
  const auto as_int64 = [](const Pattern& source) { return Pattern(Op::Cast, {source}).of({DType::Int64}); };
  const auto small = [](const Node& node) { return node.bounds().within(bounds_of(DType::Int32)); };
  const auto lift = [=](const Node& root, const Node& a, const Node& b) {
    return small(a) && small(b) ? cast(apply(root.op(), {a, b}), root.dtype()) : keep;
  };
  const std::vector<Op> liftable{Op::Add, Op::Sub, Op::Mul, Op::Lt, Op::Le};
  const auto by = [=](const Match& m, const Pattern& divisor) { return is_positive(m[divisor], m[x]); };
  constexpr Fidelity kExact = Fidelity::Exact;
  return {
      {"normal-sum", Pattern({Op::Add, Op::Sub, Op::Mul}, {x, y}), kExact,
       [](const Match& m) { return normal_sum(m.root()); }},
      {"normal-negation", Pattern(Op::Neg, {x}), kExact, [](const Match& m) { return normal_sum(m.root()); }},
      {"div-of-div", x / y / z, kExact,
       [=](const Match& m) { return by(m, y) && by(m, z) ? m[x] / (m[y] * m[z]) : keep; }},
      {"mod-of-mod", x % y % z, kExact,
       [=](const Match& m) { return by(m, y) && by(m, z) && exact_quotient(m[y], m[z]) ? m[x] % m[z] : keep; }},
      {"div-of-mod", x % y / z, kExact,
       [=](const Match& m) {
         const Node digits = by(m, y) && by(m, z) ? exact_quotient(m[y], m[z]) : Node();
         return digits ? m[x] / m[z] % digits : keep;
       }},
      {"div-by-parts", x / y, kExact,
       [=](const Match& m) { return by(m, y) ? divide_parts(m[x], m[y]).quotient : keep; }},
      {"mod-by-parts", x % y, kExact,
       [=](const Match& m) { return by(m, y) ? divide_parts(m[x], m[y]).remainder : keep; }},
      {"normal-less", Pattern(Op::Lt, {x, y}), kExact, [=](const Match& m) { return normal_comparison(m[x], m[y]); }},
      {"less-or-equal", Pattern(Op::Le, {x, y}), kExact, [=](const Match& m) { return lt(m[x], m[y] + 1); }},
      {"known-maximum", Pattern(Op::Max, {x, y}), kExact,
       [=](const Match& m) { return at_most(m[x], m[y]) ? m[y] : keep; }},
      {"known-minimum", Pattern(Op::Min, {x, y}), kExact,
       [=](const Match& m) { return at_most(m[x], m[y]) ? m[x] : keep; }},
      // Masks that users build from arange reach the index rules this way.
      {"lift-indices", Pattern(liftable, {as_int64(x), as_int64(y)}), kExact,
       [=](const Match& m) { return lift(m.root(), m[x], m[y]); }},
      {"lift-index-and-constant", Pattern(liftable, {as_int64(x), c.of({DType::Int64})}), kExact,
       [=](const Match& m) { return lift(m.root(), m[x], index(m[c].number())); }},
  };
}

}  // namespace pellucid::ir
