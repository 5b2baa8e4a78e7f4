#include "pellucid/nn/convolution.h"

#include <algorithm>

#include "base/fail.h"
#include "nn/initial.h"
#include "ops/convolution.h"
#include "ops/movement.h"
#include "tensor/builder.h"

namespace pellucid::nn {
namespace {

using ir::Node;

/// Applies `build` to `x` with a batch axis.
template <class Build>
Node batched(std::string_view op, const Node& x, int axes, const Build& build) {
  if (x.rank() == axes + 2) return build(x);
  if (x.rank() != axes + 1) {
    fail<ValueError>("{}: the input {} is not [batch, channels, {}]", op, ops::describe(x.shape()),
                     axes == 1 ? "length" : "height, width");
  }
  return ops::squeeze(build(ops::unsqueeze(x, 0)), std::vector{0});
}

std::string_view convolution_name(int axes, bool transposed) {
  if (transposed) return "conv_transpose2d";
  return axes == 1 ? "conv1d" : "conv2d";
}

Tensor convolve(int axes, bool transposed, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const ConvOptions& options) {
  const std::string_view op = convolution_name(axes, transposed);
  const Ints& extra = options.output_padding.items;
  if (!transposed && std::ranges::count(extra, 0) != std::ssize(extra))
    fail<ValueError>("{}: has no output padding", op);
  Builder builder(op);
  const ir::Nodes in{autocast_operand(builder.node(x)), autocast_operand(builder.node(weight)),
                     autocast_operand(builder.optional(bias))};
  const ops::Window window{options.stride.items, options.padding.items, options.padding.items, options.dilation.items};
  return builder.tensor(batched(op, in[0], axes, [&](const Node& input) {
    return transposed ? ops::transposed_convolution(op, input, in[1], in[2], window, extra, options.groups)
                      : ops::convolution(op, input, in[1], in[2], window, options.groups);
  }));
}

Tensor pool(std::string_view op, Node (*build)(std::string_view, const Node&, const ops::Pooling&), const Tensor& x,
            ops::Pooling pooling) {
  if (pooling.window.stride.empty()) pooling.window.stride = pooling.kernel;
  return map_node(op, x, [&](const Node& node) {
    return batched(op, node, 2, [&](const Node& input) { return build(op, input, pooling); });
  });
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve(1, false, x, weight, bias, options);
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve(2, false, x, weight, bias, options);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return convolve(2, true, x, weight, bias, options);
}

Tensor max_pool2d(const Tensor& x, const PerAxis& kernel_size, const MaxPoolOptions& options) {
  const Ints& padding = options.padding.items;
  return pool("max_pool2d", ops::max_pool, x,
              {kernel_size.items, {options.stride.items, padding, padding, options.dilation.items}, options.ceil_mode});
}

Tensor avg_pool2d(const Tensor& x, const PerAxis& kernel_size, const AvgPoolOptions& options) {
  const Ints& padding = options.padding.items;
  return pool(
      "avg_pool2d", ops::average_pool, x,
      {kernel_size.items, {options.stride.items, padding, padding, {}}, options.ceil_mode, options.count_include_pad});
}

template <int kAxes, bool kTransposed>
Convolution<kAxes, kTransposed>::Convolution(std::int64_t in_channels, std::int64_t out_channels,
                                             const PerAxis& kernel_size, const ConvLayerOptions& layer)
    : options{layer.stride, layer.padding, layer.output_padding, layer.dilation, layer.groups} {
  const std::string_view op = convolution_name(kAxes, kTransposed);
  if (layer.groups < 1 || in_channels % layer.groups != 0 || out_channels % layer.groups != 0) {
    fail<ValueError>("{}: {} and {} channels do not divide into {} groups", op, in_channels, out_channels,
                     layer.groups);
  }
  const Ints& kernel = kernel_size.items;
  if (kernel.size() != 1 && kernel.size() != kAxes) {
    fail<ValueError>("{}: the kernel has {} items for {} spatial axes", op, kernel.size(), kAxes);
  }
  Shape shape{kTransposed ? in_channels : out_channels, (kTransposed ? out_channels : in_channels) / layer.groups};
  for (int axis = 0; axis < kAxes; ++axis) shape.emplace_back(kernel[kernel.size() == 1 ? 0 : axis]);
  ops::check_shape(op, nodes_of(shape));
  std::int64_t fan_in = 1;
  for (std::size_t axis = 1; axis < shape.size(); ++axis) fan_in *= shape[axis].value();
  weight = initial_weights(shape, fan_in, layer.dtype, layer.device);
  if (layer.bias) bias = initial_weights({out_channels}, fan_in, layer.dtype, layer.device);
  register_parameter("weight", weight);
  register_parameter("bias", bias);
}

template <int kAxes, bool kTransposed>
Tensor Convolution<kAxes, kTransposed>::operator()(const Tensor& x) const {
  return convolve(kAxes, kTransposed, x, weight, bias, options);
}

template class Convolution<1, false>;
template class Convolution<2, false>;
template class Convolution<2, true>;

}  // namespace pellucid::nn
