#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "pellucid/tensor/tensor.h"

/// Reverse-mode gradients, to any order, inside and outside jit.
namespace pellucid {

struct Differentiated {
  Tensors values;     ///< What the function returned.
  Tensors gradients;  ///< Of its first result, with the type and the shape of each input.
};

struct DifferentiateOptions {
  bool values = true;  ///< Without them, only what the gradients need is computed.
};

/// Calls the function once, and differentiates its first result, a float without axes, with respect to the inputs.
/// Outside jit, the values and the gradients are computed together at once, since they share most of their work.
Differentiated differentiate(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                             DifferentiateOptions options = {});

/// The same as transforms of a function of one tensor.
std::function<Tensor(const Tensor&)> grad(std::function<Tensor(const Tensor&)> function);
std::function<std::pair<Tensor, Tensor>(const Tensor&)> value_and_grad(std::function<Tensor(const Tensor&)> function);

/// The value of `x`, as a constant to every gradient.
Tensor stop_gradient(const Tensor& x);

/// Gets a function's inputs, its result and the result's gradient, and gives a gradient for each input. A tensor that
/// holds nothing stands for zero.
using GradientRule = std::function<Tensors(const Tensors& inputs, const Tensor& output, const Tensor& seed)>;

/// `function`, with `rule` as its gradient. Tensors that it captured get none through it.
std::function<Tensor(const Tensors&)> custom_gradient(std::function<Tensor(const Tensors&)> function,
                                                      GradientRule rule);

/// `function`, except that a gradient keeps only its inputs and computes the rest again, once for each result. Tensors
/// that it captured get their gradients as usual, and dropout drops the same elements.
std::function<Tensors(const Tensors&)> checkpoint(std::function<Tensors(const Tensors&)> function);

/// While it lives, this thread's products, convolutions and attention round float32 operands to a 16-bit type. Their
/// gradients return in float32. No type turns that off.
class AutocastScope {
 public:
  explicit AutocastScope(std::optional<DType> dtype);
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;
  ~AutocastScope();

 private:
  std::optional<DType> outer_;
};

[[nodiscard]] inline AutocastScope autocast(std::optional<DType> dtype) { return AutocastScope(dtype); }
std::optional<DType> current_autocast();

}  // namespace pellucid
