#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "pellucid/formats/safetensors.h"
#include "pellucid/models/model.h"

namespace pellucid::models {

using Layer = std::function<Tensor(const Tensor&)>;

/// How a checkpoint holds a matrix. In memory it is always [out, in], from which a row streams fastest.
enum class Stored : std::uint8_t { OutIn, InOut };

enum class Bias : std::uint8_t { Without, With };

struct Weight {
  std::string name;
  Tensor tensor;
  Stored stored = Stored::OutIn;
};

/// A deque, since layers refer to their weights by address.
using Weights = std::deque<Weight>;

/// Reads the weights that an architecture asks for, one at a time, so that converting them needs room for only one.
class WeightReader {
 public:
  /// Names start with `base`, which a checkpoint of the bare model leaves out.
  WeightReader(Checkpoint checkpoint, std::string base, const LoadOptions& options, Weights& weights);

  Layer linear(const std::string& name, std::int64_t out, std::int64_t in, Bias bias, Stored stored = Stored::OutIn);
  Layer layer_norm(const std::string& name, std::int64_t width, double epsilon);
  Layer rms_norm(const std::string& name, std::int64_t width, double epsilon);
  const Tensor& table(const std::string& name, std::int64_t rows, std::int64_t width);

  struct Vocabulary {
    const Tensor& embedding;
    const Tensor& projection;  ///< The same tensor, if they are tied.
  };
  /// The first thing to read: its type is the model's, unless the options name one.
  Vocabulary vocabulary(const std::string& name, std::int64_t size, std::int64_t width, bool tied);

 private:
  std::string stored_name(const std::string& name) const;
  const Tensor& read(const std::string& name, const std::string& from, const Shape& shape, Stored stored);
  const Tensor& read(const std::string& name, const Shape& shape, Stored stored = Stored::OutIn);

  Checkpoint checkpoint_;
  std::string base_;
  ReadOptions read_options_;
  std::optional<DType> dtype_;
  Weights& weights_;
  Jitted<Tensor(const Tensor&, DType)> convert_;
  Jitted<Tensor(const Tensor&, DType)> transpose_;
};

}  // namespace pellucid::models
