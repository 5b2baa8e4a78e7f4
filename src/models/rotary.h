#pragma once

#include <cstdint>
#include <vector>

#include "formats/json.h"
#include "pellucid/tensor/tensor.h"

namespace pellucid::models {

/// Rotary position embedding, which turns elements i and i + size / 2 of each head as a pair.
struct Rotary {
  std::vector<float> frequencies;  ///< Radians for each position, one for each pair.
  double amplitude = 1;
  std::int64_t context_length = 0;  ///< What scaling extends `max_position_embeddings` to.
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
Rotary rotary_of(const formats::Json& config, std::int64_t head_size, std::int64_t max_positions);

/// The turn of each pair at some positions, which every layer shares.
class Rotation {
 public:
  /// `positions` is [batch or 1, tokens].
  Rotation(const Rotary& rotary, const Tensor& positions, const std::string& device);

  /// Turns [batch, heads, tokens, size].
  Tensor operator()(const Tensor& x) const;

 private:
  Tensor cosine_;
  Tensor sine_;
};

}  // namespace pellucid::models
