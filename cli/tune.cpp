#include "pellucid/runtime/tune.h"

#include <fmt/core.h>

#include <csignal>
#include <memory>

#include "command.h"
#include "model_options.h"
#include "output.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  double budget = TuneOptions().budget;
  std::string save;
};

volatile std::sig_atomic_t interrupted = 0;

/// A second signal ends the process as usual.
void interrupt(int signal) {
  interrupted = 1;
  std::signal(signal, SIG_DFL);
}

JsonObject as_json(const std::string& workload, const TuneReport& report) {
  std::vector<JsonObject> kernels;
  for (const TunedKernel& kernel : report.kernels) {
    std::vector<JsonObject> trials;
    for (const Trial& trial : kernel.trials)
      trials.emplace_back()
          .text("plan", trial.plan)
          .integer("rank", trial.rank)
          .number("seconds", trial.seconds)
          .text("dropped", trial.dropped);
    kernels.emplace_back()
        .text("kernel", kernel.kernel)
        .integer("launches", kernel.launches)
        .integer("candidates", kernel.candidates)
        .text("plan_before", kernel.plan_before)
        .text("plan", kernel.plan)
        .number("seconds_before", kernel.seconds_before)
        .number("seconds", kernel.seconds)
        .objects("trials", trials);
  }
  return JsonObject()
      .text("name", workload)
      .number("speedup", report.speedup())
      .number("seconds", report.seconds)
      .objects("kernels", kernels);
}

int tune_model(const Arguments& arguments) {
  if (!arguments.save.empty()) check_plans_path(arguments.save);
  const std::vector<Workload> workloads = workloads_of(arguments.model);
  std::signal(SIGINT, interrupt);
  std::signal(SIGTERM, interrupt);
  double left = arguments.budget;
  std::vector<JsonObject> reports;
  for (std::size_t i = 0; i < workloads.size() && interrupted == 0; ++i) {
    const Workload& workload = workloads[i];
    Stopwatch watch;
    double silent = 1;
    const auto progress = [&](double spent, const TunedKernel& kernel) {
      if ((silent += watch.lap()) >= 1) {
        print_note(workload.name + " " + progress_line(spent, kernel));
        silent = 0;
      }
      return interrupted == 0;
    };
    const double share = std::max(left, arguments.budget / 100) / static_cast<double>(workloads.size() - i);
    const TuneReport report = tune([&] { eval(workload.function(workload.inputs)); }, {share, progress});
    left -= report.seconds;
    reports.push_back(as_json(workload.name, report));
    if (!arguments.model.json)
      print(fmt::format("{}, {}\n\n{}\n", arguments.model.name, workload.name, to_text(report)));
    if (!arguments.save.empty()) save_plans(arguments.save);
  }
  if (arguments.model.json)
    print(JsonObject().boolean("interrupted", interrupted != 0).objects("workloads", reports).str() + "\n");
  print_note(arguments.save.empty() ? "[nothing was kept: --save FILE writes the plans]"
                                    : fmt::format("[set PELLUCID_PLANS={} to use these plans]", arguments.save));
  return 0;
}

}  // namespace

Command tune_command() {
  const auto arguments = std::make_shared<Arguments>();
  Options options = model_options(arguments->model);
  options.push_back(shape_option(arguments->model));
  options.push_back({"--budget", "SECONDS", "How long to search (default: 60)",
                     [arguments](const std::string& text) { arguments->budget = number_in(text, 0.001); }});
  options.push_back({"--save", "FILE", "Write the plans, also those found before an interrupt",
                     [arguments](const std::string& text) { arguments->save = text; }});
  return {"tune", "Search for faster plans, each checked by the oracle", std::move(options),
          [arguments] { return tune_model(*arguments); }};
}

}  // namespace pellucid::cli
