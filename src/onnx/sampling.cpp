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
    const Size extent = size[2 + i];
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
    {"GridSample", "align_corners mode=bilinear|linear|nearest padding_mode=border|reflection|zeros", grid_sample},
    {"Resize",
     "antialias axes coordinate_transformation_mode=align_corners|asymmetric|half_pixel|half_pixel_symmetric|"
     "pytorch_half_pixel cubic_coeff_a exclude_outside extrapolation_value "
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
