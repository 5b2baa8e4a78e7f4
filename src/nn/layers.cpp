#include "pellucid/nn/layers.h"

#include <cmath>

#include "nn/initial.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"

namespace pellucid::nn {

Tensor filled(std::int64_t features, double value, const LayerOptions& options) {
  return full({features}, value, {.dtype = options.dtype}).to(options.device);
}

Tensor initial_weights(const Shape& shape, std::int64_t fan_in, DType dtype, const std::string& device) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  const Tensor unit = random::uniform(shape, {.dtype = widened(dtype), .device = device});
  return astype((unit * 2 - 1) * bound, dtype);
}

Linear::Linear(std::int64_t in_features, std::int64_t out_features, const LayerOptions& options)
    : weight(initial_weights({out_features, in_features}, in_features, options.dtype, options.device)),
      bias(options.bias ? initial_weights({out_features}, in_features, options.dtype, options.device) : Tensor()) {
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor Linear::operator()(const Tensor& x) const { return linear(x, weight, bias); }

Embedding::Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim, const LayerOptions& options)
    : weight(random::normal({num_embeddings, embedding_dim}, {.dtype = options.dtype, .device = options.device})) {
  register_parameter("weight", weight);
}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(ids, weight); }

LayerNorm::LayerNorm(std::int64_t features, const LayerOptions& options)
    : weight(filled(features, 1, options)),
      bias(options.bias ? filled(features, 0, options) : Tensor()),
      eps(options.eps) {
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

Tensor LayerNorm::operator()(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

RMSNorm::RMSNorm(std::int64_t features, const LayerOptions& options)
    : weight(filled(features, 1, options)), eps(options.eps) {
  register_parameter("weight", weight);
}

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, weight, eps); }

Dropout::Dropout(double p) : p(p) {}

Tensor Dropout::operator()(const Tensor& x) const { return dropout(x, p, training()); }

}  // namespace pellucid::nn
