#pragma once

#include <optional>

#include "models/architecture.h"
#include "pellucid/models/model.h"

namespace pellucid::models {

/// A network with its weights and its two jitted functions. It checks each call, and keeps a cache's length.
class Runner {
 public:
  Runner(const Architecture& architecture, Checkpoint checkpoint, const LoadOptions& options);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  const Config& config() const { return config_; }
  Weights& weights() { return weights_; }
  std::string device() const { return weights_.front().tensor.device(); }
  DType dtype() const { return weights_.front().tensor.dtype(); }

  Cache new_cache(std::int64_t batch, std::int64_t max_length) const;
  static Cache cache_over(Tensors layers) { return Cache(std::move(layers)); }
  static Tensors& layers_of(Cache& cache) { return cache.layers_; }

  /// The sampler's next token or, without one, all logits.
  Tensor run(const Tensor& ids, Sampler* sampler, const CallOptions& options) const;

 private:
  enum class Output : std::uint8_t { Logits, Token };
  using Step = Jitted<Tensor(const Tensor& ids, const Tensor& positions, const Tensor& mask, Tensors& cache, Size start,
                             Output output, Sampler::Method method, const Tensor& settings, Tensor& random_state)>;

  Step make_step(const std::optional<Dim>& tokens, const std::string& name) const;
  Size start_of(const CallOptions& options) const;
  void check(const Tensor& ids, const Size& start, const CallOptions& options) const;

  Config config_;
  Weights weights_;
  Network network_;
  Step one_token_;
  Step many_tokens_;
};

}  // namespace pellucid::models
