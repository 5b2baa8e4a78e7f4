#include "pellucid/rewrite/rewrite.h"

#include <set>

#include "base/fail.h"

namespace pellucid::ir {
namespace {

/// How many replacements may be open at once, each made from a part of the one before.
constexpr std::size_t kFuel = 1000;

struct Frame {
  Node node;
  std::size_t next = 0;  ///< The first source that has yet to be rewritten.
  Node rebuilt;          ///< The node over its rewritten sources, once a rule has fired on that.
  Node replacement;
  const Rule* rule = nullptr;
};

[[noreturn]] void report_loop(const std::vector<Frame>& stack) {
  std::set<std::string> names;
  std::size_t seen = 0;
  for (const Frame& frame : stack) {
    if (frame.rule != nullptr && ++seen > kFuel / 2) names.insert(frame.rule->name);
  }
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  fail<InternalError>("rewriting a {} does not end. These rules loop: {}", name_of(stack.back().node.op()), list);
}

}  // namespace

RuleSet::RuleSet(std::vector<Rule> rules) : rules_(std::move(rules)) {
  for (int i = 0; i < static_cast<int>(rules_.size()); ++i) {
    const std::vector<Op>& ops = rules_[i].pattern->ops;
    for (const Op op : ops) by_op_.at(static_cast<std::size_t>(op)).push_back(i);
    if (!ops.empty()) continue;
    for (std::vector<int>& list : by_op_) list.push_back(i);
  }
}

RuleSet RuleSet::operator+(const RuleSet& later) const {
  std::vector<Rule> all = rules_;
  all.insert(all.end(), later.rules_.begin(), later.rules_.end());
  return all;
}

Node RuleSet::apply(const Node& node, const Rule*& fired) const {
  Node result;
  const std::function<bool(const Match&)> changes = [&result, &fired](const Match& found) {
    result = fired->replace(found);
    return result && result != found.root();
  };
  for (const int i : by_op_.at(static_cast<std::size_t>(node.op()))) {
    fired = &rules_[i];
    if (match(fired->pattern, node, changes)) return result;
  }
  fired = nullptr;
  return {};
}

Node Rewriter::operator()(const Node& root) {
  if (const auto known = done_.find(root); known != done_.end()) return known->second;
  std::vector<Frame> stack{{.node = root}};
  std::size_t open_replacements = 0;
  const auto finish = [&](const Node& rebuilt, const Node& result) {
    done_.emplace(rebuilt, result);
    done_.emplace(stack.back().node, result);
    stack.pop_back();
  };
  while (!stack.empty()) {
    Frame& top = stack.back();
    if (top.replacement) {
      --open_replacements;
      finish(Node(top.rebuilt), Node(done_.at(top.replacement)));
    } else if (top.next < top.node.size()) {
      if (Node source = top.node[top.next++]; !done_.contains(source)) stack.push_back({.node = std::move(source)});
    } else {
      Nodes sources = top.node.sources();
      for (Node& source : sources) source = done_.at(source);
      const Node rebuilt = top.node.with_sources(std::move(sources));
      if (const auto known = done_.find(rebuilt); known != done_.end()) {
        finish(rebuilt, Node(known->second));
      } else if (Node replacement = rules_->apply(rebuilt, top.rule)) {
        if (++open_replacements > kFuel) report_loop(stack);
        top.rebuilt = rebuilt;
        top.replacement = replacement;
        if (!done_.contains(replacement)) stack.push_back({.node = std::move(replacement)});
      } else {
        finish(rebuilt, rebuilt);
      }
    }
  }
  return done_.at(root);
}

}  // namespace pellucid::ir
