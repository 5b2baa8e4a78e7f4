#include "pellucid/spec/spec.h"

#include "base/fail.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"

namespace pellucid::ir {
namespace {

std::string refusal(const Node& node, std::string_view spec, std::string_view rule, std::string_view pass) {
  std::string sources;
  for (const Node& source : node.sources()) {
    sources += fmt::format("{}{} {}", sources.empty() ? "" : ", ", name_of(source.op()), name_of(source.type()));
  }
  return fmt::format("{}the {} spec refuses {} {} ({}): {}\n  {}", pass.empty() ? "" : fmt::format("after {}, ", pass),
                     spec, name_of(node.op()), name_of(node.type()), sources,
                     rule.empty() ? "no rule accepts it" : fmt::format("it breaks the rule '{}'", rule), summary(node));
}

}  // namespace

SpecRule spec_rule(std::string name, Pattern pattern, std::function<bool(const Match&)> predicate) {
  return {std::move(name), std::move(pattern),
          [holds = std::move(predicate)](const Match& m) { return holds(m) ? Answer::Accept : Answer::Reject; }};
}

Spec::Spec(std::string name, std::vector<SpecRule> rules) : name_(std::move(name)), rules_(std::move(rules)) {
  for (int i = 0; i < std::ssize(rules_); ++i) {
    const std::vector<Op>& ops = rules_[i].pattern->ops;
    for (const Op op : ops) by_op_.at(static_cast<std::size_t>(op)).push_back(i);
    if (!ops.empty()) continue;
    for (std::vector<int>& candidates : by_op_) candidates.push_back(i);
  }
}

Spec Spec::operator+(const Spec& later) const {
  std::vector<SpecRule> all = rules_;
  all.insert(all.end(), later.rules_.begin(), later.rules_.end());
  return {name_, std::move(all)};
}

Spec::Judgement Spec::judge(const Node& node) const {
  for (const int i : by_op_[static_cast<std::size_t>(node.op())]) {
    const SpecRule& rule = rules_[i];
    bool rejected = false;
    const bool accepted = match(rule.pattern, node, [&](const Match& m) {
      const Answer answer = rule.answer(m);
      rejected = rejected || answer == Answer::Reject;
      return answer == Answer::Accept;
    });
    if (accepted || rejected) return {accepted, &rule};
  }
  return {};
}

VerificationFailed::VerificationFailed(Node node, std::string_view spec, std::string rule, std::string_view pass)
    : InternalError(refusal(node, spec, rule, pass)), node_(std::move(node)), rule_(std::move(rule)) {}

void type_verify(const Spec& spec, const Node& root, std::string_view pass) { verify_list(spec, toposort(root), pass); }

void verify_list(const Spec& spec, std::span<const Node> nodes, std::string_view pass) {
  for (const Node& node : nodes) {
    const Spec::Judgement judgement = spec.judge(node);
    if (judgement.accepted) continue;
    throw VerificationFailed(node, spec.name(), judgement.rule != nullptr ? judgement.rule->name : "", pass);
  }
}

}  // namespace pellucid::ir
