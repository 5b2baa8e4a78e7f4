#include "pellucid/models/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"

namespace pellucid::models {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Scores that tie with the last one kept stay too, so the result does not depend on the order of equals.
Tensor keep_likeliest(const Tensor& scores, const Tensor& top_k, const Tensor& top_p) {
  const Tensor sorted = sort(scores, {.descending = true});
  const Tensor rank = arange(scores.shape(-1), {.dtype = DType::Float32});
  const Tensor probabilities = nn::softmax(where(rank < top_k, sorted, -kInfinity));
  const Tensor likelier = cumulative_sum(probabilities, {.axis = -1}) - probabilities;
  const Tensor kept = (rank < top_k) & ((likelier < top_p) | (rank == 0));
  const Tensor least = min(where(kept, sorted, kInfinity), {.axis = -1, .keepdims = true});
  return where(scores < least, -kInfinity, scores);
}

}  // namespace

Sampler::Sampler(const Sampling& sampling, const std::string& device) {
  const bool filters = sampling.top_k > 0 || sampling.top_p < 1;
  const double temperature = sampling.temperature.value_or(filters ? 1 : 0);
  if (!(temperature >= 0) || std::isinf(temperature)) {
    fail<ValueError>("the temperature must be finite and at least 0, not {}", temperature);
  }
  if (sampling.top_k < 0) fail<ValueError>("top_k must be at least 0, not {}", sampling.top_k);
  if (!(sampling.top_p > 0 && sampling.top_p <= 1)) {
    fail<ValueError>("top_p must be above 0 and at most 1, not {}", sampling.top_p);
  }
  if (temperature == 0) return;

  method = filters ? Method::Filtered : Method::Random;
  // The limits keep every scaled score finite.
  const auto scale = static_cast<float>(std::clamp(1 / temperature, 1e-30, 1e30));
  settings = asarray({scale, sampling.top_k > 0 ? static_cast<float>(sampling.top_k) : kInfinity,
                      sampling.top_p < 1 ? static_cast<float>(sampling.top_p) : kInfinity},
                     {3}, {.device = device});
  const std::uint64_t seed =
      sampling.seed ? *sampling.seed : random::randint(0, INT64_MAX, {}, {.device = device}).item<std::uint64_t>();
  state = random::new_state(seed, device);
}

Tensor Sampler::operator()(const Tensor& logits) {
  if (method == Method::Greedy) return argmax(logits, {.axis = -1});
  const Tensor scores = astype(logits, DType::Float32) * settings[0];
  return random::categorical(method == Method::Filtered ? keep_likeliest(scores, settings[1], settings[2]) : scores,
                             {.state = &state});
}

}  // namespace pellucid::models
