#include "models/weights.h"

#include "base/fail.h"
#include "formats/tensor_data.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/names.h"

namespace pellucid::models {
namespace {

const std::string kProjection = "lm_head.weight";

Tensor transposed(const Tensor& weight, DType dtype) { return astype(weight.T(), dtype); }

Layer named(const std::string& name, const Layer& layer) {
  return [name, layer](const Tensor& x) {
    const NameScope scope(name);
    return layer(x);
  };
}

}  // namespace

WeightReader::WeightReader(Checkpoint checkpoint, std::string base, const LoadOptions& options, Weights& weights)
    : checkpoint_(std::move(checkpoint)),
      base_(std::move(base)),
      read_options_({.mmap = options.mmap, .device = options.device}),
      dtype_(options.dtype),
      weights_(weights),
      // One kernel converts every weight. For transposing, one for each of a few shapes compiles sooner than one for
      // all.
      convert_(astype,
               {.dynamic = {{.dim = {.name = "elements", .min = 1, .max = formats::kMaxElements}}}, .name = "convert"}),
      transpose_(transposed, {.name = "transpose"}) {}

std::string WeightReader::stored_name(const std::string& name) const {
  return !checkpoint_.contains(base_ + name) && checkpoint_.contains(name) ? name : base_ + name;
}

const Tensor& WeightReader::read(const std::string& name, const std::string& from, const Shape& shape, Stored stored) {
  if (checkpoint_.shape(from) != shape) {
    fail<FileError>("{}: the tensor \"{}\" has the shape {}, but config.json implies {}", checkpoint_.path(), from,
                    to_string(checkpoint_.shape(from)), to_string(shape));
  }
  const DType stored_type = checkpoint_.dtype(from);
  if (!is_float(stored_type)) {
    fail<FileError>("{}: the tensor \"{}\" holds {}, and quantised weights are not supported", checkpoint_.path(), from,
                    name_of(stored_type));
  }
  if (!dtype_) dtype_ = stored_type;

  Tensor tensor = checkpoint_.read(from, read_options_);
  if (stored == Stored::InOut) {
    tensor = transpose_(tensor, *dtype_);
  } else if (stored_type != *dtype_) {
    tensor = reshape(convert_(reshape(tensor, {-1}), *dtype_), shape);
  }
  return weights_.emplace_back(Weight{name, std::move(tensor), stored}).tensor;
}

const Tensor& WeightReader::read(const std::string& name, const Shape& shape, Stored stored) {
  return read(base_ + name, stored_name(name), shape, stored);
}

Layer WeightReader::linear(const std::string& name, std::int64_t out, std::int64_t in, Bias bias, Stored stored) {
  const Tensor& weight = read(name + ".weight", stored == Stored::InOut ? Shape{in, out} : Shape{out, in}, stored);
  if (bias == Bias::Without) return named(name, [&weight](const Tensor& x) { return nn::linear(x, weight); });
  const Tensor& offset = read(name + ".bias", {out});
  return named(name, [&weight, &offset](const Tensor& x) { return nn::linear(x, weight, offset); });
}

Layer WeightReader::layer_norm(const std::string& name, std::int64_t width, double epsilon) {
  const Tensor& weight = read(name + ".weight", {width});
  const Tensor& bias = read(name + ".bias", {width});
  return named(name, [&weight, &bias, epsilon](const Tensor& x) { return nn::layer_norm(x, weight, bias, epsilon); });
}

Layer WeightReader::rms_norm(const std::string& name, std::int64_t width, double epsilon) {
  const Tensor& weight = read(name + ".weight", {width});
  return named(name, [&weight, epsilon](const Tensor& x) { return nn::rms_norm(x, weight, epsilon); });
}

const Tensor& WeightReader::table(const std::string& name, std::int64_t rows, std::int64_t width) {
  return read(name + ".weight", {rows, width});
}

WeightReader::Vocabulary WeightReader::vocabulary(const std::string& name, std::int64_t size, std::int64_t width,
                                                  bool tied) {
  // Of two tied tensors, a writer may have kept either.
  std::string from = stored_name(name + ".weight");
  if (tied && !checkpoint_.contains(from) && checkpoint_.contains(kProjection)) from = kProjection;
  const Tensor& embedding = read(base_ + name + ".weight", from, {size, width}, Stored::OutIn);
  if (tied) return {embedding, embedding};
  if (!checkpoint_.contains(kProjection)) {
    fail<FileError>("{} has no tensor \"{}\", and config.json does not set tie_word_embeddings", checkpoint_.path(),
                    kProjection);
  }
  return {embedding, read(kProjection, kProjection, {size, width}, Stored::OutIn)};
}

}  // namespace pellucid::models
