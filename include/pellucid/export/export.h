#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pellucid/tensor/graph.h"

/// Turns a function into C that needs neither Pellucid nor a compiler to run.
namespace pellucid {

namespace onnx {
class Model;
}
namespace models {
class Model;
}

struct ExportOptions {
  std::string output;          ///< A folder, which is made if it is missing.
  std::string name = "model";  ///< Of the files, and the prefix of every name in the header.
  /// The best that a machine runs is picked at load. By default, that of the function's device.
  std::vector<std::string> targets;

  /// For a function: names for its arguments, by position, and for its results.
  std::vector<std::string> argument_names;
  std::vector<std::string> result_names;

  /// For a model: the least and the greatest extent of each axis of an input.
  struct Range {
    std::int64_t min = 1;
    std::int64_t max = 1;
  };
  std::map<std::string, std::vector<Range>> shapes;
};

/// The paths of what was written.
struct Exported {
  std::string header;
  std::string library;
  std::string weights;
  std::vector<std::string> sources;
  std::vector<std::string> targets;  ///< Best first.
  std::int64_t library_bytes = 0;
  std::int64_t weights_bytes = 0;
};

/// Takes `function.bind(examples...)` of a jitted function. The tensors that it captured become the weights.
Exported export_function(const BoundGraph& call, const ExportOptions& options);

/// Dimensions that the file leaves open stay so, unless `shapes` narrows them.
Exported export_model(const onnx::Model& model, const ExportOptions& options);

/// The logits of "ids", which follow the first `start` tokens of a cache that the caller owns. By default the batch is
/// 1, and the tokens are any number.
Exported export_model(const models::Model& model, const ExportOptions& options);

}  // namespace pellucid
