#include "spec/inequalities.h"

#include <algorithm>

#include "spec/points.h"

namespace pellucid::ir {
namespace {

constexpr Wide kLargestCoefficient = Wide{1} << 120;
constexpr int kFuel = 1000;
constexpr int kMostFactsInAProof = 4;
constexpr std::size_t kMostConsequences = 48;
constexpr int kNarrowingRounds = 8;
constexpr int kFuelOfAFirstTry = 40;
constexpr int kDeepest = 48;

Wide gcd(Wide a, Wide b) {
  while (b != 0) a = std::exchange(b, a % b);
  return a < 0 ? -a : a;
}

/// A search whose depth is bounded by kDeepest, whatever the size of the program.
class Search {
 public:
  explicit Search(const std::vector<Unknown>& unknowns) : unknowns_(unknowns), relevant_(unknowns.size()) {
    for (const Unknown& unknown : unknowns) bounds_.push_back(unknown.bounds);
  }

  /// Takes `given` as true, and narrows the bounds of all that it or the goals depend on.
  void assume(const Facts& given, const Facts& goals) {
    for (const Polynomial& fact : given) learn(fact);
    for (std::size_t i = 0; i < given_.size() && given_.size() < given.size() + kMostConsequences; ++i) {
      learn_consequences(Polynomial(given_[i]));
    }
    Facts all = given_;
    all.insert(all.end(), goals.begin(), goals.end());
    all = definitions_under(all);
    all.insert(all.end(), given_.begin(), given_.end());
    for (int round = 0; round < kNarrowingRounds; ++round) {
      const std::vector<Bounds> before = bounds_;
      for (const Polynomial& fact : all) narrow(fact);
      if (bounds_ == before) break;
    }
    in_use_.resize(given_.size());
  }

  [[nodiscard]] bool is_plain(const Polynomial& goal) const { return contradicts_ || minimum(goal) >= Wide{0}; }

  /// Lowers the greatest value of an unknown as far as that can be proved, and returns it.
  std::int64_t lower_maximum(int x) {
    Bounds& bounds = bounds_[x];
    const auto is_at_most = [&](std::int64_t most) { return attempt(Polynomial(most) - Polynomial::unknown(x)); };
    if (bounds.max <= 0 || !is_at_most(bounds.max - 1)) return bounds.max;
    for (std::int64_t low = std::max<std::int64_t>(bounds.min, 0); low < bounds.max;) {
      const std::int64_t guess = low + (bounds.max - low) / 2;
      if (is_at_most(guess)) {
        bounds.max = guess;
      } else {
        low = guess + 1;
      }
    }
    return bounds.max;
  }

  /// Whether the facts cannot all hold.
  bool refute() {
    return std::ranges::any_of(given_, [&](const Polynomial& fact) { return is_false(fact); }) ||
           std::ranges::any_of(Facts(given_), [&](const Polynomial& fact) { return attempt(fact * -1 - 1); });
  }

  /// Short proofs are tried first, so that a wrong turn does not use up the fuel.
  bool attempt(const Polynomial& goal) {
    if (is_plain(goal)) return true;
    thorough_ = false;
    spare_facts_ = kMostFactsInAProof;
    fuel_ = kFuelOfAFirstTry;
    if (prove(goal, 0)) return true;
    if (points_.empty()) points_ = sample_points(unknowns_, relevant_, given_);
    for (const bool thorough : {false, true}) {
      for (int facts = 1; facts <= std::clamp<int>(std::ssize(given_), 1, kMostFactsInAProof); ++facts) {
        thorough_ = thorough;
        spare_facts_ = facts;
        fuel_ = kFuel;
        if (prove(goal, 0)) return true;
      }
    }
    return false;
  }

 private:
  [[nodiscard]] bool is_false(const Polynomial& fact) const { return minimum(fact, -1) >= Wide{1}; }

  /// A counterexample ends a wrong turn at once.
  [[nodiscard]] bool fails_at_a_point(const Polynomial& goal) const {
    return std::ranges::any_of(points_, [&](const Point& point) {
      const auto holds = [&](const Polynomial& fact) { return value_at(fact, point) >= Wide{0}; };
      return value_at(goal, point).value_or(0) < 0 && std::ranges::all_of(given_, holds);
    });
  }

  void learn(const Polynomial& loose) {
    const Polynomial fact = loose.tightened();
    const bool known = minimum(fact) >= Wide{0} || std::ranges::find(given_, fact) != given_.end();
    if (!known && !fact.overflowed()) given_.push_back(fact);
  }

  /// The facts that define the unknowns of `polynomials`, and the unknowns of those. Marks them all as relevant.
  Facts definitions_under(Facts polynomials) {
    Facts found;
    while (!polynomials.empty()) {
      const Polynomial next = std::move(polynomials.back());
      polynomials.pop_back();
      for (const auto& term : next.terms()) {
        for (const int x : term.first) {
          if (relevant_[x]) continue;
          relevant_[x] = true;
          const Unknown& unknown = unknowns_[x];
          Facts facts = unknown.facts;
          if (unknown.cases.size() == 1 && unknown.provisos.empty()) {
            facts.push_back(unknown.cases[0].value - Polynomial::unknown(x));
            facts.push_back(facts.back() * -1);
          }
          for (const Unknown::Case& one : unknown.cases) {
            polynomials.push_back(one.value);
            polynomials.insert(polynomials.end(), one.facts.begin(), one.facts.end());
          }
          found.insert(found.end(), facts.begin(), facts.end());
          polynomials.insert(polynomials.end(), facts.begin(), facts.end());
        }
      }
    }
    return found;
  }

  /// Bounds each unknown that stands alone in the fact by the greatest that the other terms can be.
  void narrow(const Polynomial& fact) {
    const std::optional<Wide> slack = minimum(fact, -1);
    if (!slack || contradicts_) return;
    contradicts_ = *slack > 0;
    for (const auto& [monomial, factor] : fact.terms()) {
      if (monomial.size() != 1 || contradicts_) continue;
      Bounds& bounds = bounds_[monomial[0]];
      const Wide steps = -*slack / (factor > 0 ? factor : -factor);
      if (steps >= Wide{bounds.max} - bounds.min) continue;
      if (factor > 0) {
        bounds.min = static_cast<std::int64_t>(bounds.max - steps);
      } else {
        bounds.max = static_cast<std::int64_t>(bounds.min + steps);
      }
    }
  }

  /// What a fact about a quotient, a minimum or the like says of its operands.
  void learn_consequences(const Polynomial& fact) {
    for (const auto& [monomial, factor] : fact.terms()) {
      if (monomial.size() != 1) continue;
      const int x = monomial[0];
      const Unknown& unknown = unknowns_[x];
      const int sign = factor > 0 ? 1 : -1;
      for (const Polynomial& known : unknown.facts) {
        const Polynomial weight = known.split(x).first * -sign;
        if (weight.constant() >= Wide{1}) learn(weight * fact + known * (factor * sign));
      }
      Facts possible;
      for (const Unknown::Case& one : unknown.cases) {
        if (!is_false(fact.with(x, one.value))) possible.push_back(fact.with(x, one.value));
      }
      if (possible.size() == 1 && unknown.provisos.empty()) learn(possible[0]);
    }
  }

  bool prove(const Polynomial& loose, int depth) {
    if (loose.overflowed() || depth > kDeepest || --fuel_ < 0) return false;
    const Polynomial goal = loose.tightened();
    if (const std::optional<Wide> least = minimum(goal); least && *least >= 0) return true;
    if (goal.constant() || is_false(goal) || fails_at_a_point(goal)) return false;
    const int x = latest_unknown(goal);
    const Unknown& unknown = unknowns_[x];
    const Polynomial factor = goal.split(x).first;
    if (!factor.constant() && by_digits(goal, latest_unknown(factor), depth)) return true;
    // A goal that grows with x needs a lower bound on it, and one that shrinks an upper bound.
    const int sign = sign_of(factor, depth);
    if (sign != 0) {
      const auto through = [&](const Polynomial& fact) {
        const Polynomial weight = fact.split(x).first * sign;
        if (weight.constant() == Wide{0} || minimum(weight) < Wide{1}) return false;
        // weight * (goal + 1) - |factor| * fact > 0 implies goal >= 0, and x drops out of it.
        return prove(weight * (goal + 1) - 1 - factor * sign * fact, depth + 1);
      };
      for (std::size_t i = 0; i < given_.size() && spare_facts_ > 0; ++i) {
        if (in_use_[i] || !given_[i].has(x)) continue;
        in_use_[i] = true;
        --spare_facts_;
        const bool proved = through(Polynomial(given_[i]));
        ++spare_facts_;
        in_use_[i] = false;
        if (proved) return true;
      }
      for (const Polynomial& fact : unknown.facts) {
        if (!is_plain(fact) && through(fact)) return true;
      }
      const Polynomial self = Polynomial::unknown(x);
      if (through(sign > 0 ? self - bounds_[x].min : Polynomial(bounds_[x].max) - self)) return true;
    }
    // Opening a remainder brings in the unknowns under it, and seldom helps.
    return (thorough_ || unknown.cases.size() > 1 || !unknown.provisos.empty()) && by_cases(goal, x, depth);
  }

  /// Proves stride * high + low from its two digits. Eliminating through a stride would lose that it is a whole step.
  bool by_digits(const Polynomial& goal, int stride, int depth) {
    if (bounds_[stride].min < 0) return false;
    const auto [high, low] = goal.split(stride);
    const std::optional<Wide> steps = minimum(high);
    if (steps >= Wide{1}) return prove(low + Polynomial::unknown(stride) * *steps, depth + 1);
    return (prove(low, depth + 1) && prove(high, depth + 1)) ||
           (prove(low + Polynomial::unknown(stride), depth + 1) && prove(high - 1, depth + 1));
  }

  bool by_cases(const Polynomial& goal, int x, int depth) {
    const Unknown& unknown = unknowns_[x];
    const auto holds_in = [&](const Unknown::Case& one) {
      const auto excludes = [&](const Polynomial& fact) { return fact.has(x) && is_false(fact.with(x, one.value)); };
      if (std::ranges::any_of(given_, excludes)) return true;
      const std::size_t before = given_.size();
      given_.insert(given_.end(), one.facts.begin(), one.facts.end());
      in_use_.resize(given_.size());
      const bool proved = prove(goal.with(x, one.value), depth + 1);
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
    if (minimum(factor, -1) >= Wide{0}) return -1;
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

  /// A lower bound of sign * polynomial from the bounds of the unknowns alone. An empty one compares below every
  /// number.
  [[nodiscard]] std::optional<Wide> minimum(const Polynomial& polynomial, int sign = 1) const {
    if (polynomial.overflowed()) return std::nullopt;
    Wide total = 0;
    for (const auto& [monomial, coefficient] : polynomial.terms()) {
      Wide low = coefficient * sign;
      Wide high = low;
      for (const int x : monomial) {
        const Bounds& bounds = bounds_[x];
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
  std::vector<bool> relevant_;
  std::vector<Point> points_;
  std::vector<Bounds> bounds_;
  bool contradicts_ = false;
  Facts given_;
  std::vector<bool> in_use_;
  bool thorough_ = false;
  int fuel_ = 0;
  int spare_facts_ = 0;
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

bool Polynomial::has(int unknown) const {
  return std::ranges::any_of(terms_, [&](const auto& term) { return std::ranges::binary_search(term.first, unknown); });
}

Polynomial Polynomial::with(int unknown, const Polynomial& value) const {
  const auto [factor, rest] = split(unknown);
  return factor * value + rest;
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

bool is_plainly_true(const std::vector<Unknown>& unknowns, const Polynomial& goal) {
  return Search(unknowns).is_plain(goal);
}

std::int64_t proved_maximum(const std::vector<Unknown>& unknowns, int unknown) {
  Search search(unknowns);
  search.assume({}, {Polynomial::unknown(unknown)});
  return search.lower_maximum(unknown);
}

bool proves(const std::vector<Unknown>& unknowns, const Facts& given, const Facts& goals) {
  Search search(unknowns);
  if (std::ranges::all_of(goals, [&](const Polynomial& goal) { return search.is_plain(goal); })) return true;
  search.assume(given, goals);
  // Eliminating a quotient through a symbolic divisor would lose that it is whole.
  for (int x = 0; x < std::ssize(unknowns); ++x) {
    if (unknowns[x].has_symbolic_divisor && goals.back().has(x) && !given.empty()) search.lower_maximum(x);
  }
  return std::ranges::all_of(goals, [&](const Polynomial& goal) { return search.attempt(goal); }) || search.refute();
}

}  // namespace pellucid::ir
