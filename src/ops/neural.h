#pragma once

#include "ops/promotion.h"

/// The functions of neural networks. An optional operand is absent when it is null.
namespace pellucid::ops {

// ---- Activations, as definitions over wide floats. `stored` is the type that the result will be rounded to.

Node sigmoid(const Node& x, DType stored);
Node silu(const Node& x, DType stored);
Node softplus(const Node& x);
Node gelu(const Node& x, DType stored);
Node gelu_tanh(const Node& x, DType stored);
/// Its derivative, in half the operations that the rules of its parts would give.
Node gelu_tanh_slope(const Node& x);

// ---- Checked ops

Node softmax(const Node& x, int axis);
Node log_softmax(const Node& x, int axis);
Node embedding(const Node& ids, const Node& weight);
Node layer_norm(const Node& x, const Node& weight, const Node& bias, double eps);
Node rms_norm(const Node& x, const Node& weight, double eps);
/// `noise` is uniform in float32, in the shape of `x`.
Node dropout(const Node& x, const Node& noise, double p);

struct Losses {
  Node each;     ///< Wide, for each row. 0 for a row that is ignored.
  Node counted;  ///< 1 for each row that is not ignored, and 0 for the others.
};
Losses cross_entropy(const Node& logits, const Node& targets, std::int64_t ignore_index, double label_smoothing);

/// exp(x), as roughly as the logits allow that `shifted` lowers by their maximum.
Node exp_for(const Node& shifted, const Node& x);

}  // namespace pellucid::ops
