#pragma once

#include <utility>

#include "ops/windows.h"

/// Convolution and pooling of [batch, channels, spatial axes...], with PyTorch's weight layouts.
namespace pellucid::ops {

/// How a window moves. Each list has an item for each spatial axis, one for all of them, or none for the default.
struct Window {
  Ints stride;    ///< 1
  Ints before;    ///< Padding at the start of the axis: 0
  Ints after;     ///< Padding at its end: 0
  Ints dilation;  ///< 1
};

struct Pooling {
  Ints kernel;
  Window window;
  bool ceil_mode = false;     ///< A last window may reach past the padding, if it starts before the input ends.
  bool count_padding = true;  ///< An average divides by the number of padding and input elements together.
};

/// `weight` is [out, in / groups, kernel...]. `bias` may be null.
Node convolution(std::string_view op, const Node& x, const Node& weight, const Node& bias, const Window& window,
                 std::int64_t groups);
/// `weight` is [in, out / groups, kernel...]. The padding is cut from the result, and `output_padding` extends its end.
Node transposed_convolution(std::string_view op, const Node& x, const Node& weight, const Node& bias,
                            const Window& window, const Ints& output_padding, std::int64_t groups);
/// Reduces inside Call{"max_pool"}(definition, x, the stride, dilation, padding and kernel of each axis).
Node max_pool(std::string_view op, const Node& x, const Pooling& pooling);
/// The gradient of the `x` of such a call. It goes to the first of equal elements.
Node max_pool_gradient(const Node& call, const Node& seed);
Node average_pool(std::string_view op, const Node& x, const Pooling& pooling);

/// The arguments of Call{"convolution"}(definition, x, other, groups, the stride, dilation and padding of each axis,
/// gives_weight). The operands have one type, and the result is wide.
struct Correlation {
  Node x;
  Node other;  ///< The weight or, if the call gives the weight's gradient, the gradient of the convolution's result.
  std::int64_t groups = 1;
  Sweeps sweeps;
  bool gives_weight = false;
};
Correlation correlation_of(const Node& call);

/// The gradients of both operands of such a call, whose result has the gradient `seed`. They are made of such calls.
std::pair<Node, Node> convolution_gradients(const Node& call, const Node& seed);

}  // namespace pellucid::ops
