#include "runtime/search.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

constexpr std::size_t kBeam = 3;
constexpr int kFewestInRound = 4;
constexpr int kFruitlessRounds = 3;
/// A plan that is faster from empty caches may be this much slower from warm ones.
constexpr double kWarmSlack = 1.02;

struct Timing {
  int repeats;
  double least_gain;  ///< A plan must be this much faster to win, since less is within the noise.
};
/// A device with a queue has a clock of its own, and its caches are emptied far sooner than a processor's.
constexpr Timing kOnQueue{7, 1.01};
constexpr Timing kOnHost{2, 1.03};

struct Race {
  double before = 0;  ///< The medians.
  double after = 0;
  bool steady = false;  ///< The challenger won at least three heats in four.
};

/// The numbers in a plan's text by their field, such as "tile 1", and its words by themselves.
std::map<std::string, std::string> fields_of(std::string_view plan) {
  std::map<std::string, std::string> fields;
  while (!plan.empty()) {
    const std::string_view word = plan.substr(0, plan.find(' '));
    plan.remove_prefix(std::min(word.size() + 1, plan.size()));
    const std::size_t equals = std::min(word.find('='), word.size());
    int position = 0;
    for (const char letter : word.substr(equals)) {
      position += letter == 'x' ? 1 : 0;
      fields[fmt::format("{} {}", word.substr(0, equals), position)] += letter;
    }
    if (equals == word.size()) fields[std::string(word)];
  }
  return fields;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Search {
 public:
  Search(const DeviceProgram& current, const Target& target, const std::vector<std::string>& plans, Trials& trials,
         const SearchLimits& limits, TunedKernel& result)
      : current_(current), target_(target), trials_(trials), limits_(limits), result_(result) {
    for (const std::string& plan : plans)
      candidates_.push_back({{plan, static_cast<int>(candidates_.size())}, fields_of(plan)});
    timing_ = current.admitted().device().backend().traits().queues ? kOnQueue : kOnHost;
    usual_ = time(current, {});
    result_.seconds = result_.seconds_before = usual_;
    for (Candidate& each : candidates_) {
      if (each.trial.plan == result_.plan)
        each = {{each.trial.plan, each.trial.rank, usual_}, each.fields, true, current};
    }
  }

  void explore() {
    for (int fruitless = 0, round = 0; fruitless < kFruitlessRounds; ++round) {
      const std::vector<Candidate*> chosen = next_round(round % 2 == 1);
      if (chosen.empty()) return;
      compile(chosen);
      const double best = result_.seconds;
      for (Candidate* each : chosen) {
        if (each->program) measure(*each);
        if (!limits_.may_go_on()) return;
      }
      if (!limits_.has_time()) return;
      fruitless = result_.seconds * timing_.least_gain < best ? 0 : fruitless + 1;
    }
  }

  /// The fastest of many noisy timings flatters its plan, so the finalists race the plan in use anew.
  void decide(const Oracle& oracle) {
    result_.seconds = usual_;
    std::size_t lost = 0;
    for (Candidate* each : fastest()) {
      if (each->trial.seconds >= usual_ || lost == kBeam) break;
      try {
        const auto [before, after, steady] = race(*each->program, Trials::Caches::Empty);
        if (!steady || after * timing_.least_gain >= before || is_slower_when_warm(*each->program)) {
          ++lost;
        } else if (const std::optional<std::string> fault = trials_.fault_of(*each->program, oracle)) {
          drop(*each, *fault);
        } else {
          result_.plan = each->trial.plan;
          result_.seconds_before = before;
          result_.seconds = after;
          break;
        }
      } catch (const Error& error) {
        drop(*each, error.what());
      }
    }
    result_.trials.clear();
    for (const Candidate& each : candidates_) {
      if (each.trial.seconds > 0 || !each.trial.dropped.empty()) result_.trials.push_back(each.trial);
    }
  }

 private:
  struct Candidate {
    Trial trial;
    std::map<std::string, std::string> fields;
    bool tried = false;
    std::optional<DeviceProgram> program;
  };

  std::vector<Candidate*> fastest() {
    std::vector<Candidate*> timed;
    for (Candidate& each : candidates_) {
      if (each.trial.seconds > 0 && each.trial.dropped.empty()) timed.push_back(&each);
    }
    std::ranges::stable_sort(timed, {}, [](const Candidate* each) { return each->trial.seconds; });
    return timed;
  }

  /// Rounds take turns between the cost model's next choices and the neighbours of the beam, in the model's order.
  std::vector<Candidate*> next_round(bool near_beam) {
    std::vector<Candidate*> beam = fastest();
    beam.resize(near_beam ? std::min(beam.size(), kBeam) : 0);
    std::vector<std::pair<std::size_t, int>> order;
    for (const Candidate& each : candidates_) {
      std::size_t nearest = SIZE_MAX;
      for (std::size_t place = 0; place < beam.size() && !each.tried; ++place) {
        auto all = each.fields;
        all.insert(beam[place]->fields.begin(), beam[place]->fields.end());
        const auto differing = std::ranges::count_if(all, [&](const auto& field) {
          const auto has = [&](const Candidate& x) {
            return x.fields.contains(field.first) && x.fields.at(field.first) == field.second;
          };
          return !has(each) || !has(*beam[place]);
        });
        nearest = std::min(nearest, static_cast<std::size_t>(differing) * 2 + place);
      }
      if (!each.tried) order.emplace_back(nearest, each.trial.rank);
    }
    std::ranges::sort(order);
    order.resize(std::min<std::size_t>(order.size(), std::max(available_processors(), kFewestInRound)));
    std::vector<Candidate*> chosen;
    for (const auto& [distance, rank] : order) chosen.emplace_back(&candidates_[rank])->tried = true;
    return chosen;
  }

  void compile(const std::vector<Candidate*>& chosen) {
    std::vector<std::optional<AdmittedKernel>> built(chosen.size());
    std::vector<std::string> problems(chosen.size());
    run_in_parallel(chosen.size(), available_processors(), [&](std::size_t i) {
      try {
        built[i] = admit(std::make_shared<CompiledKernel>(with_plan(current_.kernel(), target_, chosen[i]->trial.plan)),
                         current_.admitted().device());
      } catch (const std::exception& error) {
        problems[i] = error.what();
      }
    });
    std::vector<AdmittedKernel> admitted;
    for (const std::optional<AdmittedKernel>& each : built) {
      if (each) admitted.push_back(*each);
    }
    try {
      compile_programs(admitted);
    } catch (const DeviceError&) {
      // One failure spoils its whole batch, so the loop below finds out whose it was.
    }
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      try {
        if (built[i]) chosen[i]->program = compile_program(*built[i]);
      } catch (const DeviceError& error) {
        problems[i] = error.what();
      }
      if (!chosen[i]->program) drop(*chosen[i], "it failed to compile: " + problems[i]);
    }
  }

  /// The least of a few timings. One is enough of a plan that is far behind.
  double time(const DeviceProgram& program, std::optional<double> limit) {
    double least = trials_.time(program, Trials::Caches::Warm, limit);
    if (limit && least > 2 * usual_) return least;
    least = HUGE_VAL;
    for (int i = 0; i < timing_.repeats; ++i)
      least = std::min(least, trials_.time(program, Trials::Caches::Empty, limit));
    return std::max(least, 1e-9);
  }

  void measure(Candidate& each) {
    try {
      each.trial.seconds = time(*each.program, 10 * usual_ + 0.1);
      result_.seconds = std::min(result_.seconds, each.trial.seconds);
      result_.trials.push_back(each.trial);
    } catch (const Error& error) {
      drop(each, error.what());
      current_.admitted().device().synchronize();
    }
  }

  Race race(const DeviceProgram& other, Trials::Caches caches) {
    std::vector<double> before;
    std::vector<double> after;
    const int heats = 2 * timing_.repeats + 1;
    int won = 0;
    for (int i = 0; i < heats; ++i) {
      before.push_back(trials_.time(current_, caches));
      after.push_back(trials_.time(other, caches));
      won += after.back() < before.back() ? 1 : 0;
    }
    return {median(before), median(after), 4 * won >= 3 * heats};
  }

  bool is_slower_when_warm(const DeviceProgram& other) {
    const Race warm = race(other, Trials::Caches::Warm);
    return warm.after > warm.before * kWarmSlack;
  }

  void drop(Candidate& each, const std::string& because) {
    each.trial.dropped = because;
    result_.trials.push_back(each.trial);
    publish({.site = "tune",
             .op = result_.kernel,
             .chose = "to drop a candidate",
             .instead_of = each.trial.plan,
             .because = because,
             .kernel = result_.kernel});
  }

  const DeviceProgram& current_;
  const Target& target_;
  Trials& trials_;
  const SearchLimits& limits_;
  TunedKernel& result_;
  std::vector<Candidate> candidates_;  ///< By rank.
  Timing timing_ = kOnHost;
  double usual_ = 0;
};

}  // namespace

void search_plans(const DeviceProgram& current, const Target& target, const std::vector<std::string>& plans,
                  Trials& trials, const Oracle& oracle, const SearchLimits& limits, TunedKernel& result) {
  Search search(current, target, plans, trials, limits, result);
  try {
    search.explore();
  } catch (...) {
    // Ctrl-C arrives as an exception, and keeps what was found too.
    search.decide(oracle);
    throw;
  }
  search.decide(oracle);
}

}  // namespace pellucid
