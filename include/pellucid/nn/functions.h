#pragma once

#include <cstdint>

#include "pellucid/tensor/axes.h"
#include "pellucid/tensor/tensor.h"

/// The functions of neural networks, with PyTorch's definitions and weight layouts.
namespace pellucid::nn {

enum class Approximate : std::uint8_t { None, Tanh };
enum class Reduction : std::uint8_t { Mean, Sum, None };

struct GeluOptions {
  Approximate approximate = Approximate::None;
};

struct AttentionOptions {
  /// Bools that say which keys to keep, or floats to add to the scores. Broadcasts to [batch, heads, queries, keys].
  Tensor mask;
  /// With fewer queries than keys, the queries are the last positions.
  bool causal = false;
  /// A number. 1 / sqrt(d) if absent.
  Tensor scale;
};

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
  double label_smoothing = 0;
};

Tensor relu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor gelu(const Tensor& x, GeluOptions options = {});
Tensor softmax(const Tensor& x, AxisOption<-1> options = {});
Tensor log_softmax(const Tensor& x, AxisOption<-1> options = {});

/// x [..., in] times weight [out, in], plus bias [out]. For a weight stored as [in, out], pass `weight.T()`.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// The rows of `weight` that `ids` name. An id outside the table, negative ones too, is an IndexError.
Tensor embedding(const Tensor& ids, const Tensor& weight);
/// These normalise over the axes that the weight has, and without a weight over the last axis.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-5);

/// softmax(q k' scale + mask) v, for q [batch, heads, queries, d], k [batch, kv_heads, keys, d] and
/// v [batch, kv_heads, keys, dv], where kv_heads divides heads. A query with no key gives zeros.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);
/// The classes are the last axis of `logits`. `targets` holds a class for each row, or probabilities in the shape of
/// `logits`.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options = {});

}  // namespace pellucid::nn
