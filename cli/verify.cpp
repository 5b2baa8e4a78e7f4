#include "pellucid/runtime/verify.h"

#include <fmt/core.h>

#include <memory>

#include "command.h"
#include "model_options.h"
#include "output.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  VerifyOptions options;
};

std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

JsonObject as_json(const std::string& workload, const VerifyReport& report) {
  std::vector<JsonObject> launches;
  for (const KernelCheck& check : report.kernels) {
    launches.emplace_back()
        .text("kernel", check.kernel)
        .text("ops", listed(check.ops))
        .text("origins", listed(check.origins))
        .text("status", name_of(check.status))
        .text("mode", check.mode)
        .integer("elements", check.elements)
        .integer("compared", check.compared)
        .integer("unchecked", check.unchecked)
        .number("error", check.error)
        .number("bound", check.bound)
        .text("detail", check.detail)
        .boolean("makes_nan", check.makes_nan);
  }
  return JsonObject().text("name", workload).boolean("ok", report.ok()).objects("launches", launches);
}

int verify_model(const Arguments& arguments) {
  Stopwatch watch;
  bool ok = true;
  std::vector<JsonObject> workloads;
  for (const Workload& workload : workloads_of(arguments.model)) {
    const VerifyReport report = verify([&] { eval(workload.function(workload.inputs)); }, arguments.options);
    ok = ok && report.ok();
    workloads.push_back(as_json(workload.name, report));
    if (!arguments.model.json)
      print(fmt::format("{}, {}\n\n{}\n", arguments.model.name, workload.name, to_text(report)));
  }
  if (arguments.model.json) print(JsonObject().boolean("ok", ok).objects("workloads", workloads).str() + "\n");
  print_note(fmt::format("[{} in {:.1f} s]", ok ? "verified" : "found a wrong kernel", watch.lap()));
  return ok ? 0 : 1;
}

}  // namespace

Command verify_command() {
  const auto arguments = std::make_shared<Arguments>();
  Options options = model_options(arguments->model);
  options.push_back(shape_option(arguments->model));
  options.push_back({"--budget", "N", "Multiply-adds for one output, above which it is sampled (default: 4e6)",
                     [arguments](const std::string& text) { arguments->options.budget = number_in(text, 1); }});
  return {"verify", "Check every kernel of a model against the oracle", std::move(options),
          [arguments] { return verify_model(*arguments); }};
}

}  // namespace pellucid::cli
