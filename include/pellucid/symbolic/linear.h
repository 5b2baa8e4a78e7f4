#pragma once

#include <cstdint>
#include <vector>

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// An index expression as a constant plus multiples of atoms, which are neither sums nor multiples themselves.
/// Products are multiplied out and terms are sorted, so equal polynomials give the same node.
struct Linear {
  struct Term {
    Node atom;
    std::int64_t factor = 0;
  };

  std::vector<Term> terms;
  std::int64_t constant = 0;

  static Linear of(const Node& expression);
  [[nodiscard]] Node node() const;

  /// Adds `factor` times `other`.
  void add(const Linear& other, std::int64_t factor = 1);
  [[nodiscard]] std::int64_t factor_of(const Node& atom) const;
  /// Whether each term of `part`, its constant aside, is a term of this sum.
  [[nodiscard]] bool contains(const Linear& part) const;
};

struct Division {
  Linear quotient;
  Linear rest;
};

/// Takes the multiples of `denominator` out of `numerator`, which equals quotient * denominator + rest.
Division divide(const Linear& numerator, const Linear& denominator);

/// The factors of a product, or the node itself.
Nodes factors_of(const Node& product);

/// The greatest number that is known to divide an index expression. 0 for the constant 0.
std::int64_t known_divisor(const Node& expression);

/// The `s` for which a simplified `expression` is `s * range` plus something that does not depend on the range. Null if
/// there is none, and 0 if the expression does not depend on the range.
Node stride_of(const Node& expression, const Node& range);

/// `numerator / denominator` if one polynomial divides the other term by term, else null.
Node exact_quotient(const Node& numerator, const Node& denominator);

}  // namespace pellucid::ir
