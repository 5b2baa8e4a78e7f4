#include "spec/points.h"

#include <algorithm>

namespace pellucid::ir {
namespace {

constexpr int kAttempts = 96;
constexpr std::size_t kEnough = 32;

class Sampler {
 public:
  Sampler(const std::vector<Unknown>& unknowns, const std::vector<bool>& wanted, const Facts& given)
      : unknowns_(unknowns) {
    for (int x = 0; x < std::ssize(unknowns); ++x) {
      if (!wanted[x]) continue;
      Limits& limits = limits_.emplace_back(Limits{x});
      for (const Polynomial& fact : unknowns[x].facts) limits.facts.push_back(fact.split(x));
      for (const Polynomial& fact : given) {
        const auto is_later = [&](const auto& term) { return !term.first.empty() && term.first.back() > x; };
        if (fact.has(x) && std::ranges::none_of(fact.terms(), is_later)) limits.facts.push_back(fact.split(x));
      }
    }
  }

  /// Chooses each unknown in turn among the values that the earlier ones leave it.
  bool fill(Point& point) {
    for (const auto& [x, facts] : limits_) {
      Wide low = unknowns_[x].bounds.min;
      Wide high = unknowns_[x].bounds.max;
      const auto holds = [&](const Polynomial& fact) { return value_at(fact, point) >= Wide{0}; };
      for (const Unknown::Case& one : unknowns_[x].cases) {
        const std::optional<Wide> value = value_at(one.value, point);
        if (!value || !std::ranges::all_of(one.facts, holds)) continue;
        low = std::max(low, *value);
        high = std::min(high, *value);
        break;
      }
      for (const auto& [factor, rest] : facts) {
        const std::optional<Wide> a = value_at(factor, point);
        const std::optional<Wide> b = value_at(rest, point);
        if (!a || !b || *a == 0) return false;
        const Wide size = *a < 0 ? -*a : *a;
        const Wide steps = *b / size - (*b % size < 0 ? 1 : 0);
        if (*a > 0) low = std::max(low, -steps);
        if (*a < 0) high = std::min(high, steps);
      }
      if (low > high) return false;
      const std::uint64_t kind = next() % 4;
      const Wide reach = std::min(high - low + 1, Wide{1} << next() % 16);
      point[x] =
          static_cast<std::int64_t>(kind < 2 && unknowns_[x].varies ? high : (kind == 0 ? low : low + next() % reach));
    }
    return true;
  }

 private:
  struct Limits {
    int unknown = 0;
    std::vector<std::pair<Polynomial, Polynomial>> facts;  ///< Each is split at the unknown.
  };

  std::uint64_t next() { return (state_ = state_ * 6364136223846793005U + 1442695040888963407U) >> 33; }

  const std::vector<Unknown>& unknowns_;
  std::vector<Limits> limits_;
  std::uint64_t state_ = 1;
};

}  // namespace

std::optional<Wide> value_at(const Polynomial& polynomial, const Point& point) {
  Wide total = 0;
  for (const auto& [monomial, coefficient] : polynomial.terms()) {
    Wide term = coefficient;
    for (const int x : monomial) {
      if (__builtin_mul_overflow(term, Wide{point[x]}, &term)) return std::nullopt;
    }
    if (__builtin_add_overflow(total, term, &total)) return std::nullopt;
  }
  return total;
}

std::vector<Point> sample_points(const std::vector<Unknown>& unknowns, const std::vector<bool>& wanted,
                                 const Facts& given) {
  Sampler sampler(unknowns, wanted, given);
  std::vector<Point> points;
  Point point(unknowns.size());
  for (int attempt = 0; attempt < kAttempts && points.size() < kEnough; ++attempt) {
    if (sampler.fill(point)) points.push_back(point);
  }
  return points;
}

}  // namespace pellucid::ir
