#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <memory>

#include "command.h"
#include "model_options.h"
#include "output.h"
#include "pellucid/device/counters.h"
#include "pellucid/device/device.h"
#include "pellucid/tensor/creation.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  double seconds = 1;
};

struct Timing {
  double first_call = 0;
  std::vector<double> calls;  ///< Sorted.
  std::int64_t launches = 0;
  std::int64_t compiled = 0;

  double median() const { return calls[calls.size() / 2]; }
};

Timing measure(const Workload& workload, double seconds) {
  const auto time_one_call = [&] {
    Stopwatch watch;
    eval(workload.function(workload.inputs));
    return watch.lap();
  };
  const Counters cold = counters();
  Timing timing = {.first_call = time_one_call()};
  const Counters warm = counters();
  for (double spent = 0; timing.calls.size() < 3 || spent < seconds;)
    spent += timing.calls.emplace_back(time_one_call());
  std::sort(timing.calls.begin(), timing.calls.end());
  timing.compiled = static_cast<std::int64_t>(warm.kernels_compiled - cold.kernels_compiled);
  timing.launches =
      static_cast<std::int64_t>((counters().kernels_launched - warm.kernels_launched) / timing.calls.size());
  return timing;
}

// getrusage would also count the process that started this one, as it was before the exec.
std::int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

int bench(const Arguments& arguments) {
  Stopwatch watch;
  const std::vector<Workload> workloads = workloads_of(arguments.model);
  Device& used = device(zeros({}, {.device = arguments.model.load.device}).device());
  used.synchronize();
  const double load_seconds = watch.lap();

  constexpr std::string_view kRow = "{:<10}{:>8}{:>14}{:>12}{:>12}{:>12}{:>10}{:>10}\n";
  std::string table =
      fmt::format(kRow, "", "tokens", "first call ms", "median ms", "best ms", "tokens/s", "launches", "compiled");
  std::vector<JsonObject> rows;
  for (const Workload& workload : workloads) {
    const Timing timing = measure(workload, arguments.seconds);
    const auto milliseconds = [](double seconds) { return fmt::format("{:.3f}", seconds * 1e3); };
    const auto of_tokens = [&](const std::string& text) { return workload.tokens > 0 ? text : "-"; };
    table +=
        fmt::format(kRow, workload.name, of_tokens(std::to_string(workload.tokens)), milliseconds(timing.first_call),
                    milliseconds(timing.median()), milliseconds(timing.calls.front()),
                    of_tokens(fmt::format("{:.1f}", static_cast<double>(workload.tokens) / timing.median())),
                    timing.launches, timing.compiled);
    rows.emplace_back()
        .text("name", workload.name)
        .integer("tokens", workload.tokens)
        .number("first_call_seconds", timing.first_call)
        .number("median_seconds", timing.median())
        .number("best_seconds", timing.calls.front())
        .integer("calls", std::ssize(timing.calls))
        .integer("kernels_launched", timing.launches)
        .integer("kernels_compiled", timing.compiled);
  }

  const std::int64_t resident = peak_resident_bytes();
  const auto allocated = static_cast<std::int64_t>(used.memory().peak);
  if (arguments.model.json) {
    print(JsonObject()
              .text("device", used.name())
              .number("load_seconds", load_seconds)
              .objects("workloads", rows)
              .integer("peak_resident_bytes", resident)
              .integer("peak_device_bytes", allocated)
              .str() +
          "\n");
  } else {
    print(fmt::format(
        "{} on {}, loaded in {:.2f} s\n\n{}\nPeak memory: {:.0f} MB resident, {:.0f} MB allocated on {}\n",
        arguments.model.name, used.name(), load_seconds, table, resident / 1e6, allocated / 1e6, used.name()));
  }
  return 0;
}

}  // namespace

Command bench_command() {
  const auto arguments = std::make_shared<Arguments>();
  Options options = model_options(arguments->model);
  options.push_back(shape_option(arguments->model));
  options.push_back({"--seconds", "S", "How long to repeat each workload (default: 1)",
                     [arguments](const std::string& text) { arguments->seconds = number_in(text, 0, 3600); }});
  return {"bench", "Measure a model's first call, steady latency and peak memory", std::move(options),
          [arguments] { return bench(*arguments); }};
}

}  // namespace pellucid::cli
