#include <algorithm>

#include "onnx/operator.h"
#include "ops/convolution.h"
#include "tensor/builder.h"

/// Operators that look at a neighbourhood of each element: convolution and pooling.
namespace pellucid::onnx {
namespace {

Integers bounded(const Call& c, std::string_view name, std::size_t count, std::int64_t least) {
  Integers list = c.integers(name, count, least);
  for (const std::int64_t item : list) {
    if (item < least || item > INT32_MAX) fail<ValueError>("{} cannot hold {}", name, item);
  }
  return list;
}

ops::Window declared_window(const Call& c) {
  const std::size_t axes = spatial_axes(c);
  const Integers pads = bounded(c, "pads", 2 * axes, 0);
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return {
      bounded(c, "strides", axes, 1), {pads.begin(), middle}, {middle, pads.end()}, bounded(c, "dilations", axes, 1)};
}

bool pads_to_same(const Call& c) { return c.text("auto_pad").starts_with("SAME"); }

/// The odd element of padding goes to the end for SAME_UPPER, and otherwise to the start.
void share_padding(const Call& c, ops::Window& window, std::size_t axis, std::int64_t total) {
  window.before[axis] = c.text("auto_pad") == "SAME_UPPER" ? total / 2 : total - total / 2;
  window.after[axis] = total - window.before[axis];
}

ops::Window window_of(const Call& c, const Integers& kernel) {
  ops::Window window = declared_window(c);
  for (std::size_t i = 0; pads_to_same(c) && i < kernel.size(); ++i) {
    const std::int64_t last = ((c[0].shape()[2 + i] - 1) % window.stride[i]).value();
    share_padding(c, window, i, std::max<std::int64_t>((kernel[i] - 1) * window.dilation[i] - last, 0));
  }
  return window;
}

Integers kernel_of(const Call& c, const Tensor& weight) {
  if (weight.ndim() != c[0].ndim()) fail<ValueError>("the input and the weight differ in their number of axes");
  Integers kernel;
  for (int axis = 2; axis < weight.ndim(); ++axis) kernel.push_back(weight.shape(axis).value());
  if (std::ranges::any_of(kernel, [](std::int64_t extent) { return extent > INT32_MAX; }))
    fail<ValueError>("a weight cannot have the shape {}", to_string(weight.shape()));
  return kernel;
}

Tensor convolved(const Call& c, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Builder builder("convolution");
  return builder.tensor(ops::convolution("convolution", builder.node(x), builder.node(weight), builder.optional(bias),
                                         window_of(c, kernel_of(c, weight)), c.integer("group", 1)));
}

/// The differences of 8-bit integers fit in 16 bits, in which the operands are then stored and multiplied.
Tensor convolved_integers(const Call& c, const Tensor& x_zero, const Tensor& weight, const Tensor& weight_zero) {
  const auto centered = [](const Tensor& x, const Tensor& zero) {
    return astype(astype(astype(x, DType::Int16) - zero, DType::Int16), DType::Int32);
  };
  return convolved(c, centered(c[0], x_zero), centered(weight, along(weight_zero, 0, weight.ndim())), {});
}

Tensor quantized_convolution(const Call& c) {
  const int rank = c[0].ndim();
  const Tensor sums = convolved_integers(c, c[2], c[3], c[5]) + (c.has(8) ? along(c[8], 1, rank) : Tensor(0));
  return quantized(astype(sums, DType::Float32) * (c[1] * along(c[4], 1, rank) / c[6]), c[7]);
}

Tensor transposed_convolution(const Call& c) {
  ops::Window window = declared_window(c);
  const Integers kernel = kernel_of(c, c[1]);
  Integers extra = bounded(c, "output_padding", kernel.size(), 0);
  const Integers wanted = bounded(c, "output_shape", kernel.size(), 1);
  for (std::size_t i = 0; (pads_to_same(c) || c.has_attribute("output_shape")) && i < kernel.size(); ++i) {
    const Size extent = c[0].shape()[2 + i];
    const Size whole = (extent - 1) * window.stride[i] + (kernel[i] - 1) * window.dilation[i] + 1 + extra[i];
    const std::int64_t excess =
        (whole - (c.has_attribute("output_shape") ? wanted[i] : extent * window.stride[i])).value();
    share_padding(c, window, i, std::max<std::int64_t>(excess, 0));
    extra[i] -= std::min<std::int64_t>(excess, 0);
  }
  Builder builder("convolution");
  return builder.tensor(ops::transposed_convolution("convolution", builder.node(c[0]), builder.node(c[1]),
                                                    builder.optional(c.input_or(2)), window, extra,
                                                    c.integer("group", 1)));
}

ops::Pooling pooling_of(const Call& c) {
  if (!c.has_attribute("kernel_shape")) fail<ValueError>("the attribute kernel_shape is missing");
  const Integers kernel = bounded(c, "kernel_shape", spatial_axes(c), 1);
  // The standard's extents for automatic padding are the same with ceil_mode as without.
  const bool ceil_mode = c.flag("ceil_mode") && !pads_to_same(c) && c.text("auto_pad") != "VALID";
  return {kernel, window_of(c, kernel), ceil_mode, c.flag("count_include_pad")};
}

template <ir::Node (*kPool)(std::string_view, const ir::Node&, const ops::Pooling&)>
Tensor pooled(const Call& c) {
  return map_node("pooling", c[0], [&](const ir::Node& x) { return kPool("pooling", x, pooling_of(c)); });
}

template <Tensor (*kReduce)(const Tensor&, const ReduceOptions&)>
Tensor pooled_globally(const Call& c) {
  return kReduce(c[0], {axes_between(2, c[0].ndim()), true});
}

Tensors max_pool(const Call& c) {
  const Tensor greatest = pooled<ops::max_pool>(c);
  if (!c.wants(1)) return {greatest};
  // [batch, channels, windows, taps, windows, taps...]
  const ops::Pooling pooling = pooling_of(c);
  const int rank = 2 * c[0].ndim() - 2;
  Tensor windows = c[0];
  Tensor position = along(arange(c[0].shape(0)), 0, rank) * c[0].shape(1) + along(arange(c[0].shape(1)), 1, rank);
  Tensor inside = true;
  std::vector<int> taps;
  for (int i = 0; i < c[0].ndim() - 2; ++i) {
    const int axis = 2 + 2 * i;
    const Size extent = c[0].shape(2 + i);
    const Tensor at = along(arange(greatest.shape(2 + i)), axis, rank) * pooling.window.stride[i] +
                      along(arange(pooling.kernel[i]), axis + 1, rank) * pooling.window.dilation[i] -
                      pooling.window.before[i];
    windows = take(windows, reshape(clip(at, 0, extent - 1), {at.shape(axis), at.shape(axis + 1)}), {axis});
    position = position * extent + at;
    inside = inside & (at >= 0) & (at < extent);
    taps.push_back(axis + 1);
  }
  const Tensor found = inside & ((windows == expand_dims(greatest, taps)) | isnan(windows));
  const Tensor first = min(where(found, position, INT64_MAX), {taps});
  if (!c.flag("storage_order")) return {greatest, first};
  Tensor rest = first;
  Tensor turned = 0;
  for (int axis = c[0].ndim() - 1; axis >= 2; --axis) {
    turned = turned * c[0].shape(axis) + rest % c[0].shape(axis);
    rest = floor_divide(rest, c[0].shape(axis));
  }
  return {greatest, rest * size_between(c[0], 2, c[0].ndim()) + turned};
}

Tensor max_unpool(const Call& c) {
  const ops::Pooling pooling = pooling_of(c);
  const ops::Window& window = pooling.window;
  Shape shape = c.has(2) ? c.sizes_in(2) : c[0].shape();
  for (std::size_t i = 0; !c.has(2) && i < pooling.kernel.size(); ++i) {
    shape[2 + i] = (shape[2 + i] - 1) * window.stride[i] + pooling.kernel[i] - window.before[i] - window.after[i];
  }
  const Tensor empty = zeros(shape, {c[0].dtype()});
  return reshape(scatter(reshape(empty, {empty.size()}), {c[1]}, c[0], ir::Op::Store), shape);
}

Tensor columns_to_image(const Call& c) {
  const Shape image = c.sizes_in(1);
  const Integers block = c.integers_in(2);
  const auto axes = static_cast<int>(image.size());
  if (c[0].ndim() != 3 || block.size() != image.size())
    fail<ValueError>("needs three axes, and a block size for each of the image's");
  const Integers pads = bounded(c, "pads", 2 * image.size(), 0);
  // Over [taps..., blocks...]. What falls on the padding goes to one more pixel, which is then dropped.
  Tensor pixel = 0;
  Tensor inside = true;
  Size pixels = 1;
  Size taps = 1;
  for (int i = 0; i < axes; ++i) {
    const std::int64_t stride = bounded(c, "strides", axes, 1)[i];
    const std::int64_t dilation = bounded(c, "dilations", axes, 1)[i];
    const Size blocks = (image[i] + pads[i] + pads[axes + i] - (Size(block[i]) - 1) * dilation - 1) / stride + 1;
    const Tensor at =
        along(arange(block[i]), i, 2 * axes) * dilation + along(arange(blocks), axes + i, 2 * axes) * stride - pads[i];
    pixel = pixel * image[i] + at;
    inside = inside & (at >= 0) & (at < image[i]);
    pixels = pixels * image[i];
    taps = taps * block[i];
  }
  Shape shape{c[0].shape(0), c[0].shape(1) / taps};
  const Tensor columns = reshape(c[0], {shape[0] * shape[1], pixel.size()}).mT();
  const Tensor sums = scatter(zeros({pixels + 1, shape[0] * shape[1]}, {c[0].dtype()}),
                              {reshape(where(inside, pixel, pixels), {pixel.size()})}, columns, ir::Op::Add);
  shape.insert(shape.end(), image.begin(), image.end());
  return reshape(slice_along(sums, 0, {0, pixels}).mT(), shape);
}

Tensor global_lp_pool(const Call& c) {
  const auto p = static_cast<double>(c.integer("p", 2));
  return astype(pow(sum(pow(abs(wide(c[0])), p), {axes_between(2, c[0].ndim()), true}), 1 / p), c[0].dtype());
}

Tensor lp_pool(const Call& c) {
  ops::Pooling pooling = pooling_of(c);
  const auto p = static_cast<double>(c.integer("p", 2));
  // Padding by hand, also where ceil_mode reaches past the end, makes every average one over the whole kernel.
  std::vector<std::pair<Size, Size>> widths(2, {0, 0});
  const Tensor powers = pow(abs(wide(c[0])), p);
  const auto average = [&](const Tensor& x) {
    return map_node("pooling", x, [&](const ir::Node& node) { return ops::average_pool("pooling", node, pooling); });
  };
  const Shape shape = average(powers).shape();
  double count = 1;
  for (std::size_t i = 0; i < pooling.kernel.size(); ++i) {
    const ops::Window& window = pooling.window;
    const Size covered = (shape[2 + i] - 1) * window.stride[i] + (pooling.kernel[i] - 1) * window.dilation[i] + 1;
    widths.emplace_back(window.before[i], (covered - window.before[i] - powers.shape()[2 + i]).at_least(0));
    count *= static_cast<double>(pooling.kernel[i]);
  }
  pooling = {pooling.kernel, {.stride = pooling.window.stride, .dilation = pooling.window.dilation}};
  return astype(pow(average(pad(powers, widths)) * count, 1 / p), c[0].dtype());
}

Tensors causal_convolution(const Call& c) {
  const Size length = c[0].shape(2);
  const std::int64_t dilation = bounded(c, "dilation", 1, 1).front();
  constexpr std::int64_t kMostTaps = 1024;  // Each is a term of the graph.
  if (c[1].shape(2).value() > kMostTaps) fail<ValueError>("more than {} taps are not supported", kMostTaps);
  const Size history = (c[1].shape(2) - 1) * dilation;
  const Tensor past = c.input_or(3, zeros({c[0].shape(0), c[0].shape(1), history}, {c[0].dtype()}));
  const Tensor samples = concat({past, c[0]}, {2});
  Tensor y = c.has(2) ? along(wide(c[2]), 1, 3) : Tensor(0);
  for (std::int64_t tap = 0; tap < c[1].shape(2).value(); ++tap) {
    const Tensor weight = along(wide(c[1][{Slice{}, 0, tap}]), 1, 3);
    y = y + weight * slice_along(samples, 2, {tap * dilation, length + tap * dilation});
  }
  return {astype(c.text("activation", "none") == "none" ? y : nn::silu(y), c[0].dtype()),
          slice_along(samples, 2, {length, length + history})};
}

#define PELLUCID_WINDOW "auto_pad=NOTSET|SAME_LOWER|SAME_UPPER|VALID dilations kernel_shape pads strides "

constexpr Operator kOperators[] = {
    {"AveragePool", PELLUCID_WINDOW "ceil_mode count_include_pad", pooled<ops::average_pool>},
    {"CausalConvWithState", "activation=none|silu|swish dilation", causal_convolution},
    {"Col2Im", "dilations pads strides", columns_to_image},
    {"Conv", PELLUCID_WINDOW "group", [](const Call& c) { return convolved(c, c[0], c[1], c.input_or(2)); }},
    {"ConvInteger", PELLUCID_WINDOW "group",
     [](const Call& c) { return convolved_integers(c, c.input_or(2, 0), c[1], c.input_or(3, 0)); }},
    {"ConvTranspose", PELLUCID_WINDOW "group output_padding output_shape", transposed_convolution},
    {"GlobalAveragePool", "", pooled_globally<mean>},
    {"GlobalLpPool", "p", global_lp_pool},
    {"GlobalMaxPool", "", pooled_globally<max>},
    {"LpPool", PELLUCID_WINDOW "ceil_mode p", lp_pool},
    {"MaxPool", PELLUCID_WINDOW "ceil_mode storage_order=0|1", max_pool},
    {"MaxUnpool", "kernel_shape pads strides", max_unpool},
    {"QLinearConv", PELLUCID_WINDOW "group", quantized_convolution},
};

#undef PELLUCID_WINDOW

}  // namespace

std::size_t spatial_axes(const Call& c) {
  if (c[0].ndim() < 3) fail<ValueError>("the input {} has no spatial axis", to_string(c[0].shape()));
  return c[0].ndim() - 2;
}

Operators window_operators() { return kOperators; }

}  // namespace pellucid::onnx
