#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <memory>
#include <set>

#include "command.h"
#include "files.h"
#include "model_options.h"
#include "output.h"
#include "pellucid/formats/npy.h"

namespace pellucid::cli {
namespace {

constexpr std::size_t kLongestName = 200;

struct Arguments {
  ModelChoice model;
  std::map<std::string, std::string> inputs;
  std::string output;
};

/// An output may have any name, such as "/head/Gemm:0", and its file must still lie in the folder and be its own.
std::string file_name(std::string name, std::set<std::string>& taken) {
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; }, '_');
  name.resize(std::min(name.size(), kLongestName));
  while (!taken.insert(name).second) name += '_';
  return name + ".npy";
}

int run_once(const Arguments& arguments) {
  if (!is_onnx(arguments.model)) throw UsageError("run takes an .onnx file. For a language model, use generate");
  const onnx::Model model = load_onnx(arguments.model);
  onnx::NamedTensors inputs;
  for (const auto& [name, path] : arguments.inputs) inputs.emplace(name, load_npy(path, model.device()));
  const onnx::NamedTensors outputs = model(inputs);
  Tensors all;
  for (const auto& [name, tensor] : outputs) all.push_back(tensor);
  eval(all);

  make_folder(arguments.output);
  std::set<std::string> taken;
  std::vector<JsonObject> rows;
  for (const auto& [name, tensor] : outputs) {
    const std::string path = arguments.output + "/" + file_name(name, taken);
    save_npy(path, tensor);
    rows.emplace_back().text("name", name).text("file", path);
    if (!arguments.model.json)
      print(fmt::format("{}: {}{}\n", path, name_of(tensor.dtype()), to_string(tensor.shape())));
  }
  if (arguments.model.json) print(JsonObject().text("device", model.device()).objects("outputs", rows).str() + "\n");
  return 0;
}

}  // namespace

Command run_command() {
  const auto arguments = std::make_shared<Arguments>();
  const auto take_input = [arguments](const std::string& text) {
    const std::size_t equals = text.find('=');
    if (equals == std::string::npos) throw UsageError(fmt::format("takes the form NAME=FILE.npy, not \"{}\"", text));
    if (!arguments->inputs.emplace(text.substr(0, equals), text.substr(equals + 1)).second) {
      throw UsageError(fmt::format("names \"{}\" twice", text.substr(0, equals)));
    }
  };
  Options options = model_options(arguments->model);
  std::erase_if(options, [](const Option& option) { return option.name == "--dtype" || option.name == "--revision"; });
  options.insert(options.end(),
                 {{"--input", "NAME=FILE", "An input of the model, as a .npy file", take_input, Option::Use::Repeated},
                  {"--output", "DIR", "The folder to write each output to, as a .npy file",
                   [arguments](const std::string& text) { arguments->output = text; }, Option::Use::Required}});
  return {"run", "Run an ONNX model once on .npy files", std::move(options),
          [arguments] { return run_once(*arguments); }};
}

}  // namespace pellucid::cli
