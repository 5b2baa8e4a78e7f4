#include <algorithm>

#include "base/fail.h"
#include "base/join.h"
#include "formats/file.h"
#include "models/runner.h"
#include "pellucid/export/export.h"
#include "pellucid/onnx/model.h"
#include "pellucid/tensor/creation.h"
#include "pellucid/tensor/jit.h"
#include "tensor/call_form.h"

namespace pellucid {
namespace {

using Range = ExportOptions::Range;

/// A capture needs some extent for an open axis. This one is large enough for most kernels and strides.
constexpr std::int64_t kExampleExtent = 64;

void check_shapes(const ExportOptions& options, const std::vector<std::string>& inputs) {
  for (const auto& [name, ranges] : options.shapes) {
    if (std::ranges::count(inputs, name) == 0)
      fail<ValueError>("export: {} is no input. The model takes {}", formats::quoted(name), joined(inputs));
    for (const Range& range : ranges) {
      if (range.min < 1 || range.min > range.max)
        fail<ValueError>("export: an extent of {} cannot be from {} to {}", formats::quoted(name), range.min,
                         range.max);
    }
  }
}

/// An extent for an example of that axis, which stays open unless its bounds meet.
Size open_axis(JitOptions& jit, int argument, int axis, const Dim& dim) {
  if (dim.min != dim.max) jit.dynamic.push_back({argument, axis, dim});
  const std::int64_t near = std::clamp(kExampleExtent, dim.min, dim.max);
  const std::int64_t above = (near + dim.multiple_of - 1) / dim.multiple_of * dim.multiple_of;
  return above <= dim.max ? above : above - dim.multiple_of;
}

/// The dimension of each open axis of each input, within the bounds that the model has and that `shapes` gives.
std::vector<JitOptions::Axis> open_axes(const onnx::Model& model, const ExportOptions& options) {
  std::vector<JitOptions::Axis> axes = model.dynamic_axes();
  for (int i = 0; i < std::ssize(model.inputs()); ++i) {
    const onnx::ValueInfo& input = model.inputs()[i];
    const auto given = options.shapes.find(input.name);
    if (!input.shape) fail<ValueError>("export: the file does not say how many axes {} has", to_string(input));
    if (given == options.shapes.end()) continue;
    bool fits = given->second.size() == input.shape->size();
    for (int axis = 0; fits && axis < std::ssize(given->second); ++axis) {
      const Range& range = given->second[axis];
      if (const auto* fixed = std::get_if<std::int64_t>(&(*input.shape)[axis])) {
        fits = range.min == *fixed && range.max == *fixed;
        continue;
      }
      const auto is_here = [&](const JitOptions::Axis& each) { return each.argument == i && each.axis == axis; };
      const std::string name = std::ranges::find_if(axes, is_here)->dim.name;
      for (auto& [argument, at, dim] : axes) {
        if (dim.name != name) continue;
        dim = {name, std::max(dim.min, range.min), std::min(dim.max, range.max), dim.multiple_of};
        fits = dim.min <= dim.max;
      }
    }
    if (!fits) fail<ValueError>("export: the model takes {}, which the given shape does not fit", to_string(input));
  }
  return axes;
}

}  // namespace

Exported export_model(const onnx::Model& model, const ExportOptions& options) {
  ExportOptions named = options;
  named.argument_names.clear();
  named.result_names.clear();
  for (const onnx::ValueInfo& input : model.inputs()) named.argument_names.push_back(input.name);
  for (const onnx::ValueInfo& output : model.outputs()) named.result_names.push_back(output.name);
  check_shapes(options, named.argument_names);
  const std::vector<JitOptions::Axis> axes = open_axes(model, options);

  // Exporting does the work on the weights for each target, so the capture need not do it for its own device.
  JitOptions jit{.name = "export", .precompute = false};
  std::vector<Shape> shapes;
  for (const onnx::ValueInfo& input : model.inputs()) {
    Shape& shape = shapes.emplace_back();
    for (const auto& extent : input.shape.value()) shape.emplace_back(extent.index() == 0 ? std::get<0>(extent) : 0);
  }
  for (const auto& [input, axis, dim] : axes) shapes[input][axis] = open_axis(jit, input, axis, dim);
  Tensors examples;
  for (const onnx::ValueInfo& input : model.inputs())
    examples.push_back(zeros(shapes[examples.size()], {input.dtype, model.device()}));
  std::vector<JitCache::Argument> arguments;
  for (const Tensor& example : examples) arguments.push_back({static_cast<int>(arguments.size()), &example});

  const JitCache::Body body = [&](const JitCache::Values& stand_ins) {
    onnx::NamedTensors inputs;
    for (const std::string& name : named.argument_names) inputs.emplace(name, stand_ins.tensors[inputs.size()]);
    const onnx::NamedTensors outputs = model(inputs);
    JitCache::Values results;
    for (const std::string& name : named.result_names) results.tensors.push_back(outputs.at(name));
    return results;
  };
  BoundGraph call;
  try {
    call = JitCache(jit).bind(arguments, {}, body);
  } catch (const ValueError& error) {
    fail<ValueError>("export: the model is not one graph for all its shapes, so fix more of them. {}", error.what());
  }
  CallForm form = *call.form;
  form.precomputes = true;
  call.form = std::make_shared<CallForm>(std::move(form));
  return export_function(call, named);
}

Exported export_model(const models::Model& model, const ExportOptions& options) {
  enum Position : std::uint8_t { kIds, kCache, kStart };
  check_shapes(options, {"ids"});
  const std::int64_t context = model.config().context_length;
  const auto given = options.shapes.find("ids");
  const std::vector<Range> ids =
      given != options.shapes.end() ? given->second : std::vector<Range>{{1, 1}, {1, context}};
  if (ids.size() != 2 || ids[0].min != ids[0].max || ids[1].max > context)
    fail<ValueError>("export: ids has the shape [batch, tokens], with a fixed batch and at most {} tokens", context);

  JitOptions jit{.integers = {{kStart, {.name = "start", .max = context - 1}}}, .name = "export", .precompute = false};
  const Size tokens = open_axis(jit, kIds, 1, {"tokens", ids[1].min, ids[1].max});
  const Size capacity = open_axis(jit, kCache, 3, {"capacity", ids[1].min, context});
  models::Cache cache = model.new_cache(ids[0].min, capacity.value());
  const Jitted<Tensor(const Tensor&, Tensors&, Size)> step(
      [&](const Tensor& given_ids, Tensors& layers, const Size& start) {
        models::Cache own = models::Runner::cache_over(layers);
        Tensor logits = model(given_ids, {.cache = &own, .start = start});
        layers = models::Runner::layers_of(own);
        return logits;
      },
      jit);
  ExportOptions named = options;
  named.argument_names = {"ids", "cache", "start"};
  named.result_names = {"logits"};
  const Tensor example = zeros({ids[0].min, tokens}, {DType::Int64, model.device()});
  return export_function(step.bind(example, models::Runner::layers_of(cache), 0), named);
}

}  // namespace pellucid
