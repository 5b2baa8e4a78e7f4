#include "bindings.h"
#include "pellucid/tensor/array.h"

namespace pellucid::python {
namespace {

template <class... Operands>
struct Entry {
  const char* name;
  Tensor (*function)(const Operands&...);
  const char* doc;
};

const std::initializer_list<Entry<Tensor>> kUnary = {
    {"abs", abs, "The absolute value."},
    {"acos", acos, "The inverse cosine."},
    {"acosh", acosh, "The inverse hyperbolic cosine."},
    {"asin", asin, "The inverse sine."},
    {"asinh", asinh, "The inverse hyperbolic sine."},
    {"atan", atan, "The inverse tangent."},
    {"atanh", atanh, "The inverse hyperbolic tangent."},
    {"bitwise_invert", bitwise_invert, "Every bit flipped."},
    {"ceil", ceil, "Rounded up."},
    {"conj", conj, "The conjugate, which is the number itself."},
    {"cos", cos, "The cosine."},
    {"cosh", cosh, "The hyperbolic cosine."},
    {"erf", erf, "The error function."},
    {"exp", exp, "e ** x."},
    {"exp2", exp2, "2 ** x."},
    {"expm1", expm1, "exp(x) - 1, accurate near 0."},
    {"floor", floor, "Rounded down."},
    {"imag", imag, "The imaginary part, which is 0."},
    {"isfinite", isfinite, "Whether it is neither infinite nor NaN."},
    {"isinf", isinf, "Whether it is infinite."},
    {"isnan", isnan, "Whether it is NaN."},
    {"log", log, "The natural logarithm."},
    {"log10", log10, "The logarithm to base 10."},
    {"log1p", log1p, "log(1 + x), accurate near 0."},
    {"log2", log2, "The logarithm to base 2."},
    {"logical_not", logical_not, "Whether it is 0."},
    {"matrix_transpose", matrix_transpose, "With the last two axes swapped."},
    {"negative", negative, "-x."},
    {"positive", positive, "+x."},
    {"real", real, "The real part, which is the number itself."},
    {"reciprocal", reciprocal, "1 / x."},
    {"round", round, "Rounded to the nearest whole number, with ties to even."},
    {"rsqrt", rsqrt, "1 / sqrt(x)."},
    {"sign", sign, "-1, 0 or 1, and NaN for NaN."},
    {"signbit", signbit, "Whether the sign bit is set."},
    {"sin", sin, "The sine."},
    {"sinh", sinh, "The hyperbolic sine."},
    {"sqrt", sqrt, "The square root."},
    {"square", square, "x * x."},
    {"tan", tan, "The tangent."},
    {"tanh", tanh, "The hyperbolic tangent."},
    {"trunc", trunc, "Rounded towards 0."},
    {"unique_values", unique_values, "The distinct elements, sorted."},
};

const std::initializer_list<Entry<Tensor, Tensor>> kBinary = {
    {"add", add, "x1 + x2."},
    {"atan2", atan2, "The angle of the point (x2, x1)."},
    {"bitwise_and", bitwise_and, "x1 & x2."},
    {"bitwise_left_shift", bitwise_left_shift, "x1 << x2."},
    {"bitwise_or", bitwise_or, "x1 | x2."},
    {"bitwise_right_shift", bitwise_right_shift, "x1 >> x2."},
    {"bitwise_xor", bitwise_xor, "x1 ^ x2."},
    {"copysign", copysign, "The magnitude of x1 with the sign of x2."},
    {"divide", divide, "x1 / x2."},
    {"equal", equal, "x1 == x2."},
    {"floor_divide", floor_divide, "x1 // x2, which for integers is 0 where x2 is."},
    {"greater", greater, "x1 > x2."},
    {"greater_equal", greater_equal, "x1 >= x2."},
    {"hypot", hypot, "sqrt(x1 ** 2 + x2 ** 2), without overflow."},
    {"less", less, "x1 < x2."},
    {"less_equal", less_equal, "x1 <= x2."},
    {"logaddexp", logaddexp, "log(exp(x1) + exp(x2)), without overflow."},
    {"logical_and", logical_and, "Whether neither is 0."},
    {"logical_or", logical_or, "Whether either is not 0."},
    {"logical_xor", logical_xor, "Whether just one is not 0."},
    {"matmul", matmul, "x1 @ x2."},
    {"maximum", maximum, "The greater one, or NaN if either is."},
    {"minimum", minimum, "The lesser one, or NaN if either is."},
    {"multiply", multiply, "x1 * x2."},
    {"nextafter", nextafter, "The next float after x1 towards x2."},
    {"not_equal", not_equal, "x1 != x2."},
    {"pow", pow, "x1 ** x2."},
    {"remainder", remainder, "x1 % x2, with the sign of x2."},
    {"subtract", subtract, "x1 - x2."},
};

void bind_elementwise(nb::module_& core) {
  for (const auto& entry : kUnary) {
    core.def(entry.name, [function = entry.function](const Operand& x) { return function(x); }, "x"_a, entry.doc);
  }
  for (const auto& entry : kBinary) {
    core.def(
        entry.name, [function = entry.function](const Operand& a, const Operand& b) { return function(a, b); }, "x1"_a,
        "x2"_a, entry.doc);
  }
  core.def(
      "where", [](const Operand& condition, const Operand& a, const Operand& b) { return where(condition, a, b); },
      "condition"_a, "x1"_a, "x2"_a, "x1 where the condition holds, and x2 elsewhere.");
  core.def(
      "clip", [](const Operand& x, const Operand& low, const Operand& high) { return clip(x, low, high); }, "x"_a,
      "min"_a = nb::none(), "max"_a = nb::none(), "Limited to a range.");
  core.def(
      "fma", [](const Operand& a, const Operand& b, const Operand& c) { return fma(a, b, c); }, "x1"_a, "x2"_a, "x3"_a,
      "x1 * x2 + x3, rounded once where the hardware can.");
  core.def(
      "astype",
      [](const Operand& x, const DTypeArgument& to, bool /*copy*/, const DeviceArgument& device) {
        return asarray(astype(x, to.dtype.value_or(x->dtype())), {.device = device.name});
      },
      "x"_a, "dtype"_a, nb::kw_only(), "copy"_a = true, "device"_a = nb::none(),
      "Converted to another type. A float becomes an integer by truncating and saturating, and NaN becomes 0.");
  core.def("bitcast", &bitcast, "x"_a, "dtype"_a, "The same bits as another type of the same width.");
  core.def("_result_type",
           [](const std::vector<Operand>& operands) { return result_type(Tensors(operands.begin(), operands.end())); });
  core.def("_can_cast", &can_cast);
}

const Binding binding(bind_elementwise);

}  // namespace
}  // namespace pellucid::python
