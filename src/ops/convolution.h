#pragma once

#include <utility>

#include "ops/check.h"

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
/// Reduces inside Call{"first_maximum"}(definition, windows), whose gradient goes to the first of equal elements.
Node max_pool(std::string_view op, const Node& x, const Pooling& pooling);
Node average_pool(std::string_view op, const Node& x, const Pooling& pooling);

/// The gradients of x and of the weight, for a Call{"convolution"} whose result has the gradient `seed`. Both are such
/// calls again.
std::pair<Node, Node> convolution_gradients(const Node& call, const Node& seed);

}  // namespace pellucid::ops
