#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "command.h"
#include "pellucid/models/model.h"
#include "pellucid/onnx/model.h"

namespace pellucid::cli {

/// What every command that takes a MODEL is told.
struct ModelChoice {
  std::string name;
  models::LoadOptions load;
  std::map<std::string, std::vector<std::int64_t>> shapes;
  bool json = false;
};

/// MODEL, --device, --dtype, --threads, --revision and --json. `choice` must outlive them.
Options model_options(ModelChoice& choice);

/// --shape, for the commands that run workloads.
Option shape_option(ModelChoice& choice);

/// Whether MODEL names an .onnx file, and the model in it.
bool is_onnx(const ModelChoice& choice);
onnx::Model load_onnx(const ModelChoice& choice);

/// One function of a model, with seeded example inputs. Called directly, it runs the kernels that users get. Called
/// inside a capture, it builds the graph for those inputs.
struct Workload {
  std::string name;
  std::function<Tensors(const Tensors&)> function;
  Tensors inputs;
  std::int64_t tokens = 0;  ///< That one call processes, for a language model.
};

/// Loads the model. A language model gives "prefill", which reads a prompt into a cache, and "decode", which adds one
/// token to that and so must first run after it. Each may be repeated. An ONNX model gives "run".
std::vector<Workload> workloads_of(const ModelChoice& choice);

}  // namespace pellucid::cli
