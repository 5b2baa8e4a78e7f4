#include "pellucid/runtime/explain.h"

#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "command.h"
#include "files.h"
#include "model_options.h"
#include "output.h"
#include "pellucid/base/files.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  std::string workload;
  std::string html;
  std::string save;
  std::string trace;
  std::vector<std::string> files;  ///< What follows MODEL. With --diff, MODEL is the first file.
  bool diff = false;
};

int explain_model(const Arguments& arguments) {
  const std::vector<Workload> workloads = workloads_of(arguments.model);
  const auto chosen = arguments.workload.empty() ? workloads.end() - 1
                                                 : std::ranges::find(workloads, arguments.workload, &Workload::name);
  if (chosen == workloads.end()) {
    std::string names;
    for (const Workload& each : workloads) names += (names.empty() ? "" : " or ") + each.name;
    throw UsageError(fmt::format("--workload is {} for this model, not \"{}\"", names, arguments.workload));
  }
  const auto run = [](const Workload& workload) { eval(workload.function(workload.inputs)); };
  std::for_each(workloads.begin(), chosen, run);

  const Explanation explanation = explain([&] { run(*chosen); }, {.title = arguments.model.name + ", " + chosen->name});
  print(arguments.model.json ? to_json(explanation) + "\n" : to_text(explanation));
  if (!arguments.html.empty()) write_text(arguments.html, to_html(explanation));
  if (!arguments.save.empty()) write_text(arguments.save, to_saved(explanation));
  if (!arguments.trace.empty()) write_text(arguments.trace, chrome_trace(last_profile()));
  return 0;
}

int run_explain(const Arguments& arguments) {
  if (arguments.files.size() != (arguments.diff ? 1 : 0)) {
    throw UsageError("explain takes one MODEL, or --diff and two files from --save");
  }
  if (!arguments.diff) return explain_model(arguments);
  if (arguments.model.json || !(arguments.html + arguments.save + arguments.trace).empty()) {
    throw UsageError("--diff prints text, and takes none of --json, --html, --save and --trace");
  }
  const std::string before = read_text(arguments.model.name);
  print(diff_explanations(before, read_text(arguments.files.front())));
  return 0;
}

}  // namespace

Command explain_command() {
  const auto arguments = std::make_shared<Arguments>();
  using Text = const std::string&;
  Options options = model_options(arguments->model);
  options.insert(options.end(), {shape_option(arguments->model),
                                 {"--workload", "NAME", "For a language model, prefill or decode (default: decode)",
                                  [arguments](Text text) { arguments->workload = text; }},
                                 {"--html", "FILE", "Also write one page with plots, and each kernel's IR and source",
                                  [arguments](Text text) { arguments->html = text; }},
                                 {"--save", "FILE", "Also write what --diff compares",
                                  [arguments](Text text) { arguments->save = text; }},
                                 {"--trace", "FILE", "Also write the launches as a Chrome trace",
                                  [arguments](Text text) { arguments->trace = text; }},
                                 {"--diff", "", "Compare two saved files, given as MODEL and AFTER",
                                  [arguments](Text) { arguments->diff = true; }},
                                 {"AFTER", "FILE", "With --diff, the later of the two files",
                                  [arguments](Text text) { arguments->files.push_back(text); }}});
  return {"explain", "Show a model's kernels with their times, and every choice behind them", std::move(options),
          [arguments] { return run_explain(*arguments); }};
}

}  // namespace pellucid::cli
