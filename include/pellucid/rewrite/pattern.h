#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// Describes nodes: a run-time value that is matched, listed and instantiated.
class Pattern {
 public:
  static constexpr int kMaxVariables = 8;

  struct Data {
    std::vector<Op> ops;        ///< Empty: any op.
    std::vector<DType> dtypes;  ///< Empty: any type.
    std::optional<std::vector<Pattern>> sources;
    std::optional<double> value;  ///< The node is a constant with this value.
    int variable = -1;            ///< The node is bound to this variable, and equals an earlier binding of it.
  };

  /// Any node.
  Pattern() : Pattern(Data{}) {}
  explicit Pattern(Data data) : data_(std::make_shared<const Data>(std::move(data))) {}
  /// A node with one of the ops, whatever its sources.
  Pattern(Op op) : Pattern(Data{.ops = {op}}) {}
  explicit Pattern(std::vector<Op> ops) : Pattern(Data{.ops = std::move(ops)}) {}
  /// A node with exactly these sources, in either order if the op is commutative.
  Pattern(Op op, std::vector<Pattern> sources) : Pattern(Data{.ops = {op}, .sources = std::move(sources)}) {}
  Pattern(std::vector<Op> ops, std::vector<Pattern> sources)
      : Pattern(Data{.ops = std::move(ops), .sources = std::move(sources)}) {}
  /// A constant of any type.
  Pattern(int value) : Pattern(Data{.ops = {Op::Const}, .value = value}) {}

  /// Any node, bound to variable `number`.
  static Pattern variable(int number) { return Pattern().bound_to(number); }

  [[nodiscard]] Pattern bound_to(int variable) const;
  [[nodiscard]] Pattern of(std::vector<DType> dtypes) const;

  const Data* operator->() const { return data_.get(); }

 private:
  std::shared_ptr<const Data> data_;
};

inline Pattern operator+(const Pattern& a, const Pattern& b) { return {Op::Add, {a, b}}; }
inline Pattern operator-(const Pattern& a, const Pattern& b) { return {Op::Sub, {a, b}}; }
inline Pattern operator*(const Pattern& a, const Pattern& b) { return {Op::Mul, {a, b}}; }
inline Pattern operator/(const Pattern& a, const Pattern& b) { return {Op::FloorDiv, {a, b}}; }
inline Pattern operator%(const Pattern& a, const Pattern& b) { return {Op::Mod, {a, b}}; }
inline Pattern operator&(const Pattern& a, const Pattern& b) { return {Op::And, {a, b}}; }
inline Pattern operator|(const Pattern& a, const Pattern& b) { return {Op::Or, {a, b}}; }
inline Pattern operator^(const Pattern& a, const Pattern& b) { return {Op::Xor, {a, b}}; }

/// One way in which a pattern fits a node. It borrows from that node.
struct Match {
  const Node* matched = nullptr;
  std::array<const Node*, Pattern::kMaxVariables> variables{};

  [[nodiscard]] const Node& root() const { return *matched; }
  const Node& operator[](const Pattern& variable) const { return *variables.at(variable->variable); }
};

/// Calls `accept` with each way in which `pattern` fits `node`, until it returns true. Returns whether it did.
bool match(const Pattern& pattern, const Node& node, const std::function<bool(const Match&)>& accept);

}  // namespace pellucid::ir
