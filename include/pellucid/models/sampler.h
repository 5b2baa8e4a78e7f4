#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "pellucid/tensor/tensor.h"

namespace pellucid::models {

/// How to choose a token. The temperature is applied first, then `top_k`, then `top_p`.
struct Sampling {
  /// 0 takes the likeliest token. That is the default, unless `top_k` or `top_p` is set, which make it 1.
  std::optional<double> temperature;
  /// Keeps this many of the likeliest tokens. 0 keeps all.
  std::int64_t top_k = 0;
  /// Keeps the fewest tokens whose probabilities add up to this.
  double top_p = 1;
  /// One seed gives the same random numbers on every device. Without it, one is drawn from `pellucid::random`.
  std::optional<std::uint64_t> seed;
};

/// A way to choose tokens, with its place in a sequence of random numbers. Only the method selects kernels: the
/// settings are run-time values.
struct Sampler {
  enum class Method : std::uint8_t { Greedy, Random, Filtered };

  /// Greedy.
  Sampler() = default;
  /// Throws ValueError for a setting out of range.
  Sampler(const Sampling& sampling, const std::string& device);

  /// One int64 id for each row of `logits`, whose last axis is dropped. Advances `state`.
  Tensor operator()(const Tensor& logits);

  Method method = Method::Greedy;
  Tensor settings;  ///< The reciprocal of the temperature, top_k and top_p.
  Tensor state;
};

}  // namespace pellucid::models
