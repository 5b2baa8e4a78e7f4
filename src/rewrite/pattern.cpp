#include "pellucid/rewrite/pattern.h"

#include <algorithm>

#include "pellucid/ir/build.h"

namespace pellucid::ir {
namespace {

/// A part of the pattern that has yet to fit a node, and the parts after it.
struct Goal {
  const Pattern* pattern;
  const Node* node;
  const Goal* rest;
};

bool fits_alone(const Pattern& pattern, const Node& node) {
  const auto allows = [](const auto& allowed, auto value) {
    return allowed.empty() || std::ranges::find(allowed, value) != allowed.end();
  };
  if (!allows(pattern->ops, node.op()) || !allows(pattern->dtypes, node.dtype())) return false;
  if (const auto& value = pattern->value; value && !is_constant(node, *value)) return false;
  const auto& sources = pattern->sources;
  return !sources || node.size() == sources->size();
}

// Backtracks as deep as the pattern is, whatever the depth of the graph.
class Matcher {
 public:
  Matcher(const Node& root, const std::function<bool(const Match&)>& accept) : accept_(accept) {
    match_.matched = &root;
  }

  bool solve(const Goal* goal) {
    if (goal == nullptr) return accept_(match_);
    const Pattern& pattern = *goal->pattern;
    const Node& node = *goal->node;
    if (!fits_alone(pattern, node)) return false;
    if (pattern->variable < 0) return solve_sources(pattern, node, goal->rest);
    const Node*& bound = match_.variables.at(pattern->variable);
    if (bound != nullptr && *bound != node) return false;
    const Node* before = std::exchange(bound, &node);
    const bool solved = solve_sources(pattern, node, goal->rest);
    bound = before;
    return solved;
  }

 private:
  bool solve_sources(const Pattern& pattern, const Node& node, const Goal* rest) {
    const auto& sources = pattern->sources;
    if (!sources) return solve(rest);
    if (solve_first(*sources, node, sources->size(), rest)) return true;
    if (!is_commutative(node.op()) || sources->size() != 2 || node[0] == node[1]) return false;
    const Goal second{&sources->back(), &node[0], rest};
    const Goal first{&sources->front(), &node[1], &second};
    return solve(&first);
  }

  bool solve_first(const std::vector<Pattern>& sources, const Node& node, std::size_t count, const Goal* rest) {
    if (count == 0) return solve(rest);
    const Goal last{&sources[count - 1], &node[count - 1], rest};
    return solve_first(sources, node, count - 1, &last);
  }

  const std::function<bool(const Match&)>& accept_;
  Match match_;
};

}  // namespace

Pattern Pattern::bound_to(int variable) const {
  Data data = *data_;
  data.variable = variable;
  return Pattern(std::move(data));
}

Pattern Pattern::of(std::vector<DType> dtypes) const {
  Data data = *data_;
  data.dtypes = std::move(dtypes);
  return Pattern(std::move(data));
}

bool match(const Pattern& pattern, const Node& node, const std::function<bool(const Match&)>& accept) {
  const Goal goal{&pattern, &node, nullptr};
  return Matcher(node, accept).solve(&goal);
}

}  // namespace pellucid::ir
