#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "pellucid/tensor/axes.h"
#include "pellucid/tensor/tensor.h"

/// Functions that rearrange or select elements. None of them copies by itself.
namespace pellucid {

/// One extent may be -1, and is then inferred.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor permute_dims(const Tensor& x, const std::vector<int>& axes);
Tensor matrix_transpose(const Tensor& x);
Tensor swapaxes(const Tensor& x, int first, int second);
Tensor moveaxis(const Tensor& x, const Axes& source, const Axes& destination);
/// The axes are positions in the result.
Tensor expand_dims(const Tensor& x, const Axes& axis);
Tensor squeeze(const Tensor& x, const Axes& axis);
Tensor flip(const Tensor& x, const Axes& axis = {});
/// Without axes, it rolls the flattened elements.
Tensor roll(const Tensor& x, const std::vector<std::int64_t>& shift, const Axes& axis = {});

Shape broadcast_shapes(const std::vector<Shape>& shapes);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
Tensors broadcast_arrays(const Tensors& tensors);
Tensor tile(const Tensor& x, const Shape& repetitions);
/// Repeats each element: `repeats` is a number, or a tensor of counts, which is computed at once. Without an axis,
/// it repeats the flattened elements.
Tensor repeat(const Tensor& x, const Tensor& repeats, std::optional<int> axis = {});

Tensor concat(const Tensors& tensors, AxisOption<0> options = {});
Tensor stack(const Tensors& tensors, AxisOption<0> options = {});
Tensors unstack(const Tensor& x, AxisOption<0> options = {});
/// Cuts an axis into that many equal parts.
Tensors split(const Tensor& x, int parts, AxisOption<0> options = {});
/// `widths` has a (before, after) for each axis.
Tensor pad(const Tensor& x, const std::vector<std::pair<Size, Size>>& widths, const Tensor& value = 0);

/// The axis is replaced by the axes of `indices`. An index outside the axis is an IndexError, at the latest when
/// the result is read.
Tensor take(const Tensor& x, const Tensor& indices, AxisOption<0> options = {});
Tensor take_along_axis(const Tensor& x, const Tensor& indices, AxisOption<-1> options = {});

}  // namespace pellucid
