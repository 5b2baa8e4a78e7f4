#pragma once

#include <concepts>
#include <optional>
#include <string>

#include "pellucid/ir/node.h"

/// Shorthand for making nodes. Nothing here checks, broadcasts, promotes or simplifies.
namespace pellucid::ir {

/// A constant, wrapped or rounded to its type.
Node constant(DType dtype, std::int64_t value);
Node constant(DType dtype, double value);
inline Node constant(DType dtype, int value) { return constant(dtype, std::int64_t{value}); }
inline Node index(std::int64_t value) { return constant(DType::Index, value); }
inline Node boolean(bool value) { return constant(DType::Bool, value ? 1 : 0); }

/// The value of an integer or bool constant.
std::optional<std::int64_t> integer_of(const Node& node);
/// Whether `node` is a constant, of any type, equal to `value`.
bool is_constant(const Node& node, double value);
/// What a reduction by `op` of no elements gives.
Node identity_of(Op op, DType dtype);

Node symbol(std::string name, std::int64_t min, std::int64_t max, std::int64_t multiple_of = 1);
Node tuple(Nodes items);
Node param(int slot, DType dtype, Nodes shape);
Node range(int id, const Node& extent);

/// An arithmetic node whose type follows from its sources.
Node apply(Op op, Nodes sources, Argument argument = {});

/// `x` itself if it has that type already.
Node cast(const Node& x, DType dtype);
Node bitcast(const Node& x, DType dtype);
inline Node where(const Node& condition, const Node& a, const Node& b) { return apply(Op::Where, {condition, a, b}); }
inline Node fma(const Node& a, const Node& b, const Node& c) { return apply(Op::Fma, {a, b, c}); }
inline Node operator-(const Node& x) { return apply(Op::Neg, {x}); }
inline Node logical_not(const Node& x) { return apply(Op::Xor, {x, boolean(true)}); }

/// One side of a binary op: a node, or a number that takes the other side's type.
class Operand {
 public:
  Operand(Node node) : node_(std::move(node)) {}
  Operand(std::integral auto value) : number_(static_cast<std::int64_t>(value)) {}
  Operand(double value) : number_(value) {}

  [[nodiscard]] Node beside(const Operand& other) const;

 private:
  Node node_;
  std::variant<std::int64_t, double> number_;
};

Node binary(Op op, const Operand& a, const Operand& b);
/// Div for floats, FloorDiv for integers.
Node operator/(const Operand& a, const Operand& b);
inline Node operator+(const Operand& a, const Operand& b) { return binary(Op::Add, a, b); }
inline Node operator-(const Operand& a, const Operand& b) { return binary(Op::Sub, a, b); }
inline Node operator*(const Operand& a, const Operand& b) { return binary(Op::Mul, a, b); }
inline Node operator%(const Operand& a, const Operand& b) { return binary(Op::Mod, a, b); }
inline Node operator&(const Operand& a, const Operand& b) { return binary(Op::And, a, b); }
inline Node operator|(const Operand& a, const Operand& b) { return binary(Op::Or, a, b); }
inline Node operator^(const Operand& a, const Operand& b) { return binary(Op::Xor, a, b); }
inline Node operator<<(const Operand& a, const Operand& b) { return binary(Op::Shl, a, b); }
inline Node operator>>(const Operand& a, const Operand& b) { return binary(Op::Shr, a, b); }
// Comparisons have names, since `==` asks whether two nodes are the same node.
inline Node lt(const Operand& a, const Operand& b) { return binary(Op::Lt, a, b); }
inline Node le(const Operand& a, const Operand& b) { return binary(Op::Le, a, b); }
inline Node eq(const Operand& a, const Operand& b) { return binary(Op::Eq, a, b); }
inline Node maximum(const Operand& a, const Operand& b) { return binary(Op::Max, a, b); }
inline Node minimum(const Operand& a, const Operand& b) { return binary(Op::Min, a, b); }
inline Node ceil_div(const Node& a, const Operand& b) { return (a + b - 1) / b; }

Node address(const Node& buffer, const Operand& offset);
/// A gate that is null or constantly true is left out. The alternative of a gated load is zero.
Node load(const Node& address, const Node& gate = {});
Node store(const Node& address, const Node& value, const Node& gate = {});
/// The gate of a Load or Store, or constant true.
Node gate_of(const Node& access);

/// A node without a value.
inline Node statement(Op op, Nodes sources = {}, Argument argument = {}) {
  return {op, DType::Void, std::move(sources), std::move(argument)};
}

}  // namespace pellucid::ir
