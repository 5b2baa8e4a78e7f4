#include "ops/neural.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/fail.h"
#include "ops/calls.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace pellucid::ops {
namespace {

/// A value for each row, repeated over the rows of `x`.
Node spread(const Node& rows, const Node& x) { return broadcast_to("broadcast", rows, x.shape()); }

Node below_maximum(const Node& x, int axis) { return x - spread(detached(reduce(Op::Max, x, {axis})), x); }

bool same_shape(std::string_view op, std::span<const Node> a, std::span<const Node> b) {
  return std::ranges::equal(a, b, [&](const Node& x, const Node& y) { return agree(op, x, y); });
}

/// The last axes of `x`, which the weight and the bias of a norm span.
Ints normalised_axes(std::string_view op, const Node& x, const Nodes& parameters) {
  std::size_t count = 1;
  for (const Node& parameter : parameters) {
    if (parameter) count = std::max(count, parameter.shape().size());
  }
  if (x.rank() == 0) fail<ValueError>("{}: the input has no axis", op);
  for (const Node& parameter : parameters) {
    if (parameter &&
        (count > x.shape().size() || !same_shape(op, std::span(x.shape()).last(count), parameter.shape()))) {
      fail<ValueError>("{}: a weight or bias of shape {} does not fit the last axes of {}", op,
                       describe(parameter.shape()), describe(x.shape()));
    }
  }
  Ints axes = normal_axes(op, {}, x.rank());
  axes.erase(axes.begin(), axes.end() - static_cast<std::ptrdiff_t>(count));
  return axes;
}

Node normalise(const Node& x, const Ints& axes, const Node& weight, const Node& bias, double eps) {
  const auto wide = [&](const Node& parameter) { return spread(convert(parameter, x.dtype()), x); };
  Node unit = x * spread(rsqrt(average(x * x, axes) + eps), x);
  if (weight && bias) return ir::fma(unit, wide(weight), wide(bias));
  if (weight) return unit * wide(weight);
  return bias ? unit + wide(bias) : unit;
}

constexpr double kGeluLinear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

Node tanh_of_gelu(const Node& x, DType stored) {
  return approximate(Op::Tanh, {x * ir::fma(x * x, like(x, kGeluCubic), like(x, kGeluLinear))}, stored);
}

}  // namespace

Node sigmoid(const Node& x, DType stored) {
  return approximate(Op::Div, {like(x, 1), 1 + approximate(Op::Exp, {-x}, stored)}, stored);
}

Node silu(const Node& x, DType stored) {
  return approximate(Op::Div, {x, 1 + approximate(Op::Exp, {-x}, stored)}, stored);
}

Node softplus(const Node& x) { return ir::maximum(x, 0) + log1p(exp(-abs(x))); }

Node gelu(const Node& x, DType stored) {
  const Node half = x * 0.5;
  return ir::fma(half, approximate(Op::Erf, {x * (std::numbers::sqrt2 / 2)}, stored), half);
}

Node gelu_tanh(const Node& x, DType stored) {
  const Node half = x * 0.5;
  return named("gelu_tanh", ir::fma(half, tanh_of_gelu(x, stored), half), {x});
}

Node gelu_tanh_slope(const Node& x) {
  const Node t = tanh_of_gelu(x, x.is(Op::Cast) ? x[0].dtype() : x.dtype());
  const Node rate = x * ir::fma(x * x, like(x, 1.5 * kGeluCubic), like(x, 0.5 * kGeluLinear));
  return ir::fma(rate, ir::fma(-t, t, like(x, 1)), ir::fma(t, like(x, 0.5), like(x, 0.5)));
}

Node softmax(const Node& x, int axis) {
  axis = normal_axis("softmax", axis, x.rank());
  const Node weights = approximate(Op::Exp, {below_maximum(wide_float(x), axis)}, x.dtype());
  return convert(weights * spread(1 / reduce(Op::Add, weights, {axis}), x), float_type(x.dtype()));
}

Node log_softmax(const Node& x, int axis) {
  axis = normal_axis("log_softmax", axis, x.rank());
  const Node shifted = below_maximum(wide_float(x), axis);
  return convert(shifted - spread(log(reduce(Op::Add, exp(shifted), {axis})), x), float_type(x.dtype()));
}

Node embedding(const Node& ids, const Node& weight) {
  check_indices("embedding", ids);
  if (weight.rank() != 2) fail<ValueError>("embedding: the weight {} is not a matrix", describe(weight.shape()));
  if (is_unsigned(ids.dtype())) return take("embedding", weight, ids, 0);
  // A negative id would count from the end, so it is sent past the table instead.
  const Node wide = convert(ids, DType::Int64);
  return take("embedding", weight, ir::where(ir::lt(wide, 0), convert(weight.shape()[0], DType::Int64), wide), 0);
}

Node layer_norm(const Node& x, const Node& weight, const Node& bias, double eps) {
  const Ints axes = normalised_axes("layer_norm", x, {weight, bias});
  const Node wide = wide_float(x);
  return convert(normalise(wide - spread(average(wide, axes), x), axes, weight, bias, eps), float_type(x.dtype()));
}

Node rms_norm(const Node& x, const Node& weight, double eps) {
  const Ints axes = normalised_axes("rms_norm", x, {weight});
  return convert(normalise(wide_float(x), axes, weight, {}, eps), float_type(x.dtype()));
}

Node dropout(const Node& x, const Node& noise, double p) {
  const Node wide = wide_float(x);
  return convert(wide * ir::where(ir::le(p, noise), like(wide, p < 1 ? 1 / (1 - p) : 0), like(wide, 0)),
                 float_type(x.dtype()));
}

Node exp_for(const Node& shifted, const Node& x) {
  const bool widened = shifted.is(Op::Sub) && shifted[0].is(Op::Cast) && is_half(shifted[0][0].dtype());
  return widened ? approximate(Op::Exp, {x}, shifted[0][0].dtype()) : exp(x);
}

Losses cross_entropy(const Node& logits, const Node& targets, std::int64_t ignore_index, double label_smoothing) {
  const std::string_view op = "cross_entropy";
  if (!(label_smoothing >= 0 && label_smoothing <= 1)) {
    fail<ValueError>("{}: label_smoothing is {}, which is not in [0, 1]", op, label_smoothing);
  }
  const int classes = normal_axis(op, -1, logits.rank());
  const Nodes rows(logits.shape().begin(), logits.shape().end() - 1);
  const bool soft = is_float(targets.dtype());
  if (!same_shape(op, soft ? logits.shape() : rows, targets.shape())) {
    fail<ValueError>("{}: the targets {} do not fit the logits {}, whose last axis is the classes", op,
                     describe(targets.shape()), describe(logits.shape()));
  }
  const Node wide = wide_float(logits);
  const Node greatest = detached(reduce(Op::Max, wide, {classes}));
  const Node shifted = wide - spread(greatest, wide);
  const Node log_total = named("log_total", log(reduce(Op::Add, exp_for(shifted, shifted), {classes})), {shifted});
  Node loss;
  Node counted = spread(ir::boolean(true), greatest);
  if (soft) {
    loss =
        reduce(Op::Add, spread(convert(targets, wide.dtype()), wide) * (spread(log_total, wide) - shifted), {classes});
  } else {
    check_indices(op, targets);
    const Node target = spread(unsqueeze(convert(targets, DType::Int64), classes), greatest);
    counted = ir::logical_not(ir::eq(target, ignore_index));
    const Node outside = convert(logits.shape().back(), DType::Int64);
    const Node position = ir::where(counted, ir::where(ir::lt(target, 0), outside, target), like(target, 0));
    // The target is picked as the row goes by, so that nothing needs the logits afterwards.
    const Node labels =
        convert(iota(logits.shape(), classes), logits.shape().back().max() <= INT32_MAX ? DType::Int32 : DType::Int64);
    const Node hit = ir::eq(labels, spread(take_along_axis(labels, position, classes), wide));
    loss = log_total - reduce(Op::Add, ir::where(hit, shifted, like(shifted, 0)), {classes});
  }
  if (label_smoothing > 0) {
    loss = loss * (1 - label_smoothing) + (log_total - average(shifted, {classes})) * label_smoothing;
  }
  return {reshape(ir::where(counted, loss, like(loss, 0)), rows), reshape(ir::cast(counted, loss.dtype()), rows)};
}

}  // namespace pellucid::ops
