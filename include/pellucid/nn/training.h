#pragma once

#include <cstdint>
#include <functional>

#include "pellucid/nn/functions.h"
#include "pellucid/nn/layers.h"
#include "pellucid/nn/module.h"

/// Gradients of a module, losses, and the layers that keep statistics or are used mostly in training.
namespace pellucid::nn {

struct LossAndGradients {
  Tensor loss;
  StateDict gradients;  ///< By the names of `named_parameters`, so tied parameters have one, which is the sum.
  Tensors others;       ///< What the function returned after the loss.
};

/// Calls the function, and differentiates its result, or the first of them, with respect to the model's parameters.
LossAndGradients value_and_grad(Module& model, const std::function<Tensor()>& function);
LossAndGradients value_and_grad(Module& model, const std::function<Tensors()>& function);

Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
Tensor elu(const Tensor& x, double alpha = 1);

/// The input and the target have one shape.
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);
/// Half the squared difference up to `delta`, and linear from there on.
Tensor huber_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean, double delta = 1);
Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target,
                                        Reduction reduction = Reduction::Mean);

struct BatchNormOptions {
  bool training = false;  ///< Uses the statistics of the batch, and moves the running ones towards them.
  double momentum = 0.1;
  double eps = 1e-5;
};

/// These normalise [batch, channels, ...], and have a weight and a bias for each channel. While training, the running
/// statistics may hold nothing.
Tensor batch_norm(const Tensor& x, Tensor& running_mean, Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, const BatchNormOptions& options = {});
Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// PyTorch's BatchNorm1d, BatchNorm2d and BatchNorm3d.
class BatchNorm : public Module {
 public:
  explicit BatchNorm(std::int64_t num_features, const LayerOptions& options = {});
  Tensor operator()(const Tensor& x);

  Tensor weight;
  Tensor bias;
  Tensor running_mean;
  Tensor running_var;
  Tensor num_batches_tracked;
  double eps;
  double momentum = 0.1;
};

class GroupNorm : public Module {
 public:
  GroupNorm(std::int64_t num_groups, std::int64_t num_channels, const LayerOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  Tensor bias;
  std::int64_t num_groups;
  double eps;
};

/// Projects [batch, length, embed_dim] inputs by the three parts of `in_proj_weight`, attends in each head, and joins
/// the heads.
Tensor multi_head_attention(const Tensor& query, const Tensor& key, const Tensor& value, std::int64_t num_heads,
                            const Tensor& in_proj_weight, const Tensor& in_proj_bias = {},
                            const AttentionOptions& options = {});

/// Has the parameters of PyTorch's layer. Its inputs have the batch first, its mask is that of `attention`, and it
/// returns no attention weights.
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, const LayerOptions& options = {});
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    const AttentionOptions& options = {}) const;

  Tensor in_proj_weight;
  Tensor in_proj_bias;
  Linear out_proj;
  std::int64_t num_heads;
};

}  // namespace pellucid::nn
