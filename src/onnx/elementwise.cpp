#include "onnx/operator.h"

namespace pellucid::onnx {
namespace {

template <Tensor (*kFunction)(const Tensor&)>
Tensor unary(const Call& c) {
  return kFunction(c[0]);
}

template <Tensor (*kFunction)(const Tensor&, const Tensor&)>
Tensor binary(const Call& c) {
  return kFunction(c[0], c[1]);
}

template <Tensor (*kFunction)(const Tensor&, const Tensor&)>
Tensor variadic(const Call& c) {
  Tensor result = c[0];
  for (std::size_t i = 1; i < c.inputs.size(); ++i) result = kFunction(result, c[i]);
  return result;
}

/// Whether rounding a quotient of integers down and rounding it towards zero differ.
Tensor rounds_away(const Tensor& a, const Tensor& b) { return (a % b != 0) & ((a < 0) != (b < 0)); }

Tensor quotient(const Call& c) {
  if (is_float(c[0].dtype())) return c[0] / c[1];
  return floor_divide(c[0], c[1]) + astype(rounds_away(c[0], c[1]), c[0].dtype());
}

Tensor mod(const Call& c) {
  if (!c.flag("fmod")) return c[0] % c[1];
  if (is_float(c[0].dtype())) return copysign(abs(c[0]) % abs(c[1]), c[0]);
  return c[0] % c[1] - where(rounds_away(c[0], c[1]), c[1], 0);
}

Tensor power(const Call& c) {
  const Tensor& x = c[0];
  // Exporters spell out the square of a norm and the cube of gelu in this way.
  if (c[1].ndim() <= x.ndim() && c.value(1).reals == Reals{2}) return x * x;
  if (c[1].ndim() <= x.ndim() && c.value(1).reals == Reals{3}) return x * x * x;
  const bool needs_double = !is_float(x.dtype()) && is_float(c[1].dtype());
  const DType dtype = needs_double ? DType::Float64 : is_float(x.dtype()) ? widened(x.dtype()) : DType::Int64;
  return astype(pow(astype(x, dtype), astype(c[1], dtype)), x.dtype());
}

Tensor clipped(const Call& c) {
  const Tensor low = c.has_attribute("min") ? Tensor(c.real("min", 0)) : c.input_or(1);
  const Tensor high = c.has_attribute("max") ? Tensor(c.real("max", 0)) : c.input_or(2);
  const Tensor raised = low.defined() ? maximum(c[0], low) : c[0];
  return high.defined() ? minimum(raised, high) : raised;
}

Tensor is_infinite(const Call& c) {
  return isinf(c[0]) & where(c[0] > 0, c.flag("detect_positive", true), c.flag("detect_negative", true));
}

Tensor elu(const Tensor& x, double alpha) { return where(x < 0, alpha * expm1(x), x); }
Tensor hard_sigmoid(const Tensor& x, double alpha, double beta) { return clip(x * alpha + beta, 0, 1); }

Tensor gelu(const Call& c) {
  return nn::gelu(c[0], {c.text("approximate") == "tanh" ? nn::Approximate::Tanh : nn::Approximate::None});
}

Tensor shrink(const Call& c) {
  const double bias = c.real("bias", 0);
  const double limit = c.real("lambd", 0.5);
  return astype(where(c[0] < -limit, c[0] + bias, where(c[0] > limit, c[0] - bias, 0)), c[0].dtype());
}

/// A scale or a zero point, which is one for the tensor, for each position along an axis, or for each block of them.
Tensor spread(const Call& c, const Tensor& parameter) {
  const std::int64_t block = c.integer("block_size", 0);
  if (block > 0) {
    const int axis = c.axis(1);
    return take(parameter, floor_divide(arange(c[0].shape(axis)), block), {axis});
  }
  return parameter.size() == 1 ? reshape(parameter, {}) : along(parameter, c.axis(1), c[0].ndim());
}

Tensor quantize(const Call& c) {
  const DType precision = c.dtype("precision", c[1].dtype());
  const Tensor scaled = astype(c[0], precision) / astype(spread(c, c[1]), precision);
  return quantized(scaled, c.has(2) ? spread(c, c[2]) : zeros({}, {c.dtype("output_dtype", DType::UInt8)}));
}

Tensor dequantize(const Call& c) {
  const Tensor steps = astype(c[0], DType::Int32) - (c.has(2) ? spread(c, c[2]) : Tensor(0));
  return astype(astype(steps, DType::Float32) * spread(c, c[1]), c.dtype("output_dtype", c[1].dtype()));
}

Tensors quantize_dynamically(const Call& c) {
  const Tensor low = minimum(min(c[0]), 0);
  const Tensor range = maximum(max(c[0]), 0) - low;
  const Tensor scale = where(range == 0, 1.0, range / 255);
  const Tensor zero_point = astype(round(-low / scale), DType::UInt8);
  return {quantized(c[0] / scale, zero_point), scale, zero_point};
}

Tensor reinterpreted(const Call& c) {
  const auto stored = [](DType dtype) { return dtype == DType::Bool ? DType::UInt8 : dtype; };
  const DType dtype = c.dtype("to", c[0].dtype());
  return astype(bitcast(astype(c[0], stored(c[0].dtype())), stored(dtype)), dtype);
}

constexpr Operator kOperators[] = {
    {"Abs", "", unary<abs>},
    {"Acos", "", unary<acos>},
    {"Acosh", "", unary<acosh>},
    {"Asin", "", unary<asin>},
    {"Asinh", "", unary<asinh>},
    {"Atan", "", unary<atan>},
    {"Atanh", "", unary<atanh>},
    {"BitwiseNot", "", unary<bitwise_invert>},
    {"Ceil", "", unary<ceil>},
    {"Cos", "", unary<cos>},
    {"Cosh", "", unary<cosh>},
    {"Erf", "", [](const Call& c) { return astype(erf(c[0]), c[0].dtype()); }},
    {"Exp", "", unary<exp>},
    {"Expm1", "", unary<expm1>},
    {"Floor", "", unary<floor>},
    {"Identity", "", [](const Call& c) { return c[0]; }},
    {"IsInf", "detect_negative detect_positive", is_infinite},
    {"IsNaN", "", unary<isnan>},
    {"Log", "", unary<log>},
    {"Log1p", "", unary<log1p>},
    {"Neg", "", unary<negative>},
    {"Not", "", unary<logical_not>},
    {"Reciprocal", "", unary<reciprocal>},
    {"Round", "", unary<round>},
    {"Sign", "", unary<sign>},
    {"Sin", "", unary<sin>},
    {"Sinh", "", unary<sinh>},
    {"Sqrt", "", unary<sqrt>},
    {"Tan", "", unary<tan>},
    {"Tanh", "", unary<tanh>},

    {"Add", "", binary<add>},
    {"And", "", binary<logical_and>},
    {"BitShift", "direction=LEFT|RIGHT",
     [](const Call& c) { return c.text("direction") == "LEFT" ? c[0] << c[1] : c[0] >> c[1]; }},
    {"BitwiseAnd", "", binary<bitwise_and>},
    {"BitwiseOr", "", binary<bitwise_or>},
    {"BitwiseXor", "", binary<bitwise_xor>},
    {"Clip", "max min", clipped},
    {"Div", "", quotient},
    {"Equal", "", binary<equal>},
    {"Greater", "", binary<greater>},
    {"GreaterOrEqual", "", binary<greater_equal>},
    {"Less", "", binary<less>},
    {"LessOrEqual", "", binary<less_equal>},
    {"Max", "", variadic<maximum>},
    {"Mean", "", [](const Call& c) { return variadic<add>(c) / c.inputs.size(); }},
    {"Min", "", variadic<minimum>},
    {"Mod", "fmod", mod},
    {"Mul", "", binary<multiply>},
    {"Or", "", binary<logical_or>},
    {"Pow", "", power},
    {"Sub", "", binary<subtract>},
    {"Sum", "", variadic<add>},
    {"Where", "", [](const Call& c) { return where(c[0], c[1], c[2]); }},
    {"Xor", "", binary<logical_xor>},

    {"Celu", "alpha", [](const Call& c) { return c.real("alpha", 1) * elu(c[0] / c.real("alpha", 1), 1); }},
    {"Elu", "alpha", [](const Call& c) { return elu(c[0], c.real("alpha", 1)); }},
    {"GeGLU", "approximate=none|tanh", [](const Call& c) { return gelu(c) * c[1]; }},
    {"Gelu", "approximate=none|tanh", gelu},
    {"HardSigmoid", "alpha beta",
     [](const Call& c) { return hard_sigmoid(c[0], c.real("alpha", 0.2), c.real("beta", 0.5)); }},
    {"HardSwish", "", [](const Call& c) { return c[0] * hard_sigmoid(c[0], 1.0 / 6, 0.5); }},
    {"LeakyRelu", "alpha", [](const Call& c) { return where(c[0] < 0, c[0] * c.real("alpha", 0.01), c[0]); }},
    {"Mish", "", [](const Call& c) { return c[0] * tanh(nn::softplus(c[0])); }},
    {"PRelu", "", [](const Call& c) { return where(c[0] < 0, c[0] * c[1], c[0]); }},
    {"Relu", "", unary<nn::relu>},
    {"Selu", "alpha gamma",
     [](const Call& c) {
       return c.real("gamma", 1.0507010221481323) * elu(c[0], c.real("alpha", 1.6732631921768188));
     }},
    {"Shrink", "bias lambd", shrink},
    {"Sigmoid", "", unary<nn::sigmoid>},
    {"Softplus", "", unary<nn::softplus>},
    {"Softsign", "", [](const Call& c) { return c[0] / (1 + abs(c[0])); }},
    {"SwiGLU", "alpha", [](const Call& c) { return c[0] * nn::sigmoid(c[0] * c.real("alpha", 1)) * c[1]; }},
    {"Swish", "alpha", [](const Call& c) { return c[0] * nn::sigmoid(c[0] * c.real("alpha", 1)); }},
    {"ThresholdedRelu", "alpha", [](const Call& c) { return where(c[0] > c.real("alpha", 1), c[0], 0); }},

    // `saturate` and `round_mode` concern only 8-bit floats, which are refused as types.
    {"BitCast", "to=type", reinterpreted},
    {"Cast", "round_mode saturate to=type", [](const Call& c) { return astype(c[0], c.dtype("to", c[0].dtype())); }},
    {"CastLike", "round_mode saturate", [](const Call& c) { return astype(c[0], c[1].dtype()); }},
    {"DequantizeLinear", "axis block_size output_dtype=type", dequantize},
    {"DynamicQuantizeLinear", "", quantize_dynamically},
    {"QuantizeLinear", "axis block_size output_dtype=type precision=type saturate", quantize},
};

}  // namespace

Operators elementwise_operators() { return kOperators; }

}  // namespace pellucid::onnx
