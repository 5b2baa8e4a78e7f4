#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "pellucid/ir/graph.h"
#include "pellucid/rewrite/pattern.h"

namespace pellucid::ir {

enum class Fidelity : std::uint8_t {
  Exact,     ///< Keeps every bit, except which NaN a NaN is.
  Rounding,  ///< Equal up to a few units in the last place, or to the node's Accuracy.
};

/// What a rule returns to leave its node alone.
inline const Node keep;

struct Rule {
  std::string name;
  Pattern pattern;
  Fidelity fidelity = Fidelity::Exact;
  std::function<Node(const Match&)> replace;
};

/// Rules in order of priority, indexed by the op at their root.
class RuleSet {
 public:
  RuleSet(std::vector<Rule> rules);

  [[nodiscard]] const std::vector<Rule>& rules() const { return rules_; }
  [[nodiscard]] RuleSet operator+(const RuleSet& later) const;

  /// What the first rule that changes `node` makes of it, or null. Sets `fired` to that rule.
  Node apply(const Node& node, const Rule*& fired) const;

 private:
  std::vector<Rule> rules_;
  std::array<std::vector<int>, kOpCount> by_op_;
};

/// Applies rules from the leaves up until none fits. It remembers its results for as long as it lives, so a pass
/// that rewrites many related graphs keeps one. Throws InternalError, naming the rules, if they loop.
class Rewriter {
 public:
  explicit Rewriter(const RuleSet& rules) : rules_(&rules) {}

  Node operator()(const Node& root);

 private:
  const RuleSet* rules_;
  NodeMap<Node> done_;
};

inline Node rewrite(const Node& root, const RuleSet& rules) { return Rewriter(rules)(root); }

}  // namespace pellucid::ir
