#include "spec/inequalities.h"

#include <algorithm>

namespace pellucid::ir {
namespace {

constexpr Wide kLargestCoefficient = Wide{1} << 120;
constexpr int kFuel = 4000;
constexpr int kDeepest = 48;

Wide gcd(Wide a, Wide b) {
  while (b != 0) a = std::exchange(b, a % b);
  return a < 0 ? -a : a;
}

/// A search whose depth is bounded by kDeepest, whatever the size of the program.
class Search {
 public:
  Search(const std::vector<Unknown>& unknowns, Facts given)
      : unknowns_(unknowns), given_(std::move(given)), in_use_(given_.size()) {}

  bool prove(const Polynomial& loose, int depth) {
    if (loose.overflowed() || depth > kDeepest || --fuel_ < 0) return false;
    const Polynomial goal = loose.tightened();
    if (const std::optional<Wide> least = minimum(goal); least && *least >= 0) return true;
    if (goal.constant()) return false;
    const int x = latest_unknown(goal);
    const Unknown& unknown = unknowns_[x];
    const auto [factor, rest] = goal.split(x);
    if (!factor.constant() && by_digits(goal, latest_unknown(factor), depth)) return true;
    // A goal that grows with x needs a lower bound on it, and one that shrinks an upper bound.
    const int sign = sign_of(factor, depth);
    if (sign != 0) {
      const auto through = [&, &factor = factor](const Polynomial& fact) {
        const Polynomial weight = fact.split(x).first * sign;
        if (weight.constant() == Wide{0} || minimum(weight) < Wide{1}) return false;
        // weight * (goal + 1) - |factor| * fact > 0 implies goal >= 0, and x drops out of it.
        return prove(weight * (goal + 1) - 1 - factor * sign * fact, depth + 1);
      };
      for (std::size_t i = 0; i < given_.size(); ++i) {
        if (in_use_[i]) continue;
        in_use_[i] = true;
        const bool proved = through(Polynomial(given_[i]));
        in_use_[i] = false;
        if (proved) return true;
      }
      if (std::ranges::any_of(unknown.facts, through)) return true;
      const Polynomial self = Polynomial::unknown(x);
      if (through(sign > 0 ? self - unknown.bounds.min : Polynomial(unknown.bounds.max) - self)) return true;
    }
    return by_cases(unknown, factor, rest, depth);
  }

 private:
  /// Proves stride * high + low from its two digits. Eliminating through a stride would lose that it is a whole step.
  bool by_digits(const Polynomial& goal, int stride, int depth) {
    if (unknowns_[stride].bounds.min < 0) return false;
    const auto [high, low] = goal.split(stride);
    return (prove(low, depth + 1) && prove(high, depth + 1)) ||
           (prove(low + Polynomial::unknown(stride), depth + 1) && prove(high - 1, depth + 1));
  }

  bool by_cases(const Unknown& unknown, const Polynomial& factor, const Polynomial& rest, int depth) {
    const auto holds_in = [&](const Unknown::Case& one) {
      const std::size_t before = given_.size();
      given_.insert(given_.end(), one.facts.begin(), one.facts.end());
      in_use_.resize(given_.size());
      const bool proved = prove(factor * one.value + rest, depth + 1);
      given_.resize(before);
      in_use_.resize(before);
      return proved;
    };
    return !unknown.cases.empty() && std::ranges::all_of(unknown.cases, holds_in) &&
           std::ranges::all_of(unknown.provisos, [&](const Polynomial& proviso) { return afresh(proviso, depth); });
  }

  /// Proves a side condition, for which every fact may be used again.
  bool afresh(const Polynomial& goal, int depth) {
    const std::vector<bool> in_use = std::exchange(in_use_, std::vector<bool>(given_.size()));
    const bool proved = prove(goal, depth + 1);
    in_use_ = in_use;
    return proved;
  }

  int sign_of(const Polynomial& factor, int depth) {
    if (minimum(factor) >= Wide{0}) return 1;
    if (minimum(factor * -1) >= Wide{0}) return -1;
    if (afresh(factor, depth)) return 1;
    return afresh(factor * -1, depth) ? -1 : 0;
  }

  /// What varies is bounded in terms of what does not, so it goes first.
  [[nodiscard]] int latest_unknown(const Polynomial& goal) const {
    std::pair<bool, int> latest{false, -1};
    for (const auto& term : goal.terms()) {
      for (const int x : term.first) latest = std::max(latest, {unknowns_[x].varies, x});
    }
    return latest.second;
  }

  /// A lower bound from the bounds of the unknowns alone. An empty one compares below every number.
  [[nodiscard]] std::optional<Wide> minimum(const Polynomial& polynomial) const {
    if (polynomial.overflowed()) return std::nullopt;
    Wide total = 0;
    for (const auto& [monomial, coefficient] : polynomial.terms()) {
      Wide low = coefficient;
      Wide high = coefficient;
      for (const int x : monomial) {
        const Bounds& bounds = unknowns_[x].bounds;
        Wide corners[4];
        if (__builtin_mul_overflow(low, Wide{bounds.min}, &corners[0]) ||
            __builtin_mul_overflow(low, Wide{bounds.max}, &corners[1]) ||
            __builtin_mul_overflow(high, Wide{bounds.min}, &corners[2]) ||
            __builtin_mul_overflow(high, Wide{bounds.max}, &corners[3])) {
          return std::nullopt;
        }
        low = std::ranges::min(corners);
        high = std::ranges::max(corners);
      }
      if (__builtin_add_overflow(total, low, &total)) return std::nullopt;
    }
    return total;
  }

  const std::vector<Unknown>& unknowns_;
  Facts given_;
  std::vector<bool> in_use_;
  int fuel_ = kFuel;
};

}  // namespace

Polynomial::Polynomial(Wide constant) { add({}, constant); }

Polynomial Polynomial::unknown(int number) {
  Polynomial result;
  result.add({number}, 1);
  return result;
}

void Polynomial::add(const Monomial& monomial, Wide coefficient) {
  if (coefficient == 0) return;
  const auto term = terms_.try_emplace(monomial, 0).first;
  overflowed_ = overflowed_ || __builtin_add_overflow(term->second, coefficient, &term->second) ||
                term->second > kLargestCoefficient || term->second < -kLargestCoefficient;
  if (term->second == 0) terms_.erase(term);
}

std::optional<Wide> Polynomial::constant() const {
  if (terms_.empty()) return 0;
  return terms_.size() == 1 && terms_.begin()->first.empty() ? std::optional(terms_.begin()->second) : std::nullopt;
}

std::pair<Polynomial, Polynomial> Polynomial::split(int unknown) const {
  std::pair<Polynomial, Polynomial> parts;
  parts.first.overflowed_ = parts.second.overflowed_ = overflowed_;
  for (const auto& [monomial, coefficient] : terms_) {
    const auto at = std::ranges::find(monomial, unknown);
    if (at == monomial.end()) {
      parts.second.add(monomial, coefficient);
    } else {
      Monomial others = monomial;
      others.erase(others.begin() + (at - monomial.begin()));
      parts.first.add(others, coefficient);
    }
  }
  return parts;
}

Polynomial Polynomial::tightened() const {
  Wide divisor = 0;
  for (const auto& [monomial, coefficient] : terms_) divisor = monomial.empty() ? divisor : gcd(divisor, coefficient);
  if (divisor <= 1 || overflowed_) return *this;
  Polynomial result;
  for (const auto& [monomial, coefficient] : terms_) {
    result.add(monomial, coefficient / divisor - (coefficient % divisor < 0 ? 1 : 0));
  }
  return result;
}

Polynomial operator+(Polynomial a, const Polynomial& b) {
  a.overflowed_ = a.overflowed_ || b.overflowed_;
  for (const auto& [monomial, coefficient] : b.terms_) a.add(monomial, coefficient);
  return a;
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial result;
  result.overflowed_ = a.overflowed_ || b.overflowed_;
  for (const auto& [left, x] : a.terms_) {
    for (const auto& [right, y] : b.terms_) {
      Polynomial::Monomial both;
      std::ranges::merge(left, right, std::back_inserter(both));
      Wide coefficient = 0;
      if (__builtin_mul_overflow(x, y, &coefficient)) result.overflowed_ = true;
      result.add(both, coefficient);
    }
  }
  return result;
}

bool proves(const std::vector<Unknown>& unknowns, const Facts& given, const Polynomial& goal) {
  Facts facts;
  for (const Polynomial& fact : given) facts.push_back(fact.tightened());
  return Search(unknowns, std::move(facts)).prove(goal, 0);
}

}  // namespace pellucid::ir
