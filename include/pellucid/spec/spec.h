#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/error.h"
#include "pellucid/rewrite/pattern.h"

namespace pellucid::ir {

enum class Answer : std::uint8_t { Accept, Reject, Pass };

/// A pattern and a function that only looks. Where the pattern binds in several ways, any Accept accepts the node,
/// and otherwise any Reject refuses it.
struct SpecRule {
  std::string name;
  Pattern pattern;
  std::function<Answer(const Match&)> answer;
};

/// A rule that decides on every node that its pattern matches.
SpecRule spec_rule(std::string name, Pattern pattern, std::function<bool(const Match&)> predicate);

/// Says which nodes are legal. The first rule that does not pass decides, and a node that none accepts is refused.
class Spec {
 public:
  struct Judgement {
    bool accepted = false;
    const SpecRule* rule = nullptr;  ///< Null if no rule decided.
  };

  Spec(std::string name, std::vector<SpecRule> rules);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::vector<SpecRule>& rules() const { return rules_; }
  /// This spec's name and rules, followed by the rules of `later`.
  [[nodiscard]] Spec operator+(const Spec& later) const;

  /// Judges the node alone, not its sources.
  [[nodiscard]] Judgement judge(const Node& node) const;

 private:
  std::string name_;
  std::vector<SpecRule> rules_;
  std::array<std::vector<int>, kOpCount> by_op_;
};

class VerificationFailed : public InternalError {
 public:
  /// `rule` is empty if no rule decided, and `pass` if it is not known.
  VerificationFailed(Node node, std::string_view spec, std::string rule, std::string_view pass);

  [[nodiscard]] const Node& node() const { return node_; }
  [[nodiscard]] const std::string& rule() const { return rule_; }

 private:
  Node node_;
  std::string rule_;
};

inline bool accepts(const Spec& spec, const Node& node) { return spec.judge(node).accepted; }

/// Throws VerificationFailed for the first node under `root`, in dependency order, that the spec refuses. `pass` names
/// the pass that ran last.
void type_verify(const Spec& spec, const Node& root, std::string_view pass = {});

/// The same for the listed nodes alone, in the order given.
void verify_list(const Spec& spec, std::span<const Node> nodes, std::string_view pass = {});

}  // namespace pellucid::ir
