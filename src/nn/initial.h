#pragma once

#include <cstdint>
#include <string>

#include "pellucid/nn/layers.h"

namespace pellucid::nn {

/// Uniform within 1 / sqrt(fan_in) of 0.
Tensor initial_weights(const Shape& shape, std::int64_t fan_in, DType dtype, const std::string& device);

Tensor filled(std::int64_t features, double value, const LayerOptions& options);

}  // namespace pellucid::nn
