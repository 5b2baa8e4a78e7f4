#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pellucid/onnx/model.h"

/// A model as it is held once it is read: its operators are looked up, and its functions expanded.
namespace pellucid::onnx {

constexpr std::int64_t kOldestOpset = 7;
constexpr std::int64_t kNewestOpset = 29;
/// The host keeps the elements of tensors up to this size, which covers every shape, list of axes and of pads.
constexpr std::int64_t kMostKnownElements = 64;

using Integers = std::vector<std::int64_t>;
using Reals = std::vector<double>;

/// A tensor, and its elements if the host knows them without running anything.
struct Value {
  Tensor tensor;
  std::optional<Shape> sizes;  ///< Of integers and bools. They may depend on named dimensions.
  std::optional<Reals> reals;
  /// Between segments, the Dim that each extent and each of `sizes` stands for. One without a name is a constant.
  std::vector<Dim> axes;
  std::vector<Dim> elements;
};

using Values = std::vector<Value>;

struct Graph;
struct Operator;

/// A single number is a list of one.
struct Attribute {
  Integers integers;
  Reals reals;
  std::vector<std::string> texts;
  std::shared_ptr<const Value> tensor;
  std::shared_ptr<const Graph> graph;
};

using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Node {
  std::string type;
  std::string name;
  std::int64_t opset = 0;
  std::vector<std::string> inputs;  ///< An empty name stands for one that is left out, here and in `outputs`.
  std::vector<std::string> outputs;
  Attributes attributes;
  const Operator* definition = nullptr;
  std::shared_ptr<const Graph>
      function;  ///< In place of a definition: a local function, with its attributes filled in.
};

struct Graph {
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::map<std::string, std::shared_ptr<const Value>> constants;  ///< Initializers, and the results of Constant nodes.
  std::vector<Node> nodes;
};

/// The type with that number in TensorProto.DataType, if a tensor can have it.
std::optional<DType> dtype_numbered(std::int64_t number);

/// Reads and checks the whole graph, and only then puts its weights on the device.
Graph read_model(const std::string& path, const std::string& device, bool mmap);

}  // namespace pellucid::onnx
