#include "pellucid/export/export.h"

#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "command.h"
#include "model_options.h"
#include "output.h"
#include "pellucid/target/target.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  ExportOptions options;
};

void add_ranges(ExportOptions& options, const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) throw UsageError(fmt::format("takes the form ids=1x1..512, not \"{}\"", text));
  std::vector<ExportOptions::Range> ranges;
  for (std::size_t end = equals; end != std::string::npos;) {
    const std::size_t start = end + 1;
    end = text.find('x', start);
    const std::string range = text.substr(start, end - start);
    const std::size_t dots = range.find("..");
    const std::int64_t least = integer_in(range.substr(0, dots), 1, INT32_MAX);
    ranges.push_back({least, dots == std::string::npos ? least : integer_in(range.substr(dots + 2), least, INT32_MAX)});
  }
  options.shapes[text.substr(0, equals)] = ranges;
}

int write_export(const Arguments& arguments) {
  const ModelChoice& model = arguments.model;
  const Exported exported = is_onnx(model) ? export_model(load_onnx(model), arguments.options)
                                           : export_model(models::load(model.name, model.load), arguments.options);
  std::string names;
  std::vector<JsonObject> targets;
  for (const std::string& target : exported.targets) {
    names += (names.empty() ? "" : ", ") + target;
    targets.emplace_back().text("name", target);
  }
  if (model.json) {
    print(JsonObject()
              .text("header", exported.header)
              .text("library", exported.library)
              .text("weights", exported.weights)
              .integer("library_bytes", exported.library_bytes)
              .integer("weights_bytes", exported.weights_bytes)
              .objects("targets", targets)
              .str() +
          "\n");
  }
  print_note(fmt::format("Wrote {} for {} ({:.2f} MB), with {} and {} ({:.1f} MB)", exported.library, names,
                         static_cast<double>(exported.library_bytes) / 1e6, exported.header, exported.weights,
                         static_cast<double>(exported.weights_bytes) / 1e6));
  return 0;
}

}  // namespace

Command export_command() {
  using Text = const std::string&;
  const auto arguments = std::make_shared<Arguments>();
  ExportOptions& chosen = arguments->options;
  const auto add_target = [&chosen](Text text) {
    if (std::ranges::count(target_names(), text) == 0) throw UsageError(fmt::format("\"{}\" is no target", text));
    chosen.targets.push_back(text);
  };
  Options options = model_options(arguments->model);
  options.insert(options.end(),
                 {{"--output", "DIR", "The folder to write to", [&chosen](Text text) { chosen.output = text; },
                   Option::Use::Required},
                  {"--name", "NAME", "Of the files, and the prefix of the names in C (default: model)",
                   [&chosen](Text text) { chosen.name = text; }},
                  {"--target", "NAME", "Such as x86-avx2 or sm_90a. The best is picked at load (default: the device's)",
                   add_target, Option::Use::Repeated},
                  {"--shape", "NAME=AxB..C", "The extents that an input may have (default: all that the model takes)",
                   [&chosen](Text text) { add_ranges(chosen, text); }, Option::Use::Repeated}});
  return {"export", "Write a model as a C library that needs neither Pellucid nor a compiler", std::move(options),
          [arguments] { return write_export(*arguments); }};
}

}  // namespace pellucid::cli
