#pragma once

#include "pellucid/tensor/tensor.h"

namespace pellucid {

enum class Scatter : std::uint8_t { Add, Multiply, Max, Min };

/// `x` with each of `values` combined into `x[indices]`, in order, also where a position repeats. The indices must have
/// a tensor among them.
Tensor scatter(const Tensor& x, const std::vector<Index>& indices, const Tensor& values, Scatter how);

}  // namespace pellucid
