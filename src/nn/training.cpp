#include "pellucid/nn/training.h"

#include "base/fail.h"
#include "nn/initial.h"
#include "ops/promotion.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/gradients.h"

namespace pellucid::nn {
namespace {

/// Gives parameters other values while it lives.
class Replacement {
 public:
  Replacement(const Module::Named& parameters, const Tensors& values) : parameters_(parameters) {
    for (const auto& [name, parameter] : parameters) originals_.push_back(*parameter);
    assign(values);
  }
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() { assign(originals_); }

 private:
  void assign(const Tensors& values) {
    for (std::size_t i = 0; i < values.size(); ++i) *parameters_[i].second = values[i];
  }

  const Module::Named& parameters_;
  Tensors originals_;
};

DType float_type(const Tensor& x) { return ops::float_type(x.dtype()); }
Tensor wide(const Tensor& x) { return astype(x, widened(float_type(x))); }

Tensor loss(std::string_view op, const Tensor& input, const Tensor& target, Reduction reduction,
            const std::function<Tensor(const Tensor&, const Tensor&)>& each) {
  if (input.shape() != target.shape()) {
    fail<ValueError>("{}: the input {} and the target {} differ in shape", op, to_string(input.shape()),
                     to_string(target.shape()));
  }
  Tensor result = each(wide(input), wide(target));
  if (reduction != Reduction::None) result = reduction == Reduction::Mean ? mean(result) : sum(result);
  return current_autocast() ? result : astype(result, result_type(float_type(input), target.dtype()));
}

void check_channels(std::string_view op, const Tensor& x, std::initializer_list<const Tensor*> vectors) {
  if (x.ndim() < 2) fail<ValueError>("{}: the input {} is not [batch, channels, ...]", op, to_string(x.shape()));
  for (const Tensor* vector : vectors) {
    if (vector->defined() && vector->shape() != Shape{x.shape(1)}) {
      fail<ValueError>("{}: the input {} has {} channels, but a weight, bias or statistic has the shape {}", op,
                       to_string(x.shape()), to_string(x.shape(1)), to_string(vector->shape()));
    }
  }
}

Tensor along_channels(const Tensor& vector, const Tensor& x) {
  Shape shape(x.ndim(), 1);
  shape[1] = x.shape(1);
  return reshape(wide(vector), shape);
}

Tensor scale_and_shift(Tensor unit, const Tensor& weight, const Tensor& bias, DType dtype) {
  if (weight.defined()) unit = unit * along_channels(weight, unit);
  if (bias.defined()) unit = unit + along_channels(bias, unit);
  return astype(unit, dtype);
}

void check_divides(std::string_view op, const Size& features, std::int64_t parts, std::string_view kind) {
  if (parts < 1 || features % parts != 0) {
    fail<ValueError>("{}: {} features do not divide into {} {}", op, to_string(features), parts, kind);
  }
}

}  // namespace

LossAndGradients value_and_grad(Module& model, const std::function<Tensor()>& function) {
  return value_and_grad(model, std::function<Tensors()>([&] { return Tensors{function()}; }));
}

LossAndGradients value_and_grad(Module& model, const std::function<Tensors()>& function) {
  const Module::Named parameters = model.named_parameters();
  std::ptrdiff_t count = 0;
  const auto with_parameters = [&](const Tensors& values) {
    Tensors results;
    {
      const Replacement replacement(parameters, values);
      results = function();
    }
    count = std::ssize(results);
    if (results.empty() || is_capturing()) return results;
    // Running statistics are computed in the same graph. Left lazy, each step's would hold on to its forward pass.
    for (const auto& [name, tensor] : model.state_dict()) results.push_back(tensor);
    return results;
  };
  const Differentiated found = differentiate(with_parameters, model.parameters());
  LossAndGradients result{.loss = found.values[0], .others = {found.values.begin() + 1, found.values.begin() + count}};
  for (std::size_t i = 0; i < parameters.size(); ++i) result.gradients.emplace(parameters[i].first, found.gradients[i]);
  return result;
}

Tensor leaky_relu(const Tensor& x, double negative_slope) { return where(x > 0, x, x * negative_slope); }

// The inner choice keeps a large x from making the gradient 0 * infinity.
Tensor elu(const Tensor& x, double alpha) { return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha); }

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  return loss("mse_loss", input, target, reduction, [](const Tensor& x, const Tensor& y) { return square(x - y); });
}

Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  return loss("l1_loss", input, target, reduction, [](const Tensor& x, const Tensor& y) { return abs(x - y); });
}

Tensor huber_loss(const Tensor& input, const Tensor& target, Reduction reduction, double delta) {
  if (!(delta > 0)) fail<ValueError>("huber_loss: delta is {}, but must be above 0", delta);
  return loss("huber_loss", input, target, reduction, [&](const Tensor& x, const Tensor& y) {
    const Tensor gap = x - y;
    return where(abs(gap) < delta, square(gap) / 2, (abs(gap) - delta / 2) * delta);
  });
}

Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target, Reduction reduction) {
  return loss("binary_cross_entropy_with_logits", input, target, reduction,
              [](const Tensor& x, const Tensor& y) { return y * softplus(-x) + (1 - y) * softplus(x); });
}

Tensor batch_norm(const Tensor& x, Tensor& running_mean, Tensor& running_var, const Tensor& weight, const Tensor& bias,
                  const BatchNormOptions& options) {
  check_channels("batch_norm", x, {&running_mean, &running_var, &weight, &bias});
  if (!options.training) {
    if (!running_mean.defined() || !running_var.defined()) {
      fail<ValueError>("batch_norm: needs the running mean and variance unless it is training");
    }
    const Tensor unit =
        (wide(x) - along_channels(running_mean, x)) * rsqrt(along_channels(running_var, x) + options.eps);
    return scale_and_shift(unit, weight, bias, float_type(x));
  }
  std::vector<int> axes{0};
  Size count = x.shape(0);
  for (int axis = 2; axis < x.ndim(); ++axis) {
    axes.push_back(axis);
    count = count * x.shape(axis);
  }
  if (count.max() == 1) {
    fail<ValueError>("batch_norm: training needs two values for each channel, but the input is {}",
                     to_string(x.shape()));
  }
  const Tensor average = mean(wide(x), {.axis = axes, .keepdims = true});
  const Tensor centred = wide(x) - average;
  const Tensor variance = mean(square(centred), {.axis = axes, .keepdims = true});
  const auto track = [&](Tensor& running, const Tensor& seen) {
    if (!running.defined() || count.max() == 0) return;
    const Tensor step = reshape(stop_gradient(seen), running.shape()) * options.momentum;
    running = astype(wide(running) * (1 - options.momentum) + step, running.dtype());
  };
  track(running_mean, average);
  track(running_var, variance * (Tensor(count) / Tensor(count - 1)));
  return scale_and_shift(centred * rsqrt(variance + options.eps), weight, bias, float_type(x));
}

Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight, const Tensor& bias, double eps) {
  check_channels("group_norm", x, {&weight, &bias});
  check_divides("group_norm", x.shape(1), num_groups, "groups");
  Size members = x.shape(1) / num_groups;
  for (int axis = 2; axis < x.ndim(); ++axis) members = members * x.shape(axis);
  const Tensor unit = layer_norm(reshape(wide(x), {x.shape(0), num_groups, members}), {}, {}, eps);
  return scale_and_shift(reshape(unit, x.shape()), weight, bias, float_type(x));
}

BatchNorm::BatchNorm(std::int64_t num_features, const LayerOptions& options)
    : weight(filled(num_features, 1, options)),
      bias(options.bias ? filled(num_features, 0, options) : Tensor()),
      running_mean(filled(num_features, 0, options)),
      running_var(filled(num_features, 1, options)),
      num_batches_tracked(zeros({}, {.dtype = DType::Int64}).to(options.device)),
      eps(options.eps) {
  register_parameter("weight", weight);
  register_parameter("bias", bias);
  register_buffer("running_mean", running_mean);
  register_buffer("running_var", running_var);
  register_buffer("num_batches_tracked", num_batches_tracked);
}

Tensor BatchNorm::operator()(const Tensor& x) {
  Tensor result = batch_norm(x, running_mean, running_var, weight, bias, {training(), momentum, eps});
  if (training()) num_batches_tracked = num_batches_tracked + 1;
  return result;
}

GroupNorm::GroupNorm(std::int64_t num_groups, std::int64_t num_channels, const LayerOptions& options)
    : weight(filled(num_channels, 1, options)),
      bias(options.bias ? filled(num_channels, 0, options) : Tensor()),
      num_groups(num_groups),
      eps(options.eps) {
  check_divides("GroupNorm", num_channels, num_groups, "groups");
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor GroupNorm::operator()(const Tensor& x) const { return group_norm(x, num_groups, weight, bias, eps); }

Tensor multi_head_attention(const Tensor& query, const Tensor& key, const Tensor& value, std::int64_t num_heads,
                            const Tensor& in_proj_weight, const Tensor& in_proj_bias, const AttentionOptions& options) {
  const Size features = query.shape(-1);
  check_divides("multi_head_attention", features, num_heads, "heads");
  if (query.ndim() < 2 || in_proj_weight.shape() != Shape{features * 3, features}) {
    fail<ValueError>("multi_head_attention: the query {} and the weight {} are not [batch, length, e] and [3 e, e]",
                     to_string(query.shape()), to_string(in_proj_weight.shape()));
  }
  const Tensors weights = split(in_proj_weight, 3);
  const Tensors biases = in_proj_bias.defined() ? split(in_proj_bias, 3) : Tensors(3);
  const auto heads = [&](const Tensor& x, int part) {
    const Tensor projected = linear(x, weights[part], biases[part]);
    Shape shape = x.shape();
    shape.back() = num_heads;
    shape.push_back(features / num_heads);
    return swapaxes(reshape(projected, shape), -2, -3);
  };
  return reshape(swapaxes(attention(heads(query, 0), heads(key, 1), heads(value, 2), options), -2, -3), query.shape());
}

// Xavier's bound, sqrt(6 / (e + 3 e)), is that of a fan-in of e times sqrt(1.5).
MultiheadAttention::MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, const LayerOptions& options)
    : in_proj_weight(initial_weights({3 * embed_dim, embed_dim}, embed_dim, options.dtype, options.device) *
                     sqrt(Tensor(1.5))),
      in_proj_bias(options.bias ? filled(3 * embed_dim, 0, options) : Tensor()),
      out_proj(embed_dim, embed_dim, options),
      num_heads(num_heads) {
  check_divides("MultiheadAttention", embed_dim, num_heads, "heads");
  if (options.bias) out_proj.bias = filled(embed_dim, 0, options);
  register_parameter("in_proj_weight", in_proj_weight);
  register_parameter("in_proj_bias", in_proj_bias);
  register_module("out_proj", out_proj);
}

Tensor MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                      const AttentionOptions& options) const {
  return out_proj(multi_head_attention(query, key, value, num_heads, in_proj_weight, in_proj_bias, options));
}

}  // namespace pellucid::nn
