#include <numbers>

#include "onnx/operator.h"

/// Window functions and Fourier transforms.
namespace pellucid::onnx {
namespace {

constexpr double kTau = 2 * std::numbers::pi;

/// a0 - a1 cos(x) + a2 cos(2x), over one turn.
Tensor cosine_window(const Call& c, double a0, double a1, double a2) {
  const Size size = c.size_in(0);
  const Tensor x = arange(size, {DType::Float64}) * kTau / (c.flag("periodic", true) ? size : size - 1);
  return astype(a0 - a1 * cos(x) + a2 * cos(2 * x), c.dtype("output_datatype", DType::Float32));
}

Tensor hamming_window(const Call& c) {
  if (c.node.opset < 29) return cosine_window(c, 25.0 / 46, 21.0 / 46, 0);
  return cosine_window(c, c.real("alpha", 0.54), c.real("beta", 0.46), 0);
}

/// The first `count` terms of the transform of length `length` of [..., samples, 1 or 2], as [..., count, 2]. It is a
/// product with the matrix of the roots of unity, in float64.
Tensor fourier(const Tensor& signal, const Size& length, const Size& count, bool inverse) {
  const Size parts = signal.shape(-1);
  if (parts != 1 && parts != 2) fail<ValueError>("the last axis of the signal must have 1 or 2 elements");
  if (length.max() < 1) fail<ValueError>("the length must be positive");
  const Tensor x = astype(slice_along(signal, -2, {0, length.at_most(signal.shape(-2))}), DType::Float64);
  const Tensor turns = expand_dims(arange(count), 1) * arange(x.shape(-2)) % length;
  const Tensor angle = astype(turns, DType::Float64) * (inverse ? kTau : -kTau) / length;
  // [count, the result's part, samples, the signal's part]
  const Tensor roots = stack({stack({cos(angle), -sin(angle)}, {2}), stack({sin(angle), cos(angle)}, {2})}, {1});
  return einsum("...np,kqnp->...kq", {x, slice_along(roots, 3, {0, parts})});
}

Tensor discrete_fourier(const Call& c) {
  const int rank = c[0].ndim();
  const int axis = axis_in(c.has(2) ? c.size_in(2) : c.node.opset < 20 ? c.integer("axis", 1) : -2, rank);
  if (axis == rank - 1) fail<ValueError>("the last axis holds the real and imaginary parts");
  const bool inverse = c.flag("inverse");
  const bool to_real = inverse && c.flag("onesided");
  Tensor x = moveaxis(c[0], axis, rank - 2);
  const Size samples = x.shape(-2);
  const Size length = c.has(1) ? c.size_in(1) : to_real ? 2 * (samples - 1) : samples;
  if (to_real) {
    // Each term also stands for its mirror image, unless that is the term itself.
    const Tensor twice = 2 * expand_dims(arange(samples), 1);
    x = astype(x, DType::Float64) * where(twice > length, 0, where((twice == 0) | (twice == length), 1, 2));
  }
  const Tensor y = fourier(x, length, c.flag("onesided") && !inverse ? length / 2 + 1 : length, inverse);
  const Tensor scaled = inverse ? slice_along(y, -1, {0, to_real ? 1 : 2}) / length : y;
  return astype(moveaxis(scaled, rank - 2, axis), c[0].dtype());
}

Tensor short_time_fourier(const Call& c) {
  const Tensor signal = c[0].ndim() == 2 ? expand_dims(c[0], 2) : c[0];
  const Size length = c.has(3) ? c.size_in(3) : c.has(2) ? c[2].shape(0) : signal.shape(1);
  const std::int64_t step = c.size_in(1).value();
  if (step < 1) fail<ValueError>("the frame step must be positive");
  const Tensor starts = arange((signal.shape(1) - length) / step + 1) * step;
  Tensor frames = astype(take(signal, expand_dims(starts, 1) + arange(length), {1}), DType::Float64);
  if (c.has(2)) frames = frames * expand_dims(c[2], 1);
  return astype(fourier(frames, length, c.flag("onesided", true) ? length / 2 + 1 : length, false), c[0].dtype());
}

/// Triangles whose corners lie evenly on the mel scale, each rounded down to a bin of the spectrum.
Tensor mel_weights(const Call& c) {
  const Size count = c.size_in(0);
  const auto mel = [&](std::size_t input) { return log1p(astype(reshape(c[input], {}), DType::Float64) / 700); };
  const auto corner = [&](int i) {
    const Tensor hertz = 700 * expm1((arange(count) + i) * ((mel(4) - mel(3)) / (count + 2)) + mel(3));
    return floor(hertz * (c.size_in(1) + 1) / reshape(c[2], {}));
  };
  const Tensor bin = expand_dims(arange(c.size_in(1) / 2 + 1, {DType::Float64}), 1);
  const Tensor peak = corner(1);
  const Tensor foot = where(bin < peak, corner(0), corner(2));
  const Tensor weights = where(bin == peak, 1, maximum(1 - abs(bin - peak) / abs(foot - peak), 0));
  return astype(weights, c.dtype("output_datatype", DType::Float32));
}

constexpr Operator kOperators[] = {
    {"BlackmanWindow", "output_datatype=type periodic",
     [](const Call& c) { return cosine_window(c, 0.42, 0.5, 0.08); }},
    {"DFT", "axis inverse onesided", discrete_fourier},
    {"HammingWindow", "alpha beta output_datatype=type periodic", hamming_window},
    {"HannWindow", "output_datatype=type periodic", [](const Call& c) { return cosine_window(c, 0.5, 0.5, 0); }},
    {"MelWeightMatrix", "output_datatype=type", mel_weights},
    {"STFT", "onesided", short_time_fourier},
};

}  // namespace

Operators signal_operators() { return kOperators; }

}  // namespace pellucid::onnx
