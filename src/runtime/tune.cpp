#include "pellucid/runtime/tune.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "pellucid/base/decisions.h"
#include "runtime/plan_table.h"
#include "runtime/search.h"
#include "runtime/wording.h"

namespace pellucid {
namespace {

using Clock = std::chrono::steady_clock;

/// The multiply-adds that the oracle gets through in a second, on the safe side.
constexpr double kOracleRate = 5e7;
/// What a round and the race after it take, as a multiple of the round before.
constexpr double kRoundMargin = 1.4;

/// One kernel on one device under one policy, with all its launches.
struct Subject {
  Device* device = nullptr;
  Numerics numerics;
  CompiledKernel kernel;
  std::vector<std::string> plans;
  double cost = 0;
  TunedKernel result;

  [[nodiscard]] bool is(const WatchedCall& call, const Launch& launch) const {
    return device == &call.device && numerics == call.numerics &&
           kernel.key == call.compiled.kernels[launch.kernel].key;
  }
  [[nodiscard]] Target target() const {
    Target target = device->target();
    target.numerics = numerics;
    return target;
  }
};

class Tuner {
 public:
  Tuner(const std::function<void()>& work, const TuneOptions& options) : work_(work), options_(options) {}

  TuneReport run() {
    work_();
    survey();
    double left = 0;
    for (const Subject& subject : subjects_) left += subject.cost;
    for (Subject& subject : subjects_) {
      // What a kernel leaves of its share goes to those after it.
      const double until = elapsed() + (options_.budget - elapsed()) * std::min(subject.cost / left, 1.0);
      left -= subject.cost;
      if (interrupted_ || !round_fits()) continue;
      subject.plans = plans_of(subject.kernel, subject.target());
      subject.result.candidates = static_cast<int>(subject.plans.size());
      if (subject.plans.size() > 1 && may_go_on(subject)) {
        try {
          tune_one(subject, until);
        } catch (const MemoryError& error) {
          leave_alone(subject, error.what());
        }
      }
    }
    return finish();
  }

  /// Keeps the plans of all kernels, so that a saved file fixes those that stayed as they were too.
  TuneReport finish() {
    TuneReport report{.interrupted = interrupted_};
    for (const Subject& subject : subjects_) {
      remember_plan(*subject.device, subject.numerics, subject.kernel, subject.result.plan);
      report.kernels.push_back(subject.result);
    }
    report.seconds = elapsed();
    return report;
  }

 private:
  [[nodiscard]] double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  [[nodiscard]] bool round_fits() const { return elapsed() + kRoundMargin * round_seconds_ < options_.budget; }

  /// Call it at the end of a round.
  bool has_time(double until) {
    const double now = elapsed();
    round_seconds_ = now - std::exchange(round_began_, now);
    return now + round_seconds_ / 2 < until && round_fits();
  }

  static void leave_alone(const Subject& subject, const std::string& because) {
    publish({.site = "tune",
             .op = subject.result.kernel,
             .chose = "to keep its plan",
             .instead_of = "a search",
             .because = because,
             .kernel = subject.result.kernel});
  }

  bool may_go_on(const Subject& subject) {
    if (options_.progress && !options_.progress(std::min(elapsed() / options_.budget, 1.0), subject.result))
      interrupted_ = true;
    return !interrupted_;
  }

  void survey() {
    const WatchWith watching([&](WatchedCall call) -> Watcher {
      return [this, call = std::move(call)](std::size_t number, const std::function<void()>& run) {
        const Launch& launch = call.compiled.launches[number];
        const CompiledKernel& kernel = call.compiled.kernels[launch.kernel];
        const double seconds = call.device.backend().time(run, std::nullopt);
        if (ir::evaluate(kernel.program.blocks, call.bindings).integer() <= 0) return;
        auto found = std::ranges::find_if(subjects_, [&](const Subject& each) { return each.is(call, launch); });
        if (found == subjects_.end()) {
          const TunedKernel result{
              .kernel = kernel.program.name, .ops = launch.ops, .plan_before = kernel.plan, .plan = kernel.plan};
          found = subjects_.insert(
              found, {.device = &call.device, .numerics = call.numerics, .kernel = kernel, .result = result});
        }
        found->cost += std::max(seconds, 1e-9);
        found->result.seconds = found->result.seconds_before = found->cost / ++found->result.launches;
      };
    });
    work_();
    std::ranges::stable_sort(subjects_, std::greater(), &Subject::cost);
  }

  /// Runs the work again, and searches when it reaches the kernel's first launch.
  void tune_one(Subject& subject, double until) {
    bool reached = false;
    round_began_ = elapsed();
    // The call may be writing its inputs, so it is finished whatever becomes of the search.
    std::exception_ptr failure;
    const auto attempt = [&](const auto& step) {
      const WatchWith unwatched(nullptr);
      try {
        if (!failure) step();
      } catch (...) {
        failure = std::current_exception();
      }
    };
    const WatchWith watching([&](WatchedCall watched) -> Watcher {
      const auto call = std::make_shared<const WatchedCall>(std::move(watched));
      const std::vector<Launch>& launches = call->compiled.launches;
      const auto found = std::ranges::find_if(launches, [&](const Launch& each) { return subject.is(*call, each); });
      if (found == launches.end() || std::exchange(reached, true)) return nullptr;
      const auto wanted = static_cast<std::size_t>(found - launches.begin());
      std::shared_ptr<Oracle> oracle;
      attempt([&] { oracle = oracle_for(subject, *call, wanted); });
      if (!oracle) return nullptr;
      return [this, &subject, &attempt, until, call, oracle, wanted](std::size_t number,
                                                                     const std::function<void()>& run) {
        std::optional<Trials> trials;
        if (number == wanted) attempt([&] { trials.emplace(*call, number); });
        run();
        if (number < wanted) attempt([&] { oracle->keep(number); });
        if (number != wanted) return;
        attempt([&] {
          const SearchLimits limits{[&] { return has_time(until); }, [&] { return may_go_on(subject); }};
          search_plans(call->programs[call->compiled.launches[number].kernel], subject.target(), subject.plans, *trials,
                       *oracle, limits, subject.result);
        });
      };
    });
    work_();
    announce(subject);
    if (failure) std::rethrow_exception(failure);
  }

  /// Null if checking a candidate would not fit in the budget.
  [[nodiscard]] std::shared_ptr<Oracle> oracle_for(const Subject& subject, const WatchedCall& call,
                                                   std::size_t launch) const {
    auto oracle = std::make_shared<Oracle>(call, VerifyOptions{}, launch);
    const double cost = oracle->cost_of(launch);
    if (cost / kOracleRate <= std::max(options_.budget - elapsed(), 2.0)) return oracle;
    leave_alone(subject, fmt::format("checking a candidate would take the oracle {:.2g} multiply-adds", cost));
    return nullptr;
  }

  static void announce(const Subject& subject) {
    const TunedKernel& result = subject.result;
    if (result.plan == result.plan_before) return;
    publish({.site = "tune",
             .op = result.kernel,
             .chose = result.plan,
             .instead_of = result.plan_before,
             .because = fmt::format("it is right, and takes {} where that takes {}", wording::time(result.seconds),
                                    wording::time(result.seconds_before)),
             .kernel = result.kernel});
  }

  const std::function<void()>& work_;
  const TuneOptions& options_;
  Clock::time_point start_ = Clock::now();
  std::vector<Subject> subjects_;
  double round_began_ = 0;
  double round_seconds_ = 0;  ///< Of the last round of candidates.
  bool interrupted_ = false;
};

}  // namespace

TuneReport tune(const std::function<void()>& work, const TuneOptions& options) {
  if (!(options.budget > 0))
    fail<ValueError>("tune: the budget is a positive number of seconds, not {}", options.budget);
  Tuner tuner(work, options);
  try {
    return tuner.run();
  } catch (...) {
    tuner.finish();
    throw;
  }
}

void choose_plans(const ir::Node& outputs, const Device& device, const ExecutableOptions& options,
                  const PlanChooser& choose) {
  Target target = device.target();
  target.numerics = options.numerics;
  const Compiled compiled = compile(outputs, target, {.numerics = options.numerics, .donated = options.donated});
  for (const CompiledKernel& kernel : compiled.kernels)
    remember_plan(device, options.numerics, kernel, choose(plans_of(kernel, target)));
}

double TuneReport::speedup() const {
  double before = 0;
  double now = 0;
  for (const TunedKernel& kernel : kernels) {
    before += kernel.seconds_before * kernel.launches;
    now += kernel.seconds * kernel.launches;
  }
  return now > 0 ? before / now : 1;
}

std::string to_text(const TuneReport& report) {
  if (report.kernels.empty()) return "No kernel ran, so nothing was tuned.\n";
  std::vector<wording::Row> rows{{"launches", "before", "after", "tried", "dropped", "kernel", "new plan"}};
  int changed = 0;
  for (const TunedKernel& kernel : report.kernels) {
    const bool won = kernel.plan != kernel.plan_before;
    changed += won ? 1 : 0;
    const auto dropped =
        std::ranges::count_if(kernel.trials, [](const Trial& trial) { return !trial.dropped.empty(); });
    rows.push_back({std::to_string(kernel.launches), wording::time(kernel.seconds_before),
                    wording::time(kernel.seconds),
                    kernel.trials.empty() ? "-" : fmt::format("{} of {}", kernel.trials.size(), kernel.candidates),
                    std::to_string(dropped), kernel.kernel, won ? kernel.plan : "-"});
  }
  return fmt::format(
      "{}\n{} of {} kernels have a new plan, which makes all launches {:.2f} times as fast. {} {:.1f} s.\n",
      wording::table(rows, 5), changed, report.kernels.size(), report.speedup(),
      report.interrupted ? "Tuning was interrupted after" : "Tuning took", report.seconds);
}

std::string progress_line(double spent, const TunedKernel& kernel) {
  return fmt::format("[{:3.0f}%] {}: {} of {} plans, {} -> {}", 100 * spent, kernel.kernel, kernel.trials.size(),
                     kernel.candidates, wording::time(kernel.seconds_before), wording::time(kernel.seconds));
}

}  // namespace pellucid
