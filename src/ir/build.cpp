#include "pellucid/ir/build.h"

#include <limits>

#include "pellucid/ir/scalar.h"

namespace pellucid::ir {

Node constant(DType dtype, std::int64_t value) {
  if (!is_float(dtype)) return {Op::Const, dtype, {}, wrap_to(dtype, value)};
  const Scalar source = Scalar::of(value);
  return constant(dtype, compute(Op::Cast, dtype, DType::Int64, {&source, 1}));
}

Node constant(DType dtype, double value) {
  const Scalar source = Scalar::of(value);
  return constant(dtype, compute(Op::Cast, dtype, DType::Float64, {&source, 1}));
}

std::optional<std::int64_t> integer_of(const Node& node) {
  const auto* value = node.is(Op::Const) ? std::get_if<std::int64_t>(&node.argument()) : nullptr;
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

bool is_constant(const Node& node, double value) {
  if (!node.is(Op::Const)) return false;
  if (const auto* real = std::get_if<double>(&node.argument())) return *real == value;
  return static_cast<double>(node.number()) == value && (value >= 0 || is_signed(node.dtype()));
}

Node identity_of(Op op, DType dtype) {
  if (op == Op::Add || op == Op::Mul) return constant(dtype, op == Op::Mul ? 1 : 0);
  const double infinity = std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool) return boolean(op == Op::Min);
  return constant(dtype, op == Op::Min ? infinity : -infinity);  // The cast saturates for an integer type.
}

Node symbol(std::string name, std::int64_t min, std::int64_t max, std::int64_t multiple_of) {
  return {Op::Symbol, DType::Index, {}, SymbolInfo{std::move(name), min, max, multiple_of}};
}

Node tuple(Nodes items) { return statement(Op::Tuple, std::move(items)); }

Node param(int slot, DType dtype, Nodes shape) {
  return {Op::Param, dtype, {tuple(std::move(shape))}, std::int64_t{slot}};
}

Node range(int id, const Node& extent) { return {Op::Range, extent.type(), {extent}, std::int64_t{id}}; }

Node apply(Op op, Nodes sources, Argument argument) {
  Type type = sources.back().type();
  if (is_comparison(op)) type.dtype = DType::Bool;
  return {op, type, std::move(sources), std::move(argument)};
}

Node cast(const Node& x, DType dtype) { return x.dtype() == dtype ? x : Node(Op::Cast, {dtype, x.lanes()}, {x}); }

Node bitcast(const Node& x, DType dtype) { return x.dtype() == dtype ? x : Node(Op::Bitcast, {dtype, x.lanes()}, {x}); }

Node Operand::beside(const Operand& other) const {
  if (node_) return node_;
  const Type type = other.node_ ? other.node_.type() : Type(DType::Index);
  Node value = std::visit([&](auto number) { return constant(type.dtype, number); }, number_);
  return type.lanes == 1 ? value : Node(Op::Vector, type, Nodes(type.lanes, value));
}

Node binary(Op op, const Operand& a, const Operand& b) { return apply(op, {a.beside(b), b.beside(a)}); }

Node operator/(const Operand& a, const Operand& b) {
  return binary(is_float(a.beside(b).dtype()) ? Op::Div : Op::FloorDiv, a, b);
}

Node address(const Node& buffer, const Operand& offset) {
  return {Op::Index, buffer.type(), {buffer, offset.beside(0)}};
}

Node load(const Node& address, const Node& gate) {
  if (!gate || is_constant(gate, 1)) return {Op::Load, address.type(), {address}};
  return {Op::Load, address.type(), {address, Operand(0).beside(address), gate}};
}

Node store(const Node& address, const Node& value, const Node& gate) {
  return statement(Op::Store, !gate || is_constant(gate, 1) ? Nodes{address, value} : Nodes{address, value, gate});
}

Node gate_of(const Node& access) { return access.size() == 3 ? access[2] : boolean(true); }

}  // namespace pellucid::ir
