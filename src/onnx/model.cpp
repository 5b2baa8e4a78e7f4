#include "pellucid/onnx/model.h"

#include <algorithm>

#include "base/fail.h"
#include "base/join.h"
#include "formats/file.h"
#include "onnx/replayer.h"
#include "pellucid/tensor/creation.h"
#include "tensor/dims.h"
#include "tensor/evaluate.h"

namespace pellucid::onnx {
namespace {

/// The axes of the inputs that may vary. Those that `dims` fixes become numbers in `inputs`.
std::vector<JitOptions::Axis> open_axes(std::vector<ValueInfo>& inputs, const std::vector<Dim>& dims) {
  std::vector<JitOptions::Axis> axes;
  std::vector<std::string> names;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    for (int axis = 0; inputs[i].shape && axis < std::ssize(*inputs[i].shape); ++axis) {
      ValueInfo::Extent& extent = (*inputs[i].shape)[axis];
      if (!std::holds_alternative<std::string>(extent)) continue;
      const std::string name = std::get<std::string>(extent);
      if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
      const auto given = std::ranges::find(dims, name, &Dim::name);
      Dim dim = given != dims.end() ? *given : Dim{name};
      // Exporters also write "?" or a formula, which says nothing about the other dimensions that have it.
      if (!is_identifier(name)) dim.name = fmt::format("input{}_axis{}", i, axis);
      if (dim.min == dim.max && dim.min >= 0) {
        extent = dim.min;
      } else {
        axes.push_back({i, axis, dim});
        check_dims("onnx::load", {.dynamic = {axes.back()}});
      }
    }
  }
  for (const Dim& dim : dims) {
    if (std::ranges::count(names, dim.name) != 0) continue;
    fail<ValueError>("no input has a dimension {}. The named ones are: {}", formats::quoted(dim.name),
                     names.empty() ? "none" : joined(names));
  }
  return axes;
}

void check_input(const ValueInfo& info, const Tensor& x) {
  if (x.dtype() != info.dtype) fail<TypeError>("the model takes {}, but got {}", to_string(info), name_of(x.dtype()));
  if (!info.shape) return;
  bool fits = x.ndim() == std::ssize(*info.shape);
  for (int axis = 0; fits && axis < x.ndim(); ++axis) {
    const auto* number = std::get_if<std::int64_t>(&(*info.shape)[axis]);
    fits = number == nullptr || x.shape(axis) == *number;
  }
  if (!fits) fail<ValueError>("the model takes {}, but got the shape {}", to_string(info), to_string(x.shape()));
}

}  // namespace

std::string to_string(const ValueInfo& info) {
  const std::string text = fmt::format("{}: {}", info.name, info.dtype ? name_of(*info.dtype) : "?");
  if (!info.shape) return text;
  std::vector<std::string> extents;
  for (const ValueInfo::Extent& extent : *info.shape) {
    const auto* name = std::get_if<std::string>(&extent);
    extents.push_back(name == nullptr ? std::to_string(std::get<std::int64_t>(extent)) : name->empty() ? "?" : *name);
  }
  return fmt::format("{}[{}]", text, joined(extents));
}

struct Model::State {
  State(const std::string& path, const LoadOptions& options)
      : device(zeros({}, {.device = options.device}).device()),
        graph(read_model(path, device, options.mmap)),
        dynamic(open_axes(graph.inputs, options.dims)),
        segments{.name = path} {}

  [[nodiscard]] Tensors ordered(const NamedTensors& given) const {
    const auto refuse = [&](std::string_view problem, const std::string& input) {
      std::vector<std::string> all;
      for (const ValueInfo& info : graph.inputs) all.push_back(to_string(info));
      fail<ValueError>("{} {}. The model takes {}", formats::quoted(input), problem,
                       all.empty() ? "none" : joined(all, "; "));
    };
    for (const auto& entry : given) {
      if (std::ranges::count(graph.inputs, entry.first, &ValueInfo::name) == 0) refuse("is no input", entry.first);
    }
    Tensors inputs;
    for (const ValueInfo& info : graph.inputs) {
      const auto found = given.find(info.name);
      if (found == given.end() || !found->second.defined()) refuse("is missing", info.name);
      const Tensor& x = found->second;
      check_input(info, x);
      inputs.push_back(x.is_number() ? asarray(x, {.device = device}) : x.to(device));
    }
    check_dimensions(inputs);
    return inputs;
  }

  void check_dimensions(const Tensors& inputs) const {
    std::map<std::string_view, std::pair<std::int64_t, int>> seen;
    for (const auto& [input, axis, dim] : dynamic) {
      const Size extent = inputs[input].shape(axis);
      if (!extent.is_constant()) continue;
      const std::int64_t size = extent.value();
      const std::string& own = graph.inputs[input].name;
      if (size < dim.min || size > dim.max || size % dim.multiple_of != 0) {
        fail<ValueError>("{} is {} in the input {}, and must be a multiple of {} in [{}, {}]", dim.name, size,
                         formats::quoted(own), dim.multiple_of, dim.min, dim.max);
      }
      const auto [first, other] = seen.try_emplace(dim.name, size, input).first->second;
      if (first == size) continue;
      fail<ValueError>("{} is {} in the input {}, but {} in {}", dim.name, first,
                       formats::quoted(graph.inputs[other].name), size, formats::quoted(own));
    }
  }

  Values run(const Tensors& inputs) {
    Values values;
    for (const Tensor& input : inputs) values.push_back({input});
    if (!is_eager()) return Scope(graph, nullptr, device, nullptr).run(values);
    for (const auto& [input, axis, dim] : dynamic) {
      values[input].axes.resize(inputs[input].ndim());
      values[input].axes[axis] = dim;
    }
    Replayer replayer(segments);
    Values outputs = Scope(graph, nullptr, device, &replayer).run(values);
    replayer.commit();
    return outputs;
  }

  std::string device;
  Graph graph;
  std::vector<JitOptions::Axis> dynamic;
  Segments segments;
};

NamedTensors Model::operator()(const NamedTensors& inputs) const {
  Values results = state_->run(state_->ordered(inputs));
  NamedTensors named;
  for (std::size_t i = 0; i < results.size(); ++i) named.emplace(outputs()[i].name, std::move(results[i].tensor));
  return named;
}

const std::vector<ValueInfo>& Model::inputs() const { return state_->graph.inputs; }
const std::vector<ValueInfo>& Model::outputs() const { return state_->graph.outputs; }
const std::string& Model::device() const { return state_->device; }
const std::vector<JitOptions::Axis>& Model::dynamic_axes() const { return state_->dynamic; }

Model load(const std::string& path, const LoadOptions& options) {
  if (is_capturing()) fail<ValueError>("onnx::load: load the model outside the jitted function");
  return Model(std::make_shared<Model::State>(path, options));
}

}  // namespace pellucid::onnx
