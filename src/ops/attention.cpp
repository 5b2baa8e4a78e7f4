#include "ops/attention.h"

#include <limits>
#include <numbers>

#include "base/fail.h"
#include "ops/calls.h"
#include "ops/contraction.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/rebuild.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;

constexpr std::string_view kOp = "attention";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Node spread(const Node& rows, const Node& x) { return source_for(kOp, rows, x.shape()); }
Node transposed(const Node& x) { return swap_axes(kOp, x, -1, -2); }

Node streamed_call(Streamed kind, const Node& definition, Nodes operands) {
  operands.insert(operands.begin(), definition);
  return {Op::Call, definition.dtype(), std::move(operands), std::string(call_name(kind))};
}

Node masked(const Node& keep, const Node& x, double otherwise) {
  return ir::is_constant(keep, 1) ? x : ir::where(keep, x, like(x, otherwise));
}

/// Without a bias, which may be as low as a float goes, a query's peak and total fit in one number.
bool is_plain(const Node& bias) { return ir::is_constant(bias, 0); }

/// Then 16-bit weights take one multiply-add and one exp2.
bool uses_base_two(const Node& bias, DType stored) { return is_plain(bias) && is_half(stored); }

Node unless_empty(const Node& peak, const Node& x, double otherwise) {
  return ir::where(ir::eq(peak, -kInfinity), like(x, otherwise), x);
}

/// The softmax of the scores is weights / total.
struct Softmax {
  Node peak;
  Node weights;
  Node total;
};

/// Among the operands of an Output, or null.
Node fill_of(const Nodes& operands) { return operands.size() == kFillSource ? operands.back() : Node(); }

/// From the operands of an Output.
Softmax softmax_of(const Nodes& in) {
  const auto& [q, k, keep, bias, scale] = std::array{in[0], in[1], in[3], in[4], in[5]};
  const int keys = q.rank() - 1;
  const Node products = wide_matmul(kOp, q, transposed(k));
  const Node scores = attention_score(products, keep, bias, spread(scale, products), fill_of(in));
  const Node peak = detached(reduce(Op::Max, scores, {keys}));
  const Node weights = approximate(Op::Exp, {scores - spread(unless_empty(peak, peak, 0), scores)}, q.dtype());
  return {peak, weights, reduce(Op::Add, weights, {keys})};
}

/// Dividing by 0 in a row without keys would make a second derivative NaN.
Node share_of(const Node& peak, const Node& total) { return unless_empty(peak, 1 / unless_empty(peak, total, 1), 0); }

Node attention_call(const Nodes& operands) {
  const Softmax softmax = softmax_of(operands);
  const Node mixed = wide_matmul(kOp, softmax.weights, operands[2]);
  const Node share = fill_of(operands) ? 1 / softmax.total : share_of(softmax.peak, softmax.total);
  return streamed_call(Streamed::Output, mixed * spread(share, mixed), operands);
}

/// The Output below the result of `attention`.
Node output_call(Node result) {
  while (!streamed_kind(result)) result = Node(result[0]);
  return result;
}

/// The operands of an Output, or of a known one.
Nodes operands_of(const Node& call) { return {call[1], call[2], call[3], call[4], call[5], call[6]}; }

AttentionStatistics statistics_of(const Node& call) {
  if (!streamed_kind(call)) return {call[7], call[8]};
  const Softmax softmax = softmax_of(operands_of(call));
  return {detached(streamed_call(Streamed::Peak, softmax.peak, operands_of(call))),
          streamed_call(Streamed::Total, softmax.total, operands_of(call))};
}

/// What the gradients mix rows by.
struct Slopes {
  Node probabilities;
  Node scores;
};

/// Operands are rounded to the type of q, so that 16-bit products use matrix instructions.
Node rounded_product(const Node& a, const Node& b, DType stored) { return wide_matmul(kOp, convert(a, stored), b); }

/// From the operands of a gradient's Call.
Slopes slopes_of(const Nodes& in) {
  const auto& [q, k, v, keep, bias, scale, slope, shift, share, expected] =
      std::array{in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7], in[8], in[9]};
  const Node square = wide_matmul(kOp, q, transposed(k));
  const Node probabilities = attention_probability(square, keep, bias, spread(scale, square), spread(shift, square),
                                                   spread(share, square), q.dtype());
  const Node excess = rounded_product(slope, transposed(v), q.dtype()) - spread(expected, square);
  return {probabilities, masked(keep, probabilities * excess, 0)};
}

Node gradient_call(Streamed kind, const Slopes& slopes, const Nodes& operands) {
  const Node& weights = kind == Streamed::ValueGradient ? slopes.probabilities : slopes.scores;
  const Node mixed = rounded_product(kind == Streamed::QueryGradient ? weights : transposed(weights), operands.back(),
                                     operands.front().dtype());
  return streamed_call(kind, mixed, operands);
}

/// How many heads of q share one of k and v.
Node group_of(const Node& q, const Node& k, const Node& v) {
  const auto message = [&] {
    return fmt::format(
        "attention: q {}, k {} and v {} are not [batch, heads, queries, d], [batch, kv_heads, keys, d] and "
        "[batch, kv_heads, keys, dv], where kv_heads divides heads",
        describe(q.shape()), describe(k.shape()), describe(v.shape()));
  };
  const std::string_view op = kOp;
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

Node attention_score(const Node& product, const Node& keep, const Node& bias, const Node& scale, const Node& fill) {
  const Node score = is_plain(bias) ? product * scale : product * scale + bias;
  return fill && !ir::is_constant(keep, 1) ? ir::where(keep, score, fill) : masked(keep, score, -kInfinity);
}

Node attention_probability(const Node& product, const Node& keep, const Node& bias, const Node& scale,
                           const Node& shift, const Node& share, DType stored) {
  if (uses_base_two(bias, stored)) {
    const Node exponent = ir::fma(product, scale * std::numbers::log2e, -shift);
    return approximate(Op::Exp2, {masked(keep, exponent, -kInfinity)}, stored);
  }
  // A hidden key has no weight, also where its query's statistics are NaN.
  const Node exponent = attention_score(product, ir::boolean(true), bias, scale) - shift;
  const Node weight = approximate(Op::Exp, {masked(keep, exponent, -kInfinity)}, stored);
  return is_plain(bias) ? weight : weight * masked(keep, share, 0);
}

Node attention(const Node& q, const Node& k, const Node& v, const Node& mask, bool causal, const Node& scale) {
  const std::string_view op = kOp;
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
  // Heads of size 0 have scores of 0, which an infinite scale would make NaN.
  const Node terms = convert(ir::simplify(ir::maximum(depth, 1)), DType::Float64);
  const Node factor = convert(scale ? scale : ir::simplify(rsqrt(terms)), wide);
  const Node result = attention_call({per_head(op, convert(q, dtype), depth), per_group(k, depth),
                                      per_group(v, v.shape().back()), keep, bias, factor});
  return reshape(convert(result, dtype), followed_by(batch, queries, v.shape().back()));
}

Node softmax_attention(const Node& q, const Node& k, const Node& v, const Node& keep, const Node& bias,
                       const Node& scale, const Node& fill) {
  const DType dtype = promote(promote(q.dtype(), k.dtype()), v.dtype());
  const Nodes square = with_extent(q.shape(), q.rank() - 1, k.shape()[k.rank() - 2]);
  const auto per_score = [&](const Node& x) { return x.is(Op::Const) ? x : broadcast_to(kOp, x, square); };
  return attention_call({convert(q, dtype), convert(k, dtype), convert(v, dtype), per_score(keep), per_score(bias),
                         scale, per_score(fill)});
}

Node attention_in_shares(const Nodes& operands) {
  const Softmax softmax = softmax_of(operands);
  const Node outputs = attention_call(operands);
  // Spread first, so that all three reductions have one shape, and fit one kernel.
  const Node peaks = spread(streamed_call(Streamed::Peak, softmax.peak, operands), outputs);
  const Node totals = spread(streamed_call(Streamed::Total, softmax.total, operands), outputs);
  const Node peak = reduce(Op::Max, peaks, {0});
  const Node weights = totals * ir::apply(Op::Exp, {peaks - spread(unless_empty(peak, peak, 0), peaks)});
  const Node total = reduce(Op::Add, weights, {0});
  // With a fill, a share whose scores are all -inf is NaN, which counts only if every share is so.
  const Node result = fill_of(operands) ? reduce(Op::Add, unless_empty(peaks, weights * outputs, 0), {0}) / total
                                        : reduce(Op::Add, weights * outputs, {0}) * share_of(peak, total);
  return reshape(result, {result.shape().begin() + 1, result.shape().end()});
}

AttentionStatistics attention_statistics(const Node& result) {
  const auto [peak, total] = statistics_of(output_call(result));
  const Nodes queries(result.shape().begin(), result.shape().end() - 1);
  return {reshape(peak, queries), reshape(total, queries)};
}

Node known_attention(const Node& result, const Node& output, const AttentionStatistics& known) {
  const Node call = output_call(result);
  const auto fitted = [&](const Node& x, const Nodes& given, const Nodes& shape) {
    return convert(reshape(broadcast_to(kOp, x, given), shape), call.dtype());
  };
  Nodes sources = operands_of(call);
  sources.insert(sources.begin(), fitted(output, result.shape(), call.shape()));
  for (const Node& each : {known.peak, known.total}) {
    sources.push_back(fitted(each, {result.shape().begin(), result.shape().end() - 1},
                             with_extent(call.shape(), call.rank() - 1, index(1))));
  }
  return reshape(convert(Node(Op::Call, call.dtype(), sources, std::string("known_attention")), result.dtype()),
                 result.shape());
}

Nodes attention_gradients(const Node& call, const Node& seed) {
  Nodes operands = operands_of(call);
  const auto& [q, k, v, keep, bias, scale] = std::array{call[1], call[2], call[3], call[4], call[5], call[6]};
  const DType stored = q.dtype();
  const auto [peak, total] = statistics_of(call);
  Node shift = unless_empty(peak, is_plain(bias) ? peak + log(unless_empty(peak, total, 1)) : peak, 0);
  if (uses_base_two(bias, stored)) shift = shift * std::numbers::log2e;
  const Node share = is_plain(bias) ? like(total, 1) : share_of(peak, total);

  const bool was_widened = seed.is(Op::Cast) && seed[0].dtype() == stored;
  const Node slope = was_widened ? seed[0] : convert(seed, stored);
  const Node expected = reduce(Op::Add, widen(slope) * widen(convert(call, stored)), {call.rank() - 1});

  operands.insert(operands.end(), {slope, shift, share, expected, Node()});
  const Slopes slopes = slopes_of(operands);
  const auto mix = [&](Streamed kind, const Node& rows) {
    operands.back() = rows;
    return gradient_call(kind, slopes, operands);
  };
  const Node of_q = mix(Streamed::QueryGradient, k);
  const Node of_k = mix(Streamed::KeyGradient, q);
  const Node of_v = mix(Streamed::ValueGradient, slope);
  const auto scaled = [&](const Node& x) { return convert(x * spread(scale, x), stored); };
  return {{}, scaled(of_q), scaled(of_k), convert(of_v, stored), {}, slopes.scores, of_q * widen(q), {}, {}};
}

Node rebuilt_attention(const Node& call, const Nodes& operands) {
  const Streamed kind = streamed_kind(call).value();
  if (is_gradient(kind)) return gradient_call(kind, slopes_of(operands), operands);
  if (kind == Streamed::Output) return attention_call(operands);
  const Softmax softmax = softmax_of(operands);
  return streamed_call(kind, kind == Streamed::Peak ? softmax.peak : softmax.total, operands);
}

std::string_view call_name(Streamed kind) {
  constexpr std::array<std::string_view, 6> kNames{"attention",
                                                   "attention_peak",
                                                   "attention_total",
                                                   "attention_query_gradient",
                                                   "attention_key_gradient",
                                                   "attention_value_gradient"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::optional<Streamed> streamed_kind(const Node& node) {
  if (!node.is(Op::Call) || !node.as<std::string>().starts_with(kOp)) return std::nullopt;
  for (int i = 0; i <= static_cast<int>(Streamed::ValueGradient); ++i) {
    if (node.as<std::string>() == call_name(static_cast<Streamed>(i))) return static_cast<Streamed>(i);
  }
  return std::nullopt;
}

}  // namespace pellucid::ops
