#include <algorithm>
#include <cmath>

#include "onnx/operator.h"
#include "ops/convolution.h"
#include "tensor/builder.h"

/// Operators that look at a neighbourhood of each element: convolution, pooling and resizing.
namespace pellucid::onnx {
namespace {

std::size_t spatial_axes(const Call& c) {
  if (c[0].ndim() < 3) fail<ValueError>("the input {} has no spatial axis", to_string(c[0].shape()));
  return c[0].ndim() - 2;
}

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
  return kernel;
}

Tensor convolved(const Call& c, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Builder builder("convolution");
  return builder.tensor(ops::convolution("convolution", builder.node(x), builder.node(weight), builder.optional(bias),
                                         window_of(c, kernel_of(c, weight)), c.integer("group", 1)));
}

/// In float64, which holds these sums exactly.
Tensor convolved_integers(const Call& c, const Tensor& x_zero, const Tensor& weight, const Tensor& weight_zero) {
  const Tensor centered = astype(weight, DType::Float64) - along(weight_zero, 0, weight.ndim());
  return astype(convolved(c, astype(c[0], DType::Float64) - x_zero, centered, {}), DType::Int32);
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

/// How one axis is resized.
struct Stretch {
  int axis = 0;
  std::int64_t from = 0;
  std::int64_t to = 0;
  double scale = 1;
};

std::vector<Stretch> stretches_of(const Call& c) {
  const int rank = c[0].ndim();
  const std::vector<int> axes = c.has_attribute("axes") ? axes_in(c.list("axes", 4), rank) : axes_between(0, rank);
  const bool by_sizes = c.has(3) && c[3].size() != 0;
  const Shape sizes = by_sizes ? c.sizes_in(3) : Shape();
  const Reals scales = by_sizes                    ? Reals()
                       : c.has_attribute("scales") ? c.attribute("scales").reals
                                                   : c.reals_in(c.node.opset < 11 ? 1 : 2);
  if (sizes.size() + scales.size() != axes.size()) fail<ValueError>("needs a scale or a size for each axis");
  const std::string policy = by_sizes ? c.text("keep_aspect_ratio_policy", "stretch") : "stretch";
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (policy == "stretch" && (by_sizes ? sizes[i] == c[0].shape(axes[i]) : scales[i] == 1)) continue;
    const std::int64_t from = c[0].shape(axes[i]).value();
    const auto extent = static_cast<double>(from);
    const double to =
        by_sizes ? static_cast<double>(sizes[i].value()) : std::floor(static_cast<float>(extent * scales[i]));
    if (from == 0 || !(to >= 0 && to <= INT32_MAX)) fail<ValueError>("cannot resize an axis of {} to {}", from, to);
    stretches.push_back({axes[i], from, static_cast<std::int64_t>(to), by_sizes ? to / extent : scales[i]});
  }
  if (policy == "stretch" || stretches.empty()) return stretches;
  const auto [least, greatest] = std::ranges::minmax(stretches, {}, &Stretch::scale);
  for (Stretch& stretch : stretches) {
    stretch.scale = policy == "not_larger" ? least.scale : greatest.scale;
    stretch.to = std::llround(stretch.scale * static_cast<double>(stretch.from));
  }
  return stretches;
}

/// Where in the input each element of the result lies, in float64.
Tensor source_positions(const Call& c, const Stretch& s) {
  const std::string mode = c.text("coordinate_transformation_mode", c.node.opset < 11 ? "asymmetric" : "half_pixel");
  const Tensor y = arange(s.to, {DType::Float64});
  const auto from = static_cast<double>(s.from);
  if (mode == "asymmetric") return y / s.scale;
  if (s.to == 1 && (mode == "align_corners" || mode == "pytorch_half_pixel")) return y;
  if (mode == "align_corners") return y * (from - 1) / (s.to - 1);
  const double shift =
      mode == "half_pixel_symmetric" ? from / 2 * (1 - static_cast<double>(s.to) / (s.scale * from)) : 0;
  return (y + 0.5) / s.scale - 0.5 + shift;
}

Tensor nearest(const Call& c, const Tensor& x, const Stretch& s) {
  const std::string mode = c.text("nearest_mode", c.node.opset >= 11 ? "round_prefer_floor"
                                                  : s.scale < 1      ? "ceil"
                                                                     : "floor");
  // Rounding to float32 first keeps a position that is whole, or halfway, from falling just short.
  const Tensor at = astype(source_positions(c, s), DType::Float32);
  const Tensor rounded = mode == "floor"               ? floor(at)
                         : mode == "ceil"              ? ceil(at)
                         : mode == "round_prefer_ceil" ? floor(at + 0.5)
                                                       : ceil(at - 0.5);
  return take(x, clip(astype(rounded, DType::Int64), 0, s.from - 1), {s.axis});
}

Tensor interpolated(const Call& c, const Tensor& x, const Stretch& s) {
  const bool is_cubic = c.text("mode") == "cubic";
  const double narrowing = c.flag("antialias") ? std::min(s.scale, 1.0) : 1;
  const auto reach = static_cast<std::int64_t>(std::ceil((is_cubic ? 2 : 1) / std::max(narrowing, 0x1p-31)));
  const Tensor at = expand_dims(source_positions(c, s), 1);
  const Tensor taps = astype(floor(at), DType::Int64) + arange(1 - reach, reach + 1);
  const Tensor d = abs(taps - at) * narrowing;
  const double a = c.real("cubic_coeff_a", -0.75);
  Tensor weights =
      is_cubic ? where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))
               : maximum(1 - d, 0);
  if (c.flag("exclude_outside")) weights = where((taps >= 0) & (taps < s.from), weights, 0);
  Shape shape(x.ndim() - s.axis + 1, 1);
  shape[0] = s.to;
  shape[1] = 2 * reach;
  const Tensor shares = reshape(astype(weights / sum(weights, {1, true}), x.dtype()), shape);
  return sum(take(x, clip(taps, 0, s.from - 1), {s.axis}) * shares, {s.axis + 1});
}

Tensor resized(const Call& c) {
  const bool is_nearest = c.text("mode", "nearest") == "nearest";
  if (!is_nearest && !is_float(c[0].dtype())) fail<TypeError>("interpolating integers is not supported");
  Tensor x = is_nearest ? c[0] : wide(c[0]);
  for (const Stretch& stretch : stretches_of(c)) x = is_nearest ? nearest(c, x, stretch) : interpolated(c, x, stretch);
  return astype(x, c[0].dtype());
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

/// The positions in an axis of the input that a coordinate of the grid names.
Tensor grid_positions(const Call& c, const Tensor& coordinate, const Size& extent) {
  const auto size = static_cast<double>(extent.value());
  const double low = c.flag("align_corners") ? 0 : -0.5;
  const double range = size - 1 - 2 * low;
  const Tensor from_low = (wide(coordinate) + 1) / 2 * range;
  const std::string padding = c.text("padding_mode", "zeros");
  if (padding == "zeros") return clip(from_low + low, -2, size + 1);
  const bool reflects = padding == "reflection" && range > 0;
  return clip((reflects ? range - abs(from_low % (2 * range) - range) : from_low) + low, 0, size - 1);
}

Tensor grid_sample(const Call& c) {
  const auto axes = static_cast<int>(spatial_axes(c));
  if (c[1].shape(-1) != axes) fail<ValueError>("the grid needs a coordinate for each of {} axes", axes);
  const bool is_nearest = c.text("mode") == "nearest";
  Tensor total = 0;
  for (int corner = 0; corner < (is_nearest ? 1 : 1 << axes); ++corner) {
    std::vector<Index> indices{along(arange(c[0].shape(0)), 0, axes + 2), along(arange(c[0].shape(1)), 1, axes + 2)};
    Tensor weight = 1;
    Tensor inside = true;
    for (int i = 0; i < axes; ++i) {
      const Size extent = c[0].shape(2 + i);
      const Tensor at = expand_dims(grid_positions(c, c[1][{ellipsis, axes - 1 - i}], extent), 1);
      const Tensor tap = is_nearest ? round(at) : floor(at) + ((corner >> i) & 1);
      if (!is_nearest) weight = weight * (1 - abs(at - tap));
      inside = inside & (tap >= 0) & (tap < extent);
      indices.emplace_back(clip(astype(tap, DType::Int64), 0, extent - 1));
    }
    total = total + where(inside, c[0].get(indices) * weight, 0);
  }
  return astype(total, c[0].dtype());
}

#define PELLUCID_WINDOW "auto_pad=NOTSET|SAME_LOWER|SAME_UPPER|VALID dilations kernel_shape pads strides "

constexpr Operator kOperators[] = {
    {"AveragePool", PELLUCID_WINDOW "ceil_mode count_include_pad", pooled<ops::average_pool>},
    {"CausalConvWithState", "activation=none|silu|swish dilation", causal_convolution},
    {"Conv", PELLUCID_WINDOW "group", [](const Call& c) { return convolved(c, c[0], c[1], c.input_or(2)); }},
    {"ConvInteger", PELLUCID_WINDOW "group",
     [](const Call& c) { return convolved_integers(c, c.input_or(2, 0), c[1], c.input_or(3, 0)); }},
    {"ConvTranspose", PELLUCID_WINDOW "group output_padding output_shape", transposed_convolution},
    {"GlobalAveragePool", "", pooled_globally<mean>},
    {"GlobalMaxPool", "", pooled_globally<max>},
    {"GridSample", "align_corners mode=bilinear|linear|nearest padding_mode=border|reflection|zeros", grid_sample},
    {"LpPool", PELLUCID_WINDOW "ceil_mode p", lp_pool},
    {"MaxPool", PELLUCID_WINDOW "ceil_mode storage_order=0", pooled<ops::max_pool>},
    {"QLinearConv", PELLUCID_WINDOW "group", quantized_convolution},
    {"Resize",
     "antialias axes coordinate_transformation_mode=align_corners|asymmetric|half_pixel|half_pixel_symmetric|"
     "pytorch_half_pixel cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy=not_larger|not_smaller|stretch mode=cubic|linear|nearest "
     "nearest_mode=ceil|floor|round_prefer_ceil|round_prefer_floor",
     resized},
    {"Upsample", "mode=linear|nearest scales", resized},
};

#undef PELLUCID_WINDOW

}  // namespace

Operators window_operators() { return kOperators; }

}  // namespace pellucid::onnx
