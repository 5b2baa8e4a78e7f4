#include "ops/neural.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/fail.h"
#include "ops/calls.h"
#include "ops/contraction.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "pellucid/base/decisions.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Node wide_float(const Node& x) { return convert(x, widened(float_type(x.dtype()))); }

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

Node transposed(const Node& x) { return swap_axes("attention", x, -1, -2); }

/// The softmax of the scores is weights * share.
struct Attended {
  Node products;
  Node weights;
  Node share;
};

Attended attend(const Node& q, const Node& k, const Node& keep, const Node& bias, const Node& scale) {
  const std::string_view op = "attention";
  const int keys = q.rank() - 1;
  const Node products = wide_matmul(op, q, transposed(k));
  Node scores = products * source_for(op, scale, products.shape());
  if (!ir::is_constant(bias, 0)) scores = scores + bias;
  if (!ir::is_constant(keep, 1)) scores = ir::where(keep, scores, like(scores, -kInfinity));
  const Node greatest = detached(reduce(Op::Max, scores, {keys}));
  const Node empty = ir::eq(greatest, -kInfinity);
  const Node shift = ir::where(empty, like(scores, 0), greatest);
  const Node weights = approximate(Op::Exp, {scores - spread(shift, scores)}, q.dtype());
  // Dividing by 0 in a row without keys would make a second derivative NaN.
  const Node total = ir::where(empty, like(scores, 1), reduce(Op::Add, weights, {keys}));
  return {products, weights, ir::where(empty, like(scores, 0), 1 / total)};
}

Node attention_call(const Node& q, const Node& k, const Node& v, const Node& keep, const Node& bias,
                    const Node& scale) {
  const std::string_view op = "attention";
  const Attended attended = attend(q, k, keep, bias, scale);
  const Node mixed = wide_matmul(op, attended.weights, v);
  const Node definition = mixed * spread(attended.share, mixed);
  return {Op::Call, definition.dtype(), {definition, q, k, v, keep, bias, scale}, std::string(op)};
}

/// How many heads of q share one of k and v.
Node group_of(const Node& q, const Node& k, const Node& v) {
  const auto message = [&] {
    return fmt::format(
        "attention: q {}, k {} and v {} are not [batch, heads, queries, d], [batch, kv_heads, keys, d] and "
        "[batch, kv_heads, keys, dv], where kv_heads divides heads",
        describe(q.shape()), describe(k.shape()), describe(v.shape()));
  };
  const std::string_view op = "attention";
  if (q.rank() < 2 || k.rank() != q.rank() || v.rank() != q.rank() || !agree(op, q.shape().back(), k.shape().back()) ||
      !agree(op, k.shape()[k.rank() - 2], v.shape()[v.rank() - 2])) {
    throw ValueError(message());
  }
  if (q.rank() == 2) return index(1);
  const Node& heads = q.shape()[q.rank() - 3];
  const Node& shared = k.shape()[k.rank() - 3];
  if (!agree(op, shared, v.shape()[v.rank() - 3])) throw ValueError(message());
  if (heads == shared || is_one(shared) || is_one(heads)) return index(1);
  require(ir::lt(0, shared) & ir::eq(heads % shared, 0), message);
  return ir::simplify(heads / shared);
}

Nodes batch_of(const Node& x) { return {x.shape().begin(), x.shape().end() - 2}; }

Nodes followed_by(Nodes batch, const Node& rows, const Node& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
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
  const double slope = std::sqrt(2 / std::numbers::pi);
  const Node half = x * 0.5;
  const Node inner = x * ir::fma(x * x, like(x, 0.044715 * slope), like(x, slope));
  return ir::fma(half, approximate(Op::Tanh, {inner}, stored), half);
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

Node attention(const Node& q, const Node& k, const Node& v, const Node& mask, bool causal, const Node& scale) {
  const std::string_view op = "attention";
  const DType dtype = promote(promote(q.dtype(), k.dtype()), v.dtype());
  if (!is_float(dtype)) fail<TypeError>("attention: takes floats, not {}", name_of(dtype));
  if (mask && is_integer(mask.dtype())) {
    fail<TypeError>("attention: a mask holds bools to keep or floats to add, not {}", name_of(mask.dtype()));
  }
  if (scale && scale.rank() != 0) fail<ValueError>("attention: the scale is a number, not {}", describe(scale.shape()));
  const DType wide = widened(dtype);
  const Node group = group_of(q, k, v);
  const bool grouped = !is_one(group);
  const int heads = q.rank() - 3;
  const auto as_q = [&](const Node& x) {
    return grouped ? with_extent(batch_of(x), heads, q.shape()[heads]) : batch_of(x);
  };
  const Nodes batch = broadcast_shapes(op, {batch_of(q), as_q(k), as_q(v)});
  Nodes inner = batch;
  if (grouped) {
    inner.back() = k.shape()[heads];
    inner.push_back(group);
  }

  const Node& queries = q.shape()[q.rank() - 2];
  const Node& keys = k.shape()[k.rank() - 2];
  const Node& depth = q.shape().back();
  const Nodes square = followed_by(inner, queries, keys);
  const auto per_head = [&](std::string_view what, const Node& x, const Node& columns) {
    return reshape(broadcast_to(what, x, followed_by(batch, queries, columns)), followed_by(inner, queries, columns));
  };
  const auto per_group = [&](const Node& x, const Node& columns) {
    return broadcast_to(op, convert(grouped ? unsqueeze(x, heads + 1) : x, dtype), followed_by(inner, keys, columns));
  };

  Node keep = ir::boolean(true);
  Node bias = ir::constant(wide, 0);
  if (mask && mask.dtype() == DType::Bool) keep = per_head("attention: mask", mask, keys);
  if (mask && is_float(mask.dtype())) bias = per_head("attention: mask", convert(mask, wide), keys);
  if (causal && !is_one(queries)) {
    const int last = static_cast<int>(square.size()) - 1;
    const Node earlier = ir::le(iota(square, last), iota(square, last - 1) + ir::simplify(keys - queries));
    keep = keep.rank() == 0 ? earlier : earlier & keep;
  }
  const Node factor = convert(scale ? scale : ir::simplify(rsqrt(convert(depth, DType::Float64))), wide);
  const Node result = attention_call(per_head(op, convert(q, dtype), depth), per_group(k, depth),
                                     per_group(v, v.shape().back()), keep, bias, factor);
  return reshape(convert(result, dtype), followed_by(batch, queries, v.shape().back()));
}

Nodes attention_gradients(const Node& call, const Node& seed) {
  const std::string_view op = "attention";
  const Node& q = call[1];
  const Node& k = call[2];
  const Node& v = call[3];
  const Attended attended = attend(q, k, call[4], call[5], call[6]);
  publish({.site = "gradient",
           .op = std::string(op),
           .chose = fmt::format("stored scores {}", describe(attended.products.shape())),
           .instead_of = "streaming over the keys",
           .because = "no schedule family computes the gradients of attention",
           .slow_path = true});
  // Operands are rounded to the type of q, so that 16-bit products use matrix instructions.
  const auto product = [&](const Node& a, const Node& b) {
    return wide_matmul(op, convert(a, q.dtype()), convert(b, q.dtype()));
  };
  const auto scaled = [&](const Node& x) { return convert(x * source_for(op, call[6], x.shape()), q.dtype()); };
  const Node probabilities = attended.weights * spread(attended.share, attended.weights);
  const Node expected = reduce(Op::Add, seed * call, {call.rank() - 1});
  const Node scores = probabilities * (product(seed, transposed(v)) - spread(expected, probabilities));
  const Node narrow = convert(scores, q.dtype());
  return {{},
          scaled(product(narrow, k)),
          scaled(product(transposed(narrow), q)),
          convert(product(transposed(convert(probabilities, q.dtype())), seed), q.dtype()),
          {},
          scores,
          scores * attended.products};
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
  const Node log_total = log(reduce(Op::Add, exp(shifted), {classes}));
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
    loss = log_total - (wide_float(take_along_axis(logits, position, classes)) - greatest);
  }
  if (label_smoothing > 0) {
    loss = loss * (1 - label_smoothing) + (log_total - average(shifted, {classes})) * label_smoothing;
  }
  return {reshape(ir::where(counted, loss, like(loss, 0)), rows), reshape(ir::cast(counted, loss.dtype()), rows)};
}

}  // namespace pellucid::ops
