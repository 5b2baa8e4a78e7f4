#pragma once

#include <cstdint>
#include <string>

#include "pellucid/nn/module.h"

/// Layers with PyTorch's names, initial distributions and weight layouts. Initial weights are lazy, so those that a
/// checkpoint replaces cost nothing.
namespace pellucid::nn {

struct LayerOptions {
  bool bias = true;   ///< For Linear and LayerNorm.
  double eps = 1e-5;  ///< For the norms.
  DType dtype = DType::Float32;
  std::string device;
};

class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, const LayerOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;  ///< [out, in]
  Tensor bias;
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t num_embeddings, std::int64_t embedding_dim, const LayerOptions& options = {});
  Tensor operator()(const Tensor& ids) const;

  Tensor weight;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(std::int64_t features, const LayerOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  Tensor bias;
  double eps;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(std::int64_t features, const LayerOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  double eps;
};

class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);
  Tensor operator()(const Tensor& x) const;

  double p;
};

}  // namespace pellucid::nn
