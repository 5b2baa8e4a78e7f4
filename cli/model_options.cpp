#include "model_options.h"

#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <random>

#include "pellucid/base/threads.h"
#include "pellucid/tensor/creation.h"

namespace pellucid::cli {
namespace {

DType float_type_named(const std::string& name) {
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype || !is_float(*dtype)) {
    throw UsageError(fmt::format("takes float32, bfloat16, float16 or float64, not \"{}\"", name));
  }
  return *dtype;
}

void add_shape(ModelChoice& choice, const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) throw UsageError(fmt::format("takes the form ids=1x128, not \"{}\"", text));
  std::vector<std::int64_t> extents;
  for (std::size_t end = equals; end != std::string::npos;) {
    const std::size_t start = end + 1;
    end = text.find('x', start);
    extents.push_back(integer_in(text.substr(start, end - start), 1, INT32_MAX));
  }
  choice.shapes[text.substr(0, equals)] = extents;
}

Tensor random_ids(const models::Model& model, std::int64_t batch, std::int64_t tokens) {
  std::minstd_rand generator(tokens);
  std::vector<std::int64_t> ids(batch * tokens);
  for (std::int64_t& id : ids) id = static_cast<std::int64_t>(generator()) % model.config().vocabulary_size;
  return asarray(ids, {batch, tokens}, {.device = model.device()});
}

/// Floats are drawn from [0, 1). Integers and bools are ones, which suit ids, masks and token types alike.
Tensor example_input(DType dtype, const Shape& shape, const std::string& device) {
  std::int64_t count = 1;
  for (const Size& extent : shape) count = (extent * count).value();
  std::minstd_rand generator(count);
  std::vector<float> elements(count, 1);
  if (is_float(dtype)) std::ranges::generate(elements, [&] { return static_cast<float>(generator() % 1024) / 1024; });
  const Tensor input = asarray(elements, shape, {dtype, device});
  eval(input);
  return input;
}

Workload onnx_workload(const ModelChoice& choice) {
  const onnx::Model model = load_onnx(choice);
  std::map<std::string, std::int64_t> named;
  for (const auto& [name, extents] : choice.shapes) {
    const auto input = std::ranges::find(model.inputs(), name, &onnx::ValueInfo::name);
    if (input == model.inputs().end()) {
      std::string all;
      for (const onnx::ValueInfo& info : model.inputs()) all += (all.empty() ? "" : "; ") + to_string(info);
      throw UsageError(fmt::format("--shape: \"{}\" is no input. The model takes {}", name, all));
    }
    for (std::size_t axis = 0; input->shape && axis < std::min(extents.size(), input->shape->size()); ++axis) {
      const auto* dimension = std::get_if<std::string>(&(*input->shape)[axis]);
      if (dimension != nullptr && !dimension->empty()) named[*dimension] = extents[axis];
    }
  }

  Tensors inputs;
  for (const onnx::ValueInfo& info : model.inputs()) {
    Shape shape;
    if (const auto given = choice.shapes.find(info.name); given != choice.shapes.end()) {
      shape.assign(given->second.begin(), given->second.end());
    } else if (info.shape) {
      for (const onnx::ValueInfo::Extent& extent : *info.shape) {
        const auto* dimension = std::get_if<std::string>(&extent);
        shape.emplace_back(dimension != nullptr ? named.try_emplace(*dimension, 1).first->second
                                                : std::get<std::int64_t>(extent));
      }
    }
    inputs.push_back(example_input(info.dtype.value(), shape, model.device()));
  }
  const auto function = [model](const Tensors& given) {
    onnx::NamedTensors by_name;
    for (std::size_t i = 0; i < given.size(); ++i) by_name.emplace(model.inputs()[i].name, given[i]);
    Tensors outputs;
    for (const auto& [name, output] : model(by_name)) outputs.push_back(output);
    return outputs;
  };
  return {"run", function, inputs};
}

}  // namespace

bool is_onnx(const ModelChoice& choice) { return choice.name.ends_with(".onnx"); }

onnx::Model load_onnx(const ModelChoice& choice) {
  if (choice.load.dtype) throw UsageError("--dtype is for language models: an ONNX file fixes its own types");
  return onnx::load(choice.name, {.device = choice.load.device});
}

Options model_options(ModelChoice& choice) {
  using Text = const std::string&;
  return {
      {"MODEL", "TEXT", "An .onnx file, a folder, or a name on the Hugging Face hub",
       [&](Text text) { choice.name = text; }, Option::Use::Required},
      {"--device", "NAME", "Such as cpu or cuda (default: the best that works)",
       [&](Text text) { choice.load.device = text; }},
      {"--dtype", "TYPE", "Such as float32 or bfloat16 (default: the checkpoint's)",
       [&](Text text) { choice.load.dtype = float_type_named(text); }},
      {"--threads", "N", "CPU threads (default: all that the process may use)",
       [](Text text) { set_threads(static_cast<int>(integer_in(text, 1, 1024))); }},
      {"--revision", "NAME", "A branch, tag or commit on the hub (default: main)",
       [&](Text text) { choice.load.revision = text; }},
      {"--json", "", "Print one JSON object", [&](Text) { choice.json = true; }},
  };
}

Option shape_option(ModelChoice& choice) {
  return {"--shape", "NAME=AxB",
          "The shape of an example input (default: ids=1x128, or 1 for what an ONNX file leaves open)",
          [&](const std::string& text) { add_shape(choice, text); }, Option::Use::Repeated};
}

std::vector<Workload> workloads_of(const ModelChoice& choice) {
  if (is_onnx(choice)) return {onnx_workload(choice)};
  for (const auto& [name, extents] : choice.shapes) {
    if (name != "ids" || extents.size() != 2) {
      throw UsageError("--shape: a language model has one input, such as ids=1x128 for a batch of 1 and 128 tokens");
    }
  }
  const auto model = std::make_shared<const models::Model>(choice.name, choice.load);
  const std::int64_t room = model->config().context_length - 1;
  const bool is_given = choice.shapes.contains("ids");
  const std::int64_t batch = is_given ? choice.shapes.at("ids")[0] : 1;
  const std::int64_t tokens = is_given ? choice.shapes.at("ids")[1] : std::min<std::int64_t>(128, room);
  if (tokens > room) {
    throw ValueError(fmt::format("{} tokens and one more are past the model's context length of {}", tokens, room + 1));
  }

  const auto cache = std::make_shared<models::Cache>(model->new_cache(batch, tokens + 1));
  const auto step_from = [&](std::int64_t start) {
    return [model, cache, start](const Tensors& inputs) {
      models::Sampler greedy;
      return Tensors{model->next_token(inputs[0], greedy, {.cache = cache.get(), .start = start})};
    };
  };
  return {{"prefill", step_from(0), {random_ids(*model, batch, tokens)}, batch * tokens},
          {"decode", step_from(tokens), {random_ids(*model, batch, 1)}, batch}};
}

}  // namespace pellucid::cli
