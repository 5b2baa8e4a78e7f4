#include <cmath>

#include "onnx/operator.h"

namespace pellucid::onnx {
namespace {

double epsilon(const Call& c) { return c.real("epsilon", 1e-5F); }

/// An input that has an element for each channel.
Tensor per_channel(const Call& c, std::size_t input) { return along(wide(c[input]), 1, c[0].ndim()); }

struct Standardized {
  Tensor values;
  Tensor mean;
  Tensor inverse_deviation;
};

Standardized standardized(const Tensor& x, int first_axis, double epsilon) {
  const ReduceOptions over{axes_between(first_axis, x.ndim()), true};
  const Tensor center = mean(wide(x), over);
  const Tensor inverse = rsqrt(mean(square(wide(x) - center), over) + epsilon);
  return {(wide(x) - center) * inverse, center, inverse};
}

Tensors batch_norm(const Call& c) {
  const auto normalized = [&](const Tensor& center, const Tensor& variance) {
    const Tensor factor = along(wide(c[1]) * rsqrt(wide(variance) + epsilon(c)), 1, c[0].ndim());
    return astype((wide(c[0]) - along(center, 1, c[0].ndim())) * factor + per_channel(c, 2), c[0].dtype());
  };
  if (!c.flag("training_mode")) return {normalized(c[3], c[4])};
  std::vector<int> axes = axes_between(2, c[0].ndim());
  axes.push_back(0);
  const Tensor center = mean(wide(c[0]), {axes});
  const Tensor variance = var(wide(c[0]), {axes});
  const double momentum = c.real("momentum", 0.9);
  const auto running = [&](const Tensor& old, const Tensor& now) {
    return astype(old * momentum + now * (1 - momentum), old.dtype());
  };
  return {normalized(center, variance), running(c[3], center), running(c[4], variance)};
}

Tensor instance_norm(const Call& c) {
  return astype(standardized(c[0], 2, epsilon(c)).values * per_channel(c, 1) + per_channel(c, 2), c[0].dtype());
}

Tensor group_norm(const Call& c) {
  const Size groups = c.integer("num_groups");
  const Size each = size_between(c[0], 1, c[0].ndim()) / groups;
  const Tensor x = standardized(reshape(c[0], {c[0].shape(0), groups, each}), 2, epsilon(c)).values;
  // Before opset 21, the scale and the bias have an element for each group.
  const Tensor y = c.node.opset < 21 ? x * along(c[1], 1, 3) + along(c[2], 1, 3)
                                     : reshape(x, c[0].shape()) * per_channel(c, 1) + per_channel(c, 2);
  return astype(reshape(y, c[0].shape()), c[0].dtype());
}

/// A scale or a bias in the shape of the normalised axes, which is how `nn` takes it. Nothing if it has more axes.
std::optional<Tensor> over_normalized_axes(const Call& c, std::size_t input) {
  const Shape shape = c[0].shape();
  const Shape last(shape.begin() + c.axis(-1), shape.end());
  if (!c.has(input)) return Tensor();
  return c[input].ndim() <= std::ssize(last) ? std::optional(broadcast_to(c[input], last)) : std::nullopt;
}

Tensors layer_norm(const Call& c) {
  const std::optional<Tensor> scale = over_normalized_axes(c, 1);
  const std::optional<Tensor> bias = over_normalized_axes(c, 2);
  if (scale && bias && c.has(1) && !c.wants(1) && !c.wants(2)) return {nn::layer_norm(c[0], *scale, *bias, epsilon(c))};
  const Standardized x = standardized(c[0], c.axis(-1), epsilon(c));
  return {astype(x.values * c[1] + c.input_or(2, 0), c[0].dtype()), astype(x.mean, DType::Float32),
          astype(x.inverse_deviation, DType::Float32)};
}

Tensor rms_norm(const Call& c) {
  const Tensor x = wide(c[0]);
  const Tensor mean_square = mean(square(x), {axes_between(c.axis(-1), x.ndim()), true});
  return astype(x * rsqrt(mean_square + epsilon(c)) * c[1], c[1].dtype());
}

Tensor lp_norm(const Call& c) {
  const Tensor x = wide(c[0]);
  const SumOptions over{c.axis(-1), true};
  const Tensor norm = c.integer("p", 2) == 1 ? sum(abs(x), over) : sqrt(sum(square(x), over));
  return astype(where(norm == 0, 0, x / norm), c[0].dtype());
}

Tensor mean_variance_norm(const Call& c) {
  std::vector<int> axes = axes_in(c.has_attribute("axes") ? c.list("axes", 1) : Shape{0, 2, 3}, c[0].ndim());
  if (axes.empty()) axes = axes_between(0, c[0].ndim());
  const Tensor x = wide(c[0]);
  return astype((x - mean(x, {axes, true})) / (stddev(x, {axes, true}) + c.real("epsilon", 1e-9)), c[0].dtype());
}

Tensor local_response_norm(const Call& c) {
  const std::int64_t size = c.integer("size");
  if (size < 1) fail<ValueError>("size cannot be {}", size);
  const Size channels = c[0].shape(1);
  std::vector<std::pair<Size, Size>> widths(c[0].ndim(), {0, 0});
  widths[1] = {(size - 1) / 2, size / 2};
  const Tensor windows = expand_dims(arange(channels), 1) + arange(size);
  const Tensor mean_square = mean(take(pad(square(wide(c[0])), widths), windows, {1}), {2});
  const Tensor divisor = pow(c.real("bias", 1) + c.real("alpha", 1e-4) * mean_square, c.real("beta", 0.75));
  return astype(c[0] / divisor, c[0].dtype());
}

Tensors dropout(const Call& c) {
  if (c.has(2) && c.size_in(2).value() != 0 && (!c.has(1) || c.reals_in(1) != Reals{0})) {
    fail<ValueError>("training_mode is not supported");
  }
  return {c[0], ones(c[0].shape(), {c.node.opset < 10 ? c[0].dtype() : DType::Bool})};
}

Tensor likelihood_loss(const Call& c, const Tensor& log_probabilities) {
  const Tensor target = astype(c[1], DType::Int64);
  const Tensor counts =
      c.has_attribute("ignore_index") ? target != c.integer("ignore_index") : ones(target.shape(), {DType::Bool});
  const Tensor label = where(counts, target, 0);
  const Tensor weight = where(counts, c.has(2) ? take(wide(c[2]), label) : Tensor(1.0), 0);
  const Tensor picked = squeeze(take_along_axis(wide(log_probabilities), expand_dims(label, 1), {1}), 1);
  const Tensor loss = where(counts, -picked * weight, 0);
  const std::string reduction = c.text("reduction", "mean");
  return astype(reduction == "none" ? loss : reduction == "sum" ? sum(loss) : sum(loss) / sum(weight), c[0].dtype());
}

Tensors cross_entropy(const Call& c) {
  const Tensor log_probabilities = precise_log_softmax(c[0], {1});
  return {likelihood_loss(c, log_probabilities), log_probabilities};
}

/// [batch, heads, length, size], from that or from [batch, length, heads * size].
Tensor split_heads(const Call& c, const Tensor& x, std::string_view attribute) {
  if (x.ndim() == 4) return x;
  const Size heads = c.integer(attribute);
  return swapaxes(reshape(x, {x.shape(0), x.shape(1), heads, x.shape(2) / heads}), 1, 2);
}

/// Back to the layout of the first input.
Tensor merge_heads(const Call& c, const Tensor& x) {
  const Tensor y = astype(x, c[0].dtype());
  return c[0].ndim() == 4 ? y : reshape(swapaxes(y, 1, 2), {y.shape(0), y.shape(2), y.shape(1) * y.shape(3)});
}

Tensor rotary_embedding(const Call& c) {
  const Tensor x = split_heads(c, c[0], "num_heads");
  const std::int64_t given = c.integer("rotary_embedding_dim", 0);
  const Size rotated = given == 0 ? x.shape(3) : given;
  const auto table = [&](std::size_t input) { return expand_dims(c.has(3) ? take(c[input], c[3]) : c[input], 1); };
  const bool interleaved = c.flag("interleaved");
  const Tensor a = slice_along(x, 3, interleaved ? Slice{0, rotated, 2} : Slice{0, rotated / 2});
  const Tensor b = slice_along(x, 3, interleaved ? Slice{1, rotated, 2} : Slice{rotated / 2, rotated});
  const Tensor pairs = stack({table(1) * a - table(2) * b, table(2) * a + table(1) * b}, {interleaved ? 4 : 3});
  const Tensor turned = reshape(pairs, {x.shape(0), x.shape(1), x.shape(2), rotated});
  return merge_heads(c, concat({turned, slice_along(x, 3, {rotated})}, {3}));
}

/// What Attention adds to its scores. It holds nothing if every query sees every key alike.
Tensor attention_bias(const Call& c, const Size& queries, const Size& keys) {
  const DType dtype = c[0].dtype();
  Tensor bias;
  if (c.has(3)) {
    const Tensor given = astype(c[3].dtype() == DType::Bool ? where(c[3], 0.0, -HUGE_VAL) : c[3], dtype);
    std::vector<std::pair<Size, Size>> widths(given.ndim(), {0, 0});
    const Size missing = keys - given.shape(-1);
    widths.back().second = missing;
    bias = missing == 0 ? given : pad(given, widths, -HUGE_VAL);
  }
  const auto keep = [&](const Tensor& kept) {
    bias = where(kept, bias.defined() ? bias : zeros({}, {dtype}), -HUGE_VAL);
  };
  const Tensor key = arange(keys);
  const Tensor past = c.has(4) ? Tensor(c[4].shape(2)) : c.has(6) ? along(c[6], 0, 4) - queries : Tensor(0);
  const Tensor query = expand_dims(arange(queries), 1) + past;
  if (c.flag("is_causal")) keep(key <= query);
  if (const std::int64_t left = c.integer("left_window_size", -1); left >= 0) keep(query - key <= left);
  if (const std::int64_t right = c.integer("right_window_size", -1); right >= 0) keep(key - query <= right);
  if (c.has(6)) keep(key < along(c[6], 0, 4));
  return bias;
}

Tensors attention(const Call& c) {
  const auto with_past = [&](std::size_t input) {
    const Tensor x = split_heads(c, c[input], "kv_num_heads");
    return c.has(input + 3) ? concat({c[input + 3], x}, {2}) : x;
  };
  const Tensor q = split_heads(c, c[0], "q_num_heads");
  const Tensor k = with_past(1);
  const Tensor v = with_past(2);
  const Tensor bias = attention_bias(c, q.shape(2), k.shape(2));
  const double scale = c.real("scale", 1 / std::sqrt(static_cast<double>(q.shape(3).value())));
  const double cap = c.real("softcap", 0);
  const DType precision = widened(c.dtype("softmax_precision", q.dtype()));
  if (cap <= 0 && !c.wants(3) && precision == widened(q.dtype())) {
    return {merge_heads(c, nn::attention(q, k, v, {.mask = bias, .scale = scale})), k, v};
  }

  const Tensor head = floor_divide(arange(q.shape(1)), q.shape(1) / k.shape(1));
  Tensors stages{matmul(wide(q), take(wide(k), head, {1}).mT()) * scale};
  stages.push_back(cap > 0 ? cap * tanh(stages[0] / cap) : stages[0]);
  stages.push_back(bias.defined() ? stages[1] + bias : stages[1]);
  const Tensor sees_nothing = max(stages[2], {3, true}) == -HUGE_VAL;
  stages.push_back(astype(where(sees_nothing, 0, nn::softmax(astype(stages[2], precision))), widened(q.dtype())));
  return {merge_heads(c, matmul(stages[3], take(wide(v), head, {1}))), k, v,
          astype(stages.at(c.integer("qk_matmul_output_mode", 0)), q.dtype())};
}

constexpr Operator kOperators[] = {
    {"Attention",
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode=0|1|2|3 right_window_size scale "
     "softcap softmax_precision=type",
     attention},
    {"BatchNormalization", "epsilon momentum spatial=1 training_mode", batch_norm},
    {"Dropout", "ratio seed", dropout},
    {"GroupNormalization", "epsilon num_groups stash_type=1", group_norm},
    {"InstanceNormalization", "epsilon", instance_norm},
    {"LRN", "alpha beta bias size", local_response_norm},
    {"LayerNormalization", "axis epsilon stash_type=1", layer_norm},
    {"LpNormalization", "axis p=1|2", lp_norm},
    {"MeanVarianceNormalization", "axes epsilon", mean_variance_norm},
    {"NegativeLogLikelihoodLoss", "ignore_index reduction=mean|none|sum",
     [](const Call& c) { return likelihood_loss(c, c[0]); }},
    {"RMSNormalization", "axis epsilon stash_type=1", rms_norm},
    {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding},
    {"SoftmaxCrossEntropyLoss", "ignore_index reduction=mean|none|sum", cross_entropy},
};

}  // namespace

Operators neural_operators() { return kOperators; }

}  // namespace pellucid::onnx
