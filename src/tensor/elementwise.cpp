#include "pellucid/tensor/elementwise.h"

#include "base/fail.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "tensor/builder.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;
using ops::Domain;

Tensor unary(std::string_view op, Domain domain, const Tensor& x, Node (*definition)(const Node&)) {
  return map_elements(op, domain, {&x}, [=](const Nodes& in, DType /*stored*/) { return definition(in[0]); });
}

Tensor binary(std::string_view op, Domain domain, const Tensor& a, const Tensor& b,
              Node (*definition)(const Node&, const Node&)) {
  return map_elements(op, domain, {&a, &b},
                      [=](const Nodes& in, DType /*stored*/) { return definition(in[0], in[1]); });
}

Tensor approximated(Op op, const Tensor& x) {
  return map_elements(ir::name_of(op), Domain::Float, {&x},
                      [=](const Nodes& in, DType stored) { return ops::approximate(op, in, stored); });
}

template <Op kOp>
Node primitive(const Node& a, const Node& b) {
  return ir::apply(kOp, {a, b});
}

template <Node (*kCompare)(const Node&, const Node&)>
Node swapped(const Node& a, const Node& b) {
  return kCompare(b, a);
}

}  // namespace

DType result_type(DType a, DType b) { return ops::promote(a, b); }

DType result_type(const Tensors& tensors) {
  if (tensors.empty()) fail<ValueError>("result_type: needs at least one operand");
  ops::Values values;
  bool numbers_only = true;
  for (const Tensor& tensor : tensors) {
    values.push_back({tensor.node(), tensor.is_number()});
    numbers_only = numbers_only && tensor.is_number();
  }
  const DType dtype = ops::promote(values);
  return numbers_only && is_float(dtype) ? DType::Float32 : dtype;
}

bool can_cast(DType from, DType to) {
  return is_float(from) == is_float(to) && is_integer(from) == is_integer(to) && ops::promote(from, to) == to;
}

Tensor astype(const Tensor& x, DType dtype) {
  check_dtype("astype", dtype);
  Builder builder("astype");
  const Node node = builder.value(x).node;
  return builder.tensor(node.is(Op::Const) ? ops::convert(node, dtype) : ir::cast(node, dtype));
}

Tensor bitcast(const Tensor& x, DType dtype) {
  check_dtype("bitcast", dtype);
  return map_node("bitcast", x, [&](const Node& node) {
    if (size_of(dtype) != size_of(node.dtype()) || (dtype == DType::Bool) != (node.dtype() == DType::Bool)) {
      fail<TypeError>("bitcast: cannot see {} as {}", name_of(node.dtype()), name_of(dtype));
    }
    return ir::bitcast(node, dtype);
  });
}

Tensor abs(const Tensor& x) { return unary("abs", Domain::Any, x, ops::abs); }
Tensor ceil(const Tensor& x) { return unary("ceil", Domain::Any, x, ops::ceil); }
Tensor floor(const Tensor& x) { return unary("floor", Domain::Any, x, ops::floor); }
Tensor round(const Tensor& x) { return unary("round", Domain::Any, x, ops::round); }
Tensor trunc(const Tensor& x) { return unary("trunc", Domain::Any, x, ops::trunc); }
Tensor isfinite(const Tensor& x) { return unary("isfinite", Domain::Any, x, ops::isfinite); }
Tensor isinf(const Tensor& x) { return unary("isinf", Domain::Any, x, ops::isinf); }
Tensor isnan(const Tensor& x) { return unary("isnan", Domain::Any, x, ops::isnan); }
Tensor sign(const Tensor& x) { return unary("sign", Domain::Numeric, x, ops::sign); }
Tensor bitwise_invert(const Tensor& x) { return unary("bitwise_invert", Domain::Integral, x, ops::invert); }
Tensor logical_not(const Tensor& x) { return unary("logical_not", Domain::Logical, x, ops::invert); }
Tensor negative(const Tensor& x) {
  return unary("negative", Domain::Numeric, x, [](const Node& y) { return -y; });
}
Tensor square(const Tensor& x) {
  return unary("square", Domain::Numeric, x, [](const Node& y) { return y * y; });
}
Tensor reciprocal(const Tensor& x) {
  return unary("reciprocal", Domain::Float, x, [](const Node& y) { return 1 / y; });
}

Tensor positive(const Tensor& x) { return x; }
Tensor real(const Tensor& x) { return x; }
Tensor conj(const Tensor& x) { return x; }
Tensor imag(const Tensor& x) {
  return unary("imag", Domain::Stored, x, [](const Node& y) { return ops::like(y, 0); });
}

Tensor exp(const Tensor& x) { return approximated(Op::Exp, x); }
Tensor exp2(const Tensor& x) { return approximated(Op::Exp2, x); }
Tensor tanh(const Tensor& x) { return approximated(Op::Tanh, x); }
Tensor acos(const Tensor& x) { return unary("acos", Domain::Float, x, ops::acos); }
Tensor acosh(const Tensor& x) { return unary("acosh", Domain::Float, x, ops::acosh); }
Tensor asin(const Tensor& x) { return unary("asin", Domain::Float, x, ops::asin); }
Tensor asinh(const Tensor& x) { return unary("asinh", Domain::Float, x, ops::asinh); }
Tensor atan(const Tensor& x) { return unary("atan", Domain::Float, x, ops::atan); }
Tensor atanh(const Tensor& x) { return unary("atanh", Domain::Float, x, ops::atanh); }
Tensor cos(const Tensor& x) { return unary("cos", Domain::Float, x, ops::cos); }
Tensor cosh(const Tensor& x) { return unary("cosh", Domain::Float, x, ops::cosh); }
Tensor erf(const Tensor& x) { return unary("erf", Domain::Float, x, ops::erf); }
Tensor expm1(const Tensor& x) { return unary("expm1", Domain::Float, x, ops::expm1); }
Tensor log(const Tensor& x) { return unary("log", Domain::Float, x, ops::log); }
Tensor log10(const Tensor& x) { return unary("log10", Domain::Float, x, ops::log10); }
Tensor log1p(const Tensor& x) { return unary("log1p", Domain::Float, x, ops::log1p); }
Tensor log2(const Tensor& x) { return unary("log2", Domain::Float, x, ops::log2); }
Tensor rsqrt(const Tensor& x) { return unary("rsqrt", Domain::Float, x, ops::rsqrt); }
Tensor signbit(const Tensor& x) { return unary("signbit", Domain::Float, x, ops::signbit); }
Tensor sin(const Tensor& x) { return unary("sin", Domain::Float, x, ops::sin); }
Tensor sinh(const Tensor& x) { return unary("sinh", Domain::Float, x, ops::sinh); }
Tensor sqrt(const Tensor& x) { return unary("sqrt", Domain::Float, x, ops::sqrt); }
Tensor tan(const Tensor& x) { return unary("tan", Domain::Float, x, ops::tan); }

Tensor add(const Tensor& a, const Tensor& b) { return binary("add", Domain::Any, a, b, ops::add); }
Tensor multiply(const Tensor& a, const Tensor& b) { return binary("multiply", Domain::Any, a, b, ops::multiply); }
Tensor maximum(const Tensor& a, const Tensor& b) { return binary("maximum", Domain::Any, a, b, ops::maximum); }
Tensor minimum(const Tensor& a, const Tensor& b) { return binary("minimum", Domain::Any, a, b, ops::minimum); }
Tensor subtract(const Tensor& a, const Tensor& b) {
  return binary("subtract", Domain::Numeric, a, b, primitive<Op::Sub>);
}
Tensor divide(const Tensor& a, const Tensor& b) { return binary("divide", Domain::Float, a, b, primitive<Op::Div>); }
Tensor remainder(const Tensor& a, const Tensor& b) {
  return binary("remainder", Domain::Numeric, a, b, primitive<Op::Mod>);
}
Tensor floor_divide(const Tensor& a, const Tensor& b) {
  return binary("floor_divide", Domain::Numeric, a, b, ops::floor_divide);
}
Tensor pow(const Tensor& a, const Tensor& b) { return binary("pow", Domain::Numeric, a, b, ops::pow); }
Tensor atan2(const Tensor& a, const Tensor& b) { return binary("atan2", Domain::Float, a, b, ops::atan2); }
Tensor copysign(const Tensor& a, const Tensor& b) { return binary("copysign", Domain::Float, a, b, ops::copysign); }
Tensor hypot(const Tensor& a, const Tensor& b) { return binary("hypot", Domain::Float, a, b, ops::hypot); }
Tensor logaddexp(const Tensor& a, const Tensor& b) { return binary("logaddexp", Domain::Float, a, b, ops::logaddexp); }

Tensor bitwise_and(const Tensor& a, const Tensor& b) {
  return binary("bitwise_and", Domain::Integral, a, b, primitive<Op::And>);
}
Tensor bitwise_or(const Tensor& a, const Tensor& b) {
  return binary("bitwise_or", Domain::Integral, a, b, primitive<Op::Or>);
}
Tensor bitwise_xor(const Tensor& a, const Tensor& b) {
  return binary("bitwise_xor", Domain::Integral, a, b, primitive<Op::Xor>);
}
Tensor bitwise_left_shift(const Tensor& a, const Tensor& b) {
  return binary("bitwise_left_shift", Domain::Integer, a, b, primitive<Op::Shl>);
}
Tensor bitwise_right_shift(const Tensor& a, const Tensor& b) {
  return binary("bitwise_right_shift", Domain::Integer, a, b, primitive<Op::Shr>);
}
Tensor logical_and(const Tensor& a, const Tensor& b) {
  return binary("logical_and", Domain::Logical, a, b, primitive<Op::And>);
}
Tensor logical_or(const Tensor& a, const Tensor& b) {
  return binary("logical_or", Domain::Logical, a, b, primitive<Op::Or>);
}
Tensor logical_xor(const Tensor& a, const Tensor& b) {
  return binary("logical_xor", Domain::Logical, a, b, primitive<Op::Xor>);
}

Tensor equal(const Tensor& a, const Tensor& b) { return binary("equal", Domain::Ordered, a, b, primitive<Op::Eq>); }
Tensor not_equal(const Tensor& a, const Tensor& b) { return logical_not(equal(a, b)); }
Tensor less(const Tensor& a, const Tensor& b) { return binary("less", Domain::Ordered, a, b, ops::less); }
Tensor less_equal(const Tensor& a, const Tensor& b) {
  return binary("less_equal", Domain::Ordered, a, b, ops::less_equal);
}
Tensor greater(const Tensor& a, const Tensor& b) {
  return binary("greater", Domain::Ordered, a, b, swapped<ops::less>);
}
Tensor greater_equal(const Tensor& a, const Tensor& b) {
  return binary("greater_equal", Domain::Ordered, a, b, swapped<ops::less_equal>);
}

Tensor nextafter(const Tensor& a, const Tensor& b) {
  if (!is_float(result_type({a, b}))) fail<TypeError>("nextafter: takes floats, not {}", name_of(result_type({a, b})));
  return binary("nextafter", Domain::Stored, a, b, ops::nextafter);
}

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  Builder builder("where");
  const ops::Values values{builder.value(condition), builder.value(a), builder.value(b)};
  return builder.tensor_or_number(ops::where(values[0], values[1], values[2]));
}

Tensor clip(const Tensor& x, const Tensor& min, const Tensor& max) {
  const Tensor raised = min.defined() ? binary("clip", Domain::Any, x, min, ops::maximum) : x;
  return max.defined() ? binary("clip", Domain::Any, raised, max, ops::minimum) : raised;
}

Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c) {
  return map_elements("fma", Domain::Float, {&a, &b, &c},
                      [](const Nodes& in, DType /*stored*/) { return ir::fma(in[0], in[1], in[2]); });
}

Tensor& assign_result(Tensor& x, const Tensor& result) {
  if (x.is_number()) return x = result;
  const DType dtype = x.dtype();
  if (is_float(dtype) != is_float(result.dtype()) || is_integer(dtype) != is_integer(result.dtype())) {
    fail<TypeError>("compound assignment: cannot store {} in {}", name_of(result.dtype()), name_of(dtype));
  }
  return x = map_node("compound assignment", result, [&](const Node& node) {
           return ops::broadcast_to("compound assignment", ops::convert(node, dtype), x.node().shape());
         });
}

}  // namespace pellucid
