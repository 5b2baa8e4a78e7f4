#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "pellucid/ir/graph.h"
#include "spec/inequalities.h"

namespace pellucid::ir {

/// One lane of a node: an integer as a polynomial, or a bool as what follows from it.
struct Meaning {
  Polynomial value;
  Facts if_true;
  Facts if_false;
};

using Lanes = std::vector<Meaning>;

/// Turns integer and bool nodes into polynomials and facts.
class Algebra {
 public:
  /// The meaning of a node whose sources mean `sources`. What reads memory is a new unknown each time.
  Lanes meaning_of(const Node& node, const std::vector<const Lanes*>& sources);
  /// The meaning of an expression over symbols.
  const Meaning& on_host(const Node& expression);

  [[nodiscard]] const std::vector<Unknown>& unknowns() const { return unknowns_; }

 private:
  Meaning lane_of(const Node& node, const std::vector<const Meaning*>& sources);
  Polynomial integer_of(const Node& node, const std::vector<const Meaning*>& sources);
  Polynomial unless_wrapped(const Node& node, const Polynomial& exact, bool fits);
  Polynomial quotient(Polynomial x, Polynomial divisor, Bounds bounds);
  Polynomial remainder(const Polynomial& x, const Polynomial& divisor, const Bounds& of_x, Bounds bounds);
  /// The one unknown that stands for `op` of `a` and `b`. `fresh` says whether it has yet to be described.
  int unknown_for(Op op, const Polynomial& a, const Polynomial& b, Bounds bounds, bool& fresh);
  Polynomial add(Unknown unknown);
  [[nodiscard]] bool varies(const Polynomial& polynomial) const;

  std::vector<Unknown> unknowns_;
  std::map<std::tuple<Op, Polynomial, Polynomial>, int> derived_;
  std::map<Polynomial, std::pair<Polynomial, Polynomial>> quotients_;  ///< The dividend and divisor of each.
  NodeMap<Polynomial> given_;                                          ///< Symbols and launch indices.
  NodeMap<Lanes> host_;
};

}  // namespace pellucid::ir
