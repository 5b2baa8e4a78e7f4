#include "pellucid/symbolic/linear.h"

#include <algorithm>
#include <numeric>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::ir {
namespace {

// Terms of outer loops come first, so that the C compiler can hoist their partial sums.
bool precedes(const Node& a, const Node& b) {
  return std::pair(a.ranges(), a.hash()) < std::pair(b.ranges(), b.hash());
}

std::int64_t times(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * b);
}
std::int64_t plus(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + b);
}

/// Adds `factor` times an atom, or times 1 if the atom is null.
void add_term(Linear& sum, const Node& atom, std::int64_t factor) {
  if (!atom) {
    sum.constant = plus(sum.constant, factor);
    return;
  }
  auto at = std::ranges::lower_bound(sum.terms, atom, precedes, &Linear::Term::atom);
  if (at == sum.terms.end() || at->atom != atom) at = sum.terms.insert(at, {atom, 0});
  at->factor = plus(at->factor, factor);
  if (at->factor == 0) sum.terms.erase(at);
}

Node monomial(Nodes factors) {
  std::ranges::sort(factors, precedes);
  Node result;
  for (const Node& factor : factors) result = result ? result * factor : factor;
  return result;
}

/// The terms, with the constant as one whose atom is null.
std::vector<Linear::Term> all_terms(const Linear& sum) {
  std::vector<Linear::Term> terms = sum.terms;
  if (sum.constant != 0) terms.push_back({{}, sum.constant});
  return terms;
}

Nodes factors_or_none(const Node& atom) { return atom ? factors_of(atom) : Nodes{}; }

Linear multiply(const Linear& a, const Linear& b) {
  Linear result;
  for (const Linear::Term& x : all_terms(a)) {
    for (const Linear::Term& y : all_terms(b)) {
      Nodes factors = factors_or_none(x.atom);
      for (const Node& factor : factors_or_none(y.atom)) factors.push_back(factor);
      add_term(result, monomial(std::move(factors)), times(x.factor, y.factor));
    }
  }
  return result;
}

std::optional<Linear::Term> divide_term(const Linear::Term& a, const Linear::Term& b) {
  if (b.factor != -1 && a.factor % b.factor != 0) return std::nullopt;
  Nodes factors = factors_or_none(a.atom);
  for (const Node& factor : factors_or_none(b.atom)) {
    const auto at = std::ranges::find(factors, factor);
    if (at == factors.end()) return std::nullopt;
    factors.erase(at);
  }
  return Linear::Term{monomial(std::move(factors)), b.factor == -1 ? times(a.factor, -1) : a.factor / b.factor};
}

}  // namespace

Linear Linear::of(const Node& expression) {
  Linear sum;
  std::vector<std::pair<const Node*, std::int64_t>> pending{{&expression, 1}};
  while (!pending.empty()) {
    const auto [at, factor] = pending.back();
    const Node& node = *at;
    pending.pop_back();
    if (node.is(Op::Const)) {
      add_term(sum, {}, times(factor, node.number()));
    } else if (node.is(Op::Add) || node.is(Op::Sub)) {
      pending.emplace_back(&node[0], factor);
      pending.emplace_back(&node[1], node.is(Op::Add) ? factor : times(factor, -1));
    } else if (node.is(Op::Neg)) {
      pending.emplace_back(&node[0], times(factor, -1));
    } else if (node.is(Op::Mul) && node[1].is(Op::Const)) {
      pending.emplace_back(&node[0], times(factor, node[1].number()));
    } else if (node.is(Op::Mul)) {
      sum.add(multiply(of(node[0]), of(node[1])), factor);
    } else {
      add_term(sum, node, factor);
    }
  }
  return sum;
}

Node Linear::node() const {
  Node sum;
  for (const auto& [atom, factor] : terms) {
    const Node term = factor == 1 ? atom : atom * factor;
    sum = sum ? sum + term : term;
  }
  if (!sum) return index(constant);
  return constant == 0 ? sum : sum + constant;
}

void Linear::add(const Linear& other, std::int64_t factor) {
  for (const Term& term : all_terms(other)) add_term(*this, term.atom, times(term.factor, factor));
}

std::int64_t Linear::factor_of(const Node& atom) const {
  const auto at = std::ranges::find(terms, atom, &Term::atom);
  return at == terms.end() ? 0 : at->factor;
}

Nodes factors_of(const Node& product) {
  Nodes factors;
  const Node* rest = &product;
  for (; rest->is(Op::Mul); rest = &(*rest)[0]) factors.push_back((*rest)[1]);
  factors.push_back(*rest);
  return factors;
}

std::int64_t known_divisor(const Node& expression) {
  const auto keeps_divisor = [](const Node& node) {
    const Op op = node.op();
    return op == Op::Add || op == Op::Sub || op == Op::Neg || op == Op::Mul || op == Op::Mod || op == Op::Min ||
           op == Op::Max || op == Op::Xor;
  };
  NodeMap<std::int64_t> divisors;
  for (const Node& node : toposort(expression, keeps_divisor)) {
    std::int64_t divisor = 1;
    if (const auto value = integer_of(node); value && *value != INT64_MIN) {
      divisor = std::abs(*value);
    } else if (node.is(Op::Symbol)) {
      divisor = node.as<SymbolInfo>().multiple_of;
    } else if (keeps_divisor(node)) {
      const std::int64_t a = divisors.at(node[0]);
      const std::int64_t b = divisors.at(node.sources().back());
      divisor = std::gcd(a, b);
      if (node.is(Op::Xor)) divisor &= -divisor;
      if (node.is(Op::Mul) && __builtin_mul_overflow(a, b, &divisor)) divisor = a;
    }
    divisors.emplace(node, divisor);
  }
  return divisors.at(expression);
}

Node stride_of(const Node& expression, const Node& range) {
  const RangeSet bit = RangeSet{1} << range.number();
  Linear stride;
  for (const Linear::Term& term : Linear::of(expression).terms) {
    if ((term.atom.ranges() & bit) == 0) continue;
    const std::optional<Linear::Term> rest = divide_term(term, {range, 1});
    if (!rest || (rest->atom && (rest->atom.ranges() & bit) != 0)) return {};
    add_term(stride, rest->atom, rest->factor);
  }
  return stride.node();
}

Division divide(const Linear& numerator, const Linear& denominator) {
  Division result{.rest = numerator};
  const std::vector<Linear::Term> divisor = all_terms(denominator);
  if (divisor.empty()) return result;
  for (const Linear::Term& term : all_terms(numerator)) {
    const std::optional<Linear::Term> part = divide_term(term, divisor.front());
    if (!part) continue;
    Linear quotient;
    add_term(quotient, part->atom, part->factor);
    const Linear taken = multiply(quotient, denominator);
    if (!result.rest.contains(taken)) continue;
    result.rest.add(taken, -1);
    result.quotient.add(quotient);
  }
  return result;
}

bool Linear::contains(const Linear& part) const {
  return std::ranges::all_of(part.terms, [&](const Term& term) { return factor_of(term.atom) == term.factor; });
}

Node exact_quotient(const Node& numerator, const Node& denominator) {
  const Division division = divide(Linear::of(numerator), Linear::of(denominator));
  if (is_constant(denominator, 0) || !division.rest.terms.empty() || division.rest.constant != 0) return {};
  return division.quotient.node();
}

}  // namespace pellucid::ir
