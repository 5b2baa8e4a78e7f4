#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "pellucid/tensor/axes.h"
#include "pellucid/tensor/tensor.h"

/// Reductions, scans and products. 16-bit floats accumulate in float32.
namespace pellucid {

struct ReduceOptions {
  Axes axis;
  bool keepdims = false;
};

/// Without a `dtype`, integers and bools accumulate in 64 bits.
struct SumOptions {
  Axes axis;
  bool keepdims = false;
  std::optional<DType> dtype;
};

struct VarianceOptions {
  Axes axis;
  bool keepdims = false;
  double correction = 0;
};

/// Without an axis, the position is one in the flattened tensor.
struct ArgOptions {
  std::optional<int> axis;
  bool keepdims = false;
};

/// The axis may be left out if there is only one.
struct CumulativeOptions {
  std::optional<int> axis;
  std::optional<DType> dtype;
  bool include_initial = false;
};

struct DiffOptions {
  int axis = -1;
  int n = 1;
  Tensor prepend;
  Tensor append;
};

Tensor sum(const Tensor& x, const SumOptions& options = {});
Tensor prod(const Tensor& x, const SumOptions& options = {});
Tensor max(const Tensor& x, const ReduceOptions& options = {});
Tensor min(const Tensor& x, const ReduceOptions& options = {});
Tensor mean(const Tensor& x, const ReduceOptions& options = {});
Tensor var(const Tensor& x, const VarianceOptions& options = {});
/// The standard's `std`, a name that C++ keeps for itself.
Tensor stddev(const Tensor& x, const VarianceOptions& options = {});
Tensor all(const Tensor& x, const ReduceOptions& options = {});
Tensor any(const Tensor& x, const ReduceOptions& options = {});
Tensor count_nonzero(const Tensor& x, const ReduceOptions& options = {});
Tensor logsumexp(const Tensor& x, const ReduceOptions& options = {});
/// The first position of the extreme, or of a NaN, as an int64.
Tensor argmax(const Tensor& x, const ArgOptions& options = {});
Tensor argmin(const Tensor& x, const ArgOptions& options = {});

Tensor cumulative_sum(const Tensor& x, const CumulativeOptions& options = {});
Tensor cumulative_prod(const Tensor& x, const CumulativeOptions& options = {});
Tensor diff(const Tensor& x, const DiffOptions& options = {});

Tensor matmul(const Tensor& a, const Tensor& b);
Tensor vecdot(const Tensor& a, const Tensor& b, AxisOption<-1> options = {});
/// Contracts the last `axes` axes of `a` with the first of `b`.
Tensor tensordot(const Tensor& a, const Tensor& b, int axes = 2);
Tensor tensordot(const Tensor& a, const Tensor& b, const std::vector<int>& a_axes, const std::vector<int>& b_axes);
/// NumPy's einsum. Operands are contracted in pairs, from the left.
Tensor einsum(std::string_view equation, const Tensors& operands);

}  // namespace pellucid
