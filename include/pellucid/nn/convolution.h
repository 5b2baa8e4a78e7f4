#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "pellucid/nn/module.h"

/// Convolution and pooling of [batch, channels, spatial axes...], with PyTorch's definitions and weight layouts. The
/// batch axis may be left out.
namespace pellucid::nn {

/// A number for each spatial axis, or one for all of them.
struct PerAxis {
  PerAxis() = default;
  PerAxis(std::int64_t all) : items{all} {}
  PerAxis(std::initializer_list<std::int64_t> each) : items(each) {}
  PerAxis(std::vector<std::int64_t> each) : items(std::move(each)) {}

  std::vector<std::int64_t> items;
};

struct ConvOptions {
  PerAxis stride = 1;
  PerAxis padding = 0;
  PerAxis output_padding = 0;  ///< For a transposed convolution alone.
  PerAxis dilation = 1;
  std::int64_t groups = 1;
};

struct MaxPoolOptions {
  PerAxis stride;  ///< The kernel's size if absent.
  PerAxis padding = 0;
  PerAxis dilation = 1;
  bool ceil_mode = false;
};

struct AvgPoolOptions {
  PerAxis stride;  ///< The kernel's size if absent.
  PerAxis padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

/// `weight` is [out, in / groups, kernel...].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
/// `weight` is [in, out / groups, height, width].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvOptions& options = {});
Tensor max_pool2d(const Tensor& x, const PerAxis& kernel_size, const MaxPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, const PerAxis& kernel_size, const AvgPoolOptions& options = {});

struct ConvLayerOptions {
  PerAxis stride = 1;
  PerAxis padding = 0;
  PerAxis output_padding = 0;
  PerAxis dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
  DType dtype = DType::Float32;
  std::string device;
};

template <int kAxes, bool kTransposed>
class Convolution : public Module {
 public:
  Convolution(std::int64_t in_channels, std::int64_t out_channels, const PerAxis& kernel_size,
              const ConvLayerOptions& layer = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  Tensor bias;
  ConvOptions options;
};

using Conv1d = Convolution<1, false>;
using Conv2d = Convolution<2, false>;
using ConvTranspose2d = Convolution<2, true>;

template <class Options, Tensor (*kPool)(const Tensor&, const PerAxis&, const Options&)>
class Pooling : public Module {
 public:
  explicit Pooling(PerAxis kernel_size, Options options = {})
      : kernel_size(std::move(kernel_size)), options(std::move(options)) {}
  Tensor operator()(const Tensor& x) const { return kPool(x, kernel_size, options); }

  PerAxis kernel_size;
  Options options;
};

using MaxPool2d = Pooling<MaxPoolOptions, max_pool2d>;
using AvgPool2d = Pooling<AvgPoolOptions, avg_pool2d>;

}  // namespace pellucid::nn
