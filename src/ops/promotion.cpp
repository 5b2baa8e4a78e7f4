#include "ops/promotion.h"

#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "ops/movement.h"
#include "pellucid/ir/scalar.h"

namespace pellucid::ops {
namespace {

int kind_of(DType dtype) {
  if (dtype == DType::Bool) return 0;
  return is_float(dtype) ? 2 : 1;
}

bool is_scalar_leaf(const Node& x) {
  const Node& leaf = x.is(Op::Cast) ? x[0] : x;
  return x.rank() == 0 && (leaf.is(Op::Const) || leaf.is(Op::Symbol) || leaf.dtype() == DType::Index);
}

/// Whether an integer type holds every value that an integer number may have.
bool holds(DType dtype, const Node& number) {
  if (number.dtype() == DType::UInt64 && number.min() < 0) return dtype == DType::UInt64;
  return number.bounds().within(ir::bounds_of(dtype)) && (is_signed(dtype) || number.min() >= 0);
}

DType type_in(std::string_view op, Domain domain, const Values& values) {
  DType dtype = promote(values);
  const auto is_number = [](const Value& value) { return value.number; };
  switch (domain) {
    case Domain::Numeric:
      if (dtype == DType::Bool) fail<TypeError>("{}: does not take bools. Convert them with astype.", op);
      return dtype;
    case Domain::Integral:
      if (is_float(dtype)) fail<TypeError>("{}: takes integers and bools, not {}", op, name_of(dtype));
      return dtype;
    case Domain::Integer:
      if (!is_integer(dtype)) fail<TypeError>("{}: takes integers, not {}", op, name_of(dtype));
      return dtype;
    case Domain::Float: return std::ranges::all_of(values, is_number) ? DType::Float64 : float_type(dtype);
    case Domain::Ordered:
      for (const Value& value : values) {
        if (value.number && is_integer(dtype) && !holds(dtype, value.node)) dtype = promote(dtype, value.node.dtype());
      }
      return dtype;
    case Domain::Logical: return DType::Bool;
    default: return dtype;
  }
}

Nodes shape_of(std::string_view op, const Values& values) {
  std::vector<Nodes> shapes;
  for (const Value& value : values) shapes.push_back(value.node.shape());
  return broadcast_shapes(op, shapes);
}

}  // namespace

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (is_half(a) && is_half(b)) return DType::Float32;
  if (is_signed(a) == is_signed(b)) return size_of(a) > size_of(b) ? a : b;
  if (is_signed(b)) std::swap(a, b);
  switch (std::max(size_of(a), 2 * size_of(b))) {
    case 2: return DType::Int16;
    case 4: return DType::Int32;
    case 8: return DType::Int64;
    default: return DType::Float64;
  }
}

DType own_type(const Value& value) {
  return value.number && is_float(value.node.dtype()) ? DType::Float32 : value.node.dtype();
}

DType promote(const Values& values) {
  std::optional<DType> tensors;
  DType numbers = DType::Bool;
  for (const Value& value : values) {
    const DType dtype = value.node.dtype();
    if (value.number) {
      numbers = std::max(numbers, dtype);
    } else {
      tensors = promote(tensors.value_or(dtype), dtype);
    }
  }
  if (!tensors) return numbers;
  if (kind_of(numbers) <= kind_of(*tensors)) return *tensors;
  return is_float(numbers) ? DType::Float32 : numbers;
}

Node convert(const Node& x, DType dtype) {
  if (x.is(Op::Const)) {
    const StandardFloats floats;
    const ir::Scalar value = ir::scalar_of(x);
    return ir::constant(dtype, ir::compute(Op::Cast, dtype, x.dtype(), {&value, 1}));
  }
  if (x.dtype() == DType::Float32 && is_half(dtype))
    return x.is(Op::Cast) && x[0].dtype() == dtype ? x[0] : Node(Op::Narrow, dtype, {x});
  return ir::cast(x, dtype);
}

Node convert(std::string_view op, const Value& value, DType dtype) {
  const Node& x = value.node;
  if (value.number && is_integer(dtype) && is_integer(x.dtype()) && !holds(dtype, x)) {
    const auto message = [&] {
      const std::string text = x.dtype() == DType::UInt64 && x.is(Op::Const)
                                   ? std::to_string(static_cast<std::uint64_t>(x.number()))
                                   : describe(x.is(Op::Cast) ? x[0] : x);
      return fmt::format("{}: the number {} does not fit in {}", op, text, name_of(dtype));
    };
    if (x.dtype() == DType::UInt64) throw ValueError(message());
    const ir::Bounds limits = ir::bounds_of(dtype);
    require(ir::le(is_signed(dtype) ? limits.min : 0, x) & ir::le(x, limits.max), message);
  }
  return convert(x, dtype);
}

Node settled(const Node& x) { return is_half(x.dtype()) ? ir::bitcast(ir::bitcast(x, DType::UInt16), x.dtype()) : x; }

Node source_for(std::string_view op, const Node& x, const Nodes& shape) {
  return is_scalar_leaf(x) ? x : broadcast_to(op, x, shape);
}

Node truth(const Node& x) { return x.dtype() == DType::Bool ? x : ir::logical_not(ir::eq(widen(x), 0)); }

Node elementwise(std::string_view op, Domain domain, const Values& values, const Definition& definition) {
  const DType stored = type_in(op, domain, values);
  const DType wide = domain == Domain::Stored ? stored : widened(stored);
  const Nodes shape = shape_of(op, values);
  Nodes operands;
  for (const Value& value : values) {
    Node x = domain == Domain::Logical ? truth(value.node) : value.node;
    if (domain == Domain::Ordered && is_half(stored)) x = value.number ? convert(x, stored) : settled(x);
    operands.push_back(source_for(op, convert(op, {x, value.number}, wide), shape));
  }
  const Node result = definition(operands, stored);
  return broadcast_to(op, is_float(result.dtype()) ? convert(result, stored) : result, shape);
}

Node where(const Value& condition, const Value& a, const Value& b) {
  DType dtype = promote({a, b});
  if (a.number && b.number && !condition.number && is_float(dtype)) dtype = DType::Float32;
  const Nodes shape = shape_of("where", {condition, a, b});
  const auto branch = [&](const Value& value) { return source_for("where", convert("where", value, dtype), shape); };
  return ir::where(source_for("where", truth(condition.node), shape), branch(a), branch(b));
}

}  // namespace pellucid::ops
