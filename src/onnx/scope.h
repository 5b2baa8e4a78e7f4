#pragma once

#include <unordered_map>

#include "onnx/graph.h"

namespace pellucid::onnx {

class Replayer;

/// The values of one run of one graph.
class Scope {
 public:
  /// With a replayer, the nodes run as captured segments. Without one they are plain tensor code, which computes the
  /// elements that an operator needs on the host, or throws ValueError for them inside a capture.
  Scope(const Graph& graph, Scope* outer, const std::string& device, Replayer* replayer)
      : graph_(graph), outer_(outer), device_(device), replayer_(replayer) {}

  /// Runs the whole graph, and gives its outputs.
  Values run(const Values& inputs);
  void run_node(const Node& node);

  void define(const std::string& name, const Value& value);
  const Value& find(const std::string& name);
  /// The initializer or Constant that a name stands for here, or null.
  [[nodiscard]] const Value* constant(const std::string& name) const;

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const std::string& device() const { return device_; }

 private:
  Values results_of(const Node& node);

  const Graph& graph_;
  Scope* outer_;
  const std::string& device_;
  Replayer* replayer_;
  std::unordered_map<std::string, Value> values_;
  std::unordered_map<std::string, Value> constants_;  ///< Those that were used, of this graph and the ones around it.
};

/// Such as `Reshape "/layer.0/Reshape_1"`.
std::string describe(const Node& node);

}  // namespace pellucid::onnx
