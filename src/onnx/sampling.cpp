#include <algorithm>
#include <array>
#include <cmath>

#include "onnx/operator.h"

/// Operators that read an image between its pixels.
namespace pellucid::onnx {
namespace {

/// How one axis is resized.
struct Stretch {
  int axis = 0;
  Size from;
  Size to;
  std::optional<double> factor;  ///< If that is not `to / from`.
  std::int64_t entry = 0;        ///< Its place in the node's lists.

  [[nodiscard]] double scale() const {
    return factor ? *factor : static_cast<double>(to.value()) / static_cast<double>(from.value());
  }
};

bool crops(const Call& c) { return c.text("coordinate_transformation_mode") == "tf_crop_and_resize"; }

/// It stays symbolic where the product in float32 is exact: for a whole scale, or the inverse of a power of two.
Size scaled(const Size& extent, double scale) {
  constexpr double kMost = 1 << 16;
  if (!extent.is_constant() && scale >= 1 / kMost && scale <= kMost) {
    if (scale == std::floor(scale)) return extent * static_cast<std::int64_t>(scale);
    if (scale == std::exp2(std::ilogb(scale))) return extent / static_cast<std::int64_t>(1 / scale);
  }
  const double to = std::floor(static_cast<float>(static_cast<double>(extent.value()) * scale));
  if (!(to >= 0 && to <= INT32_MAX)) fail<ValueError>("cannot resize an axis of {} to {}", extent.value(), to);
  return static_cast<std::int64_t>(to);
}

std::vector<Stretch> stretches_of(const Call& c) {
  const int rank = c[0].ndim();
  const std::vector<int> axes = c.has_attribute("axes") ? axes_in(c.list("axes", 4), rank) : axes_between(0, rank);
  const bool by_sizes = c.has(3) && c[3].size() != 0;
  const Shape sizes = by_sizes ? c.sizes_in(3) : Shape();
  const Reals scales = by_sizes                    ? Reals()
                       : c.has_attribute("scales") ? c.attribute("scales").reals
                                                   : c.reals_in(c.node.opset < 11 ? 1 : 2);
  if (sizes.size() + scales.size() != axes.size()) fail<ValueError>("needs a scale or a size for each axis");
  if (crops(c) && !by_sizes) fail<ValueError>("tf_crop_and_resize by scales is not supported");
  if (crops(c) && c[1].shape() != Shape{2 * axes.size()})
    fail<ValueError>("roi needs a start and an end for each axis");
  const std::string policy = by_sizes ? c.text("keep_aspect_ratio_policy", "stretch") : "stretch";
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::optional<Reals> roi = crops(c) ? c.value(1).reals : std::nullopt;
    const bool whole = !crops(c) || (roi && (*roi)[i] == 0 && (*roi)[axes.size() + i] == 1);
    if (whole && policy == "stretch" && (by_sizes ? sizes[i] == c[0].shape(axes[i]) : scales[i] == 1)) continue;
    const Size from = c[0].shape(axes[i]);
    // A fixed axis, such as the channels, stays fixed for the nodes that follow.
    const Size to = !by_sizes ? scaled(from, scales[i]) : from.is_constant() ? Size(sizes[i].value()) : sizes[i];
    if (from == 0 || to.max() < 0 || to.min() > INT32_MAX)
      fail<ValueError>("cannot resize an axis of {} to {}", to_string(from), to_string(to));
    stretches.push_back(
        {axes[i], from, to, by_sizes ? std::nullopt : std::optional(scales[i]), static_cast<std::int64_t>(i)});
  }
  if (policy == "stretch" || stretches.empty()) return stretches;
  const auto [least, greatest] = std::ranges::minmax(stretches, {}, &Stretch::scale);
  for (Stretch& stretch : stretches) {
    stretch.factor = policy == "not_larger" ? least.scale() : greatest.scale();
    stretch.to = std::llround(stretch.scale() * static_cast<double>(stretch.from.value()));
  }
  return stretches;
}

/// Where in the input each element of the result lies, in float64.
Tensor source_positions(const Call& c, const Stretch& s) {
  const std::string mode = c.text("coordinate_transformation_mode", c.node.opset < 11 ? "asymmetric" : "half_pixel");
  const Tensor y = arange(s.to, {DType::Float64});
  const auto real = [](const Size& size) { return full({}, size, {DType::Float64}); };
  const Tensor scale = s.factor ? Tensor(*s.factor) : real(s.to) / real(s.from);
  const Size gaps = (s.to - 1).at_least(1);
  if (mode == "asymmetric") return y / scale;
  if (mode == "tf_half_pixel_for_nn") return (y + 0.5) / scale;
  if (mode == "align_corners") return y * (s.from - 1) / gaps;
  if (crops(c)) {
    const Tensor ends = reshape(astype(c[1], DType::Float64), {2, -1})[{Slice{}, s.entry}];
    return (ends[0] + (ends[1] - ends[0]) * where(real(s.to) == 1, 0.5, y / gaps)) * (s.from - 1);
  }
  const Tensor at = (y + 0.5) / scale - 0.5;
  if (mode == "pytorch_half_pixel") return where(real(s.to) == 1, 0, at);
  return mode == "half_pixel_symmetric" ? at + (real(s.from) - real(s.to) / scale) / 2 : at;
}

Tensor nearest(const Call& c, const Tensor& x, const Stretch& s) {
  const std::string mode = c.text("nearest_mode", c.node.opset >= 11 ? "round_prefer_floor"
                                                  : s.scale() < 1    ? "ceil"
                                                                     : "floor");
  // Rounding to float32 first keeps a position that is whole, or halfway, from falling just short.
  const Tensor at = astype(source_positions(c, s), DType::Float32);
  const Tensor rounded = mode == "floor"               ? floor(at)
                         : mode == "ceil"              ? ceil(at)
                         : mode == "round_prefer_ceil" ? floor(at + 0.5)
                                                       : ceil(at - 0.5);
  return take(x, clip(astype(rounded, DType::Int64), 0, s.from - 1), {s.axis});
}

/// Keys' kernel at the distance `d`.
Tensor cubic_weight(const Tensor& d, double a) {
  return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0));
}

Tensor interpolated(const Call& c, const Tensor& x, const Stretch& s) {
  const bool is_cubic = c.text("mode") == "cubic";
  const double narrowing = c.flag("antialias") ? std::min(s.scale(), 1.0) : 1;
  const auto reach = static_cast<std::int64_t>(std::ceil((is_cubic ? 2 : 1) / std::max(narrowing, 0x1p-31)));
  const Tensor at = expand_dims(source_positions(c, s), 1);
  const Tensor taps = astype(floor(at), DType::Int64) + arange(1 - reach, reach + 1);
  const Tensor d = abs(taps - at) * narrowing;
  Tensor weights = is_cubic ? cubic_weight(d, c.real("cubic_coeff_a", -0.75)) : maximum(1 - d, 0);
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
  Tensor outside;
  for (const Stretch& stretch : stretches_of(c)) {
    x = is_nearest ? nearest(c, x, stretch) : interpolated(c, x, stretch);
    if (!crops(c)) continue;
    const Tensor at = along(astype(source_positions(c, stretch), DType::Float32), stretch.axis, x.ndim());
    const Tensor beyond = (at < 0) | (at > stretch.from - 1);
    outside = outside.defined() ? outside | beyond : beyond;
  }
  if (outside.defined()) x = where(outside, astype(full({}, c.real("extrapolation_value", 0)), x.dtype()), x);
  return astype(x, c[0].dtype());
}

/// The elements along one axis of an image that a sample mixes, and their weights.
struct Tap {
  Tensor position;
  Tensor weight;
};
using Taps = std::vector<Tap>;

Taps linear_taps(const Tensor& at) {
  const Tensor below = floor(at);
  return {{below, 1 - (at - below)}, {below + 1, at - below}};
}

/// The sum over all choices of one tap for each spatial axis. `leading` indexes the other axes, and what lies outside
/// the image is zero.
Tensor mix(const Tensor& image, const std::vector<Index>& leading, const std::vector<Taps>& axes) {
  std::size_t choices = 1;
  for (const Taps& taps : axes) choices *= taps.size();
  Tensor total = 0;
  for (std::size_t choice = 0; choice < choices; ++choice) {
    std::vector<Index> indices = leading;
    Tensor weight = 1;
    Tensor inside = true;
    for (std::size_t rest = choice; const Taps& taps : axes) {
      const Tap& tap = taps[rest % taps.size()];
      rest /= taps.size();
      const Size extent = image.shape(static_cast<int>(indices.size()));
      weight = weight * tap.weight;
      inside = inside & (tap.position >= 0) & (tap.position < extent);
      indices.emplace_back(clip(astype(tap.position, DType::Int64), 0, extent - 1));
    }
    total = total + where(inside, image.get(indices) * weight, 0);
  }
  return total;
}

/// The taps in an axis of the input for one coordinate of the grid.
Taps grid_taps(const Call& c, const Tensor& coordinate, const Size& extent) {
  const auto size = static_cast<double>(extent.value());
  const double low = c.flag("align_corners") ? 0 : -0.5;
  const double range = size - 1 - 2 * low;
  const std::string padding = c.text("padding_mode", "zeros");
  const auto padded = [&](const Tensor& at) {
    if (padding == "zeros") return clip(at, -2, size + 1);
    const bool reflects = padding == "reflection" && range > 0;
    return clip(reflects ? range - abs((at - low) % (2 * range) - range) + low : at, 0, size - 1);
  };
  const Tensor at = (wide(coordinate) + 1) / 2 * range + low;
  if (c.text("mode") == "nearest") return {{round(padded(at)), 1}};
  if (!c.text("mode").ends_with("cubic")) return linear_taps(padded(at));
  Taps taps;
  for (const int step : {-1, 0, 1, 2})
    taps.push_back({padded(floor(at) + step), cubic_weight(abs(at - floor(at) - step), -0.75)});
  return taps;
}

Tensor grid_sample(const Call& c) {
  const auto axes = static_cast<int>(spatial_axes(c));
  if (c[1].shape(-1) != axes) fail<ValueError>("the grid needs a coordinate for each of {} axes", axes);
  std::vector<Taps> taps;
  for (int i = 0; i < axes; ++i)
    taps.push_back(grid_taps(c, expand_dims(c[1][{ellipsis, axes - 1 - i}], 1), c[0].shape(2 + i)));
  const std::vector<Index> leading{along(arange(c[0].shape(0)), 0, axes + 2),
                                   along(arange(c[0].shape(1)), 1, axes + 2)};
  return astype(mix(c[0], leading, taps), c[0].dtype());
}

/// Samples the input for every term of every window, and multiplies that by the weight.
Tensor deformable_convolution(const Call& c) {
  const auto axes = static_cast<int>(spatial_axes(c));
  const std::int64_t groups = c.integer("group", 1);
  const std::int64_t offset_groups = c.integer("offset_group", 1);
  if (groups < 1 || offset_groups < 1 || c[1].ndim() != axes + 2 || c[2].ndim() != axes + 2)
    fail<ValueError>("its weight, offsets or groups do not fit the input");
  const Size batch = c[0].shape(0);
  const Size terms = size_between(c[1], 2, axes + 2);
  const Size pixels = size_between(c[2], 2, axes + 2);
  // Everything is over [batch, offset groups, their channels, terms, pixels].
  const Tensor offsets = reshape(wide(c[2]), {batch, offset_groups, 1, terms, axes, pixels});
  std::vector<Taps> taps;
  for (int i = 0; i < axes; ++i) {
    const auto coordinate = [&](const Tensor& x, const Size& count) {
      return floor_divide(arange(count), size_between(x, 3 + i, axes + 2)) % x.shape(2 + i);
    };
    const Tensor start =
        coordinate(c[2], pixels) * c.integers("strides", axes, 1)[i] - c.integers("pads", 2 * spatial_axes(c), 0)[i];
    const Tensor step = expand_dims(coordinate(c[1], terms), 1) * c.integers("dilations", axes, 1)[i];
    taps.push_back(linear_taps(offsets[{ellipsis, i, Slice{}}] + (start + step)));
  }
  const Tensor channels = reshape(arange(c[0].shape(1)), {1, offset_groups, c[0].shape(1) / offset_groups, 1, 1});
  Tensor samples = mix(c[0], {along(arange(batch), 0, 5), channels}, taps);
  if (c.has(4)) samples = samples * reshape(c[4], {batch, offset_groups, 1, terms, pixels});
  const Size depth = c[1].shape(1) * terms;
  const Tensor sums = matmul(reshape(wide(c[1]), {groups, c[1].shape(0) / groups, depth}),
                             reshape(samples, {batch, groups, depth, pixels}));
  Shape shape = c[2].shape();
  shape[1] = c[1].shape(0);
  const Tensor y = reshape(sums, shape);
  return astype(c.has(3) ? y + along(c[3], 1, axes + 2) : y, c[0].dtype());
}

Tensor affine_grid(const Call& c) {
  const Shape size = c.sizes_in(1);
  const int axes = static_cast<int>(size.size()) - 2;
  if (axes < 1 || c[0].ndim() != 3 || c[0].shape(1) != axes || c[0].shape(2) != axes + 1) {
    fail<ValueError>("theta {} does not fit the size {}", to_string(c[0].shape()), to_string(size));
  }
  Shape spread(axes + 2, 1);
  spread.front() = c[0].shape(0);
  spread.back() = axes;
  const auto column = [&](int i) { return reshape(wide(c[0][{ellipsis, i}]), spread); };
  Tensor grid = column(axes);
  for (int i = 0; i < axes; ++i) {
    const Size& extent = size[2 + i];
    const Tensor twice = 2 * along(arange(extent, {grid.dtype()}), 1 + i, axes + 2);
    const Tensor at = c.flag("align_corners") ? twice / (extent - 1).at_least(1) : (twice + 1) / extent;
    grid = grid + column(axes - 1 - i) * (at - 1);
  }
  return astype(grid, c[0].dtype());
}

/// Where the samples of each region lie along one axis of the image.
struct Samples {
  Tensor at;      ///< Over [regions, channels, bins, bins, samples, samples].
  Tensor count;   ///< In a bin.
  Tensor counts;  ///< Whether a sample is among those.
};

Samples samples_along(const Call& c, int i) {
  constexpr int kRank = 6;
  const bool is_shifted =
      c.text("coordinate_transformation_mode", c.node.opset < 16 ? "" : "half_pixel") == "half_pixel";
  const auto edge = [&](int column) {
    return along(wide(c[1][{Slice{}, column}]), 0, kRank) * c.real("spatial_scale", 1) - (is_shifted ? 0.5 : 0);
  };
  const Tensor start = edge(1 - i);
  const Tensor length = edge(3 - i) - start;
  const std::int64_t bins = c.integer(i == 0 ? "output_height" : "output_width", 1);
  const Tensor bin = (is_shifted ? length : maximum(length, 1)) / bins;
  const std::int64_t ratio = c.integer("sampling_ratio", 0);
  const Tensor count = ratio > 0 ? full({}, ratio, {bin.dtype()}) : maximum(ceil(bin), 0);
  const Size most = ratio > 0           ? ratio
                    : count.size() == 0 ? 1
                                        : sizes_of({astype(max(count), DType::Int64)}).front().at_least(1);
  const Tensor sample = along(arange(most, {bin.dtype()}), 4 + i, kRank);
  return {start + along(arange(bins), 2 + i, kRank) * bin + (sample + 0.5) * bin / maximum(count, 1), count,
          sample < count};
}

Tensor roi_align(const Call& c) {
  if (spatial_axes(c) != 2 || c[1].ndim() != 2 || c[1].shape(1) != 4)
    fail<ValueError>("needs images, and regions of four numbers");
  const std::array samples{samples_along(c, 0), samples_along(c, 1)};
  const bool by_maximum = c.text("mode") == "max";
  Tensor value;
  for (int corner = 0; corner < 4; ++corner) {
    std::vector<Index> indices{along(c[2], 0, 6), along(arange(c[0].shape(1)), 1, 6)};
    Tensor weight = 1;
    for (int i = 0; i < 2; ++i) {
      const Size extent = c[0].shape(2 + i);
      const Tensor& given = samples.at(i).at;
      const Tensor at = clip(given, 0, extent - 1);
      const Tensor tap = floor(at) + ((corner >> i) & 1);
      weight = weight * where((given < -1) | (given > extent), 0, 1 - abs(at - tap));
      indices.emplace_back(clip(astype(tap, DType::Int64), 0, extent - 1));
    }
    const Tensor term = c[0].get(indices) * weight;
    value = corner == 0 ? term : by_maximum ? maximum(value, term) : value + term;
  }
  const Tensor counts = samples[0].counts & samples[1].counts;
  const Tensor count = samples[0].count * samples[1].count;
  const std::vector<int> within{4, 5};
  const Tensor pooled = by_maximum ? max(where(counts, value, -HUGE_VAL), {within, true})
                                   : sum(where(counts, value, 0), {within, true}) / maximum(count, 1);
  return astype(squeeze(where(count == 0, 0, pooled), within), c[0].dtype());
}

constexpr Operator kOperators[] = {
    {"AffineGrid", "align_corners", affine_grid},
    {"DeformConv", "dilations group kernel_shape offset_group pads strides", deformable_convolution},
    {"GridSample", "align_corners mode=bicubic|bilinear|cubic|linear|nearest padding_mode=border|reflection|zeros",
     grid_sample},
    {"Resize",
     "antialias axes coordinate_transformation_mode=align_corners|asymmetric|half_pixel|half_pixel_symmetric|"
     "pytorch_half_pixel|tf_crop_and_resize|tf_half_pixel_for_nn cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy=not_larger|not_smaller|stretch mode=cubic|linear|nearest "
     "nearest_mode=ceil|floor|round_prefer_ceil|round_prefer_floor",
     resized},
    {"RoiAlign",
     "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width "
     "sampling_ratio spatial_scale",
     roi_align},
    {"Upsample", "mode=linear|nearest scales", resized},
};

}  // namespace

Operators sampling_operators() { return kOperators; }

}  // namespace pellucid::onnx
