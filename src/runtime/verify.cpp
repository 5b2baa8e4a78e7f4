#include "pellucid/runtime/verify.h"

#include <algorithm>
#include <optional>

#include "base/fail.h"
#include "base/join.h"
#include "pellucid/runtime/origins.h"
#include "runtime/oracle.h"
#include "runtime/probes.h"
#include "runtime/wording.h"

namespace pellucid {
namespace {

using Status = KernelCheck::Status;

/// What the thread has asked for.
struct Watching {
  VerifyReport* report = nullptr;
  VerifyOptions options;
  int nan_scopes = 0;
};

thread_local Watching watching;
thread_local const WatchWith::Start* sole_watcher = nullptr;

class WatchingScope {
 public:
  explicit WatchingScope(const Watching& now) : before_(std::exchange(watching, now)) {}
  ~WatchingScope() { watching = before_; }
  WatchingScope(const WatchingScope&) = delete;
  WatchingScope& operator=(const WatchingScope&) = delete;

 private:
  Watching before_;
};

std::string named(const KernelCheck& check) {
  return wording::printable(
      fmt::format("{} ({})", check.kernel, joined(check.origins.empty() ? check.ops : check.origins)));
}

class CallWatcher {
 public:
  explicit CallWatcher(WatchedCall call)
      : call_(std::move(call)), asked_(watching), before_(values_before(call_.compiled)) {
    if (asked_.report != nullptr) oracle_.emplace(call_, asked_.options);
  }

  void launch(std::size_t number, const std::function<void()>& run) {
    const Launch& launch = call_.compiled.launches[number];
    KernelCheck check{
        .kernel = call_.compiled.kernels[launch.kernel].program.name, .ops = launch.ops, .origins = origins_of(launch)};
    const auto any_nan = [&](const ir::Nodes& tensors, bool written) {
      for (int slot = 0; slot < std::ssize(tensors); ++slot) {
        if (!tensors[slot] || (std::ranges::count(launch.written, slot) != 0) != written) continue;
        if (holds_nan(call_.buffers[launch.buffers[slot]])) return true;
      }
      return false;
    };
    const bool had_nan = any_nan(before_[number], true);
    run();
    check.makes_nan = !had_nan && any_nan(launch.tensors, true) && !any_nan(launch.tensors, false);
    if (oracle_) {
      oracle_->check(number, check);
      asked_.report->kernels.push_back(check);
    }
    if (check.makes_nan && asked_.nan_scopes > 0) {
      fail<NanError>("kernel {} made a NaN from inputs that hold none, in launch {} of {} on {}", named(check),
                     number + 1, call_.compiled.launches.size(), call_.device.name());
    }
  }

 private:
  WatchedCall call_;
  Watching asked_;
  std::vector<ir::Nodes> before_;
  std::optional<Oracle> oracle_;
};

const KernelCheck* first_of(const VerifyReport& report, bool (*test)(const KernelCheck&)) {
  const auto found = std::ranges::find_if(report.kernels, test);
  return found == report.kernels.end() ? nullptr : &*found;
}

/// The launches of one kernel.
struct Summary {
  KernelCheck worst;
  int launches = 0;

  void add(const KernelCheck& check) {
    const auto badness = [](const KernelCheck& x) {
      return std::tuple(x.status == Status::Wrong, x.status == Status::Unchecked, x.error == 0 ? 0 : x.error / x.bound);
    };
    KernelCheck next = launches == 0 || badness(check) > badness(worst) ? check : worst;
    if (launches++ > 0) {
      next.mode = check.mode.size() > worst.mode.size() ? check.mode : worst.mode;
      next.elements = worst.elements + check.elements;
      next.compared = worst.compared + check.compared;
    }
    worst = std::move(next);
  }
};

}  // namespace

WatchWith::WatchWith(Start start) : start_(std::move(start)), outer_(std::exchange(sole_watcher, &start_)) {}
WatchWith::~WatchWith() { sole_watcher = outer_; }

bool is_watching() {
  return sole_watcher != nullptr ? bool{*sole_watcher} : watching.report != nullptr || watching.nan_scopes > 0;
}

Watcher watch(WatchedCall call) {
  if (sole_watcher != nullptr) return (*sole_watcher)(std::move(call));
  return [watcher = std::make_shared<CallWatcher>(std::move(call))](
             std::size_t launch, const std::function<void()>& run) { watcher->launch(launch, run); };
}

CheckNans::CheckNans() { ++watching.nan_scopes; }
CheckNans::~CheckNans() { --watching.nan_scopes; }

VerifyReport verify(const std::function<void()>& work, const VerifyOptions& options) {
  if (!(options.budget > 0)) fail<ValueError>("verify: the budget is a positive number, not {}", options.budget);
  VerifyReport report;
  const WatchingScope scope({&report, options, watching.nan_scopes});
  work();
  return report;
}

const KernelCheck* VerifyReport::first_wrong() const {
  return first_of(*this, [](const KernelCheck& check) { return check.status == Status::Wrong; });
}

const KernelCheck* VerifyReport::first_nan() const {
  return first_of(*this, [](const KernelCheck& check) { return check.makes_nan; });
}

std::string_view name_of(Status status) {
  if (status == Status::Right) return "right";
  return status == Status::Wrong ? "wrong" : "unchecked";
}

std::string to_text(const VerifyReport& report) {
  if (report.kernels.empty()) return "No kernel ran, so nothing was checked.\n";
  std::vector<Summary> summaries;
  for (const KernelCheck& check : report.kernels) {
    const auto same = std::ranges::find(summaries, check.kernel, [](const Summary& each) { return each.worst.kernel; });
    (same != summaries.end() ? *same : summaries.emplace_back()).add(check);
  }
  std::vector<wording::Row> rows{{"launches", "compared", "of", "error", "bound", "result", "mode", "kernel"}};
  for (const auto& [worst, launches] : summaries) {
    rows.push_back({std::to_string(launches), std::to_string(worst.compared), std::to_string(worst.elements),
                    fmt::format("{:.2g}", worst.error), fmt::format("{:.2g}", worst.bound),
                    std::string(name_of(worst.status)), worst.mode, named(worst)});
  }
  const auto count = [&](Status status) { return std::ranges::count(report.kernels, status, &KernelCheck::status); };
  std::string text =
      fmt::format("{}\n{} launches: {} right, {} wrong, {} unchecked.\n", wording::table(rows, 5),
                  report.kernels.size(), count(Status::Right), count(Status::Wrong), count(Status::Unchecked));
  const auto place = [&](const KernelCheck* check) {
    return fmt::format("launch {}, {}", check - report.kernels.data() + 1, named(*check));
  };
  if (const KernelCheck* wrong = report.first_wrong()) {
    text += fmt::format("The first that is wrong is {}: {}.\n", place(wrong), wrong->detail);
  }
  if (const KernelCheck* source = report.first_nan())
    text += fmt::format("The first that makes a NaN is {}.\n", place(source));
  return text;
}

}  // namespace pellucid
