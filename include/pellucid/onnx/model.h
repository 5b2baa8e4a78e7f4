#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pellucid/tensor/jit.h"

namespace pellucid::onnx {

/// An input or an output, as the file declares it.
struct ValueInfo {
  /// A number, or the name of a dimension, which is empty if it has none.
  using Extent = std::variant<std::int64_t, std::string>;

  std::string name;
  std::optional<DType> dtype;  ///< Only an output may lack it.
  std::optional<std::vector<Extent>> shape;
};

/// Such as "input_ids: int64[batch, 128]".
std::string to_string(const ValueInfo& info);

struct LoadOptions {
  std::string device;
  /// Bounds for named dimensions of the inputs. One whose `min` is its `max` becomes a constant.
  std::vector<Dim> dims;
  /// Whether large weights are used where they lie in their files, which must then stay as they are.
  bool mmap = true;
};

using NamedTensors = std::map<std::string, Tensor>;

/// An ONNX model as a function of tensors. Copies share their weights and kernels, and any number of threads may call
/// one. It jits itself, and inside a jitted function it becomes part of that capture.
class Model {
 public:
  /// Inputs are moved to the model's device. A wrong name, type or shape is an error that says what was expected.
  NamedTensors operator()(const NamedTensors& inputs) const;

  /// In the file's order, and without those that have an initializer.
  [[nodiscard]] const std::vector<ValueInfo>& inputs() const;
  [[nodiscard]] const std::vector<ValueInfo>& outputs() const;
  [[nodiscard]] const std::string& device() const;
  /// The axes of the inputs that may vary, with their bounds.
  [[nodiscard]] const std::vector<JitOptions::Axis>& dynamic_axes() const;

 private:
  friend Model load(const std::string& path, const LoadOptions& options);
  struct State;
  explicit Model(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Throws FileError for a malformed file, and one ValueError that lists every operator, attribute and type in it that
/// is not supported.
Model load(const std::string& path, const LoadOptions& options = {});

}  // namespace pellucid::onnx
