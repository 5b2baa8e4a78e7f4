#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "pellucid/ir/node.h"

/// Proves polynomial inequalities over the integers by eliminating one unknown at a time. It shares nothing with the
/// index simplifier, whose work it checks.
namespace pellucid::ir {

__extension__ using Wide = __int128;

class Polynomial {
 public:
  /// The unknowns that are multiplied, in ascending order.
  using Monomial = std::vector<int>;

  Polynomial(Wide constant = 0);
  static Polynomial unknown(int number);

  [[nodiscard]] const std::map<Monomial, Wide>& terms() const { return terms_; }
  /// A coefficient has grown too large, so that the terms mean nothing.
  [[nodiscard]] bool overflowed() const { return overflowed_; }
  [[nodiscard]] std::optional<Wide> constant() const;

  /// The `factor` and `rest` for which this is unknown * factor + rest, where `rest` lacks the unknown.
  [[nodiscard]] std::pair<Polynomial, Polynomial> split(int unknown) const;
  [[nodiscard]] bool has(int unknown) const;
  /// With `value` in place of the unknown, once in each term.
  [[nodiscard]] Polynomial with(int unknown, const Polynomial& value) const;
  /// One that is negative for the same integers, and whose coefficients have no common divisor.
  [[nodiscard]] Polynomial tightened() const;

  friend Polynomial operator+(Polynomial a, const Polynomial& b);
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b);
  friend Polynomial operator-(const Polynomial& a, const Polynomial& b) { return a + b * -1; }
  bool operator==(const Polynomial&) const = default;
  bool operator<(const Polynomial& other) const { return terms_ < other.terms_; }

 private:
  void add(const Monomial& monomial, Wide coefficient);

  std::map<Monomial, Wide> terms_;
  bool overflowed_ = false;
};

/// Polynomials that are not negative.
using Facts = std::vector<Polynomial>;

/// What is known of an unknown, in terms of earlier ones.
struct Unknown {
  /// One of the values that it may be, and what holds if it is.
  struct Case {
    Polynomial value;
    Facts facts;
  };

  Bounds bounds;
  bool varies = true;  ///< It is not the same throughout a launch.
  Facts facts;
  std::vector<Case> cases;
  Facts provisos;  ///< What must be proved before the cases may be used.
  bool has_symbolic_divisor = false;
};

/// Whether the bounds of its unknowns alone show that `goal` is never negative.
bool is_plainly_true(const std::vector<Unknown>& unknowns, const Polynomial& goal);

/// The least number that the unknown is proved not to exceed.
std::int64_t proved_maximum(const std::vector<Unknown>& unknowns, int unknown);

/// Whether no goal is ever negative where `given` holds. False means that it is not known.
bool proves(const std::vector<Unknown>& unknowns, const Facts& given, const Facts& goals);

}  // namespace pellucid::ir
