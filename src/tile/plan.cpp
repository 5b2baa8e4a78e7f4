#include "tile/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_set>

namespace pellucid::tile {

std::string describe(const Plan& plan) {
  static constexpr std::array kForms{
#define FORM(form, name) name,
#define FIELD(name, initial)
#include "tile/plan.def"
  };
  std::string text = kForms.at(static_cast<std::size_t>(plan.form));
  if (!plan.instruction.empty()) text += " " + plan.instruction;
  text += fmt::format(" tile={}x{}x{} vector={} threads={}x{} slots={}x{}", plan.rows, plan.columns, plan.depth,
                      plan.vector, plan.row_threads, plan.column_threads, plan.row_slots, plan.column_slots);
#define FORM(form, name)
#define FIELD(name, initial) \
  if (plan.name != (initial)) text += fmt::format(" " #name "={}", plan.name);
#include "tile/plan.def"
  return text;
}

Plan Planner::choose(const Plan& usual, const std::function<Plans()>& others) const {
  if (wanted_.empty() && offered_ == nullptr) return usual;
  Plan chosen = usual;
  Plans all = others();
  all.insert(all.begin(), chosen);
  std::unordered_set<std::string> seen;
  for (const Plan& plan : all) {
    const auto [text, fresh] = seen.insert(describe(plan));
    if (fresh && offered_ != nullptr) offered_->push_back(plan);
    if (*text == wanted_) chosen = plan;
  }
  return chosen;
}

Plans vary(const Plan& base, const std::vector<Choices>& choices, const std::function<bool(Plan&)>& settle) {
  Plans plans{base};
  for (const auto& [field, values] : choices) {
    const std::size_t count = plans.size();
    for (const int value : values) {
      for (std::size_t i = 0; i < count && value != base.*field; ++i) {
        Plan plan = plans[i];
        plan.*field = value;
        plans.push_back(std::move(plan));
      }
    }
  }
  Plans settled;
  for (Plan& plan : plans) {
    if (settle(plan)) settled.push_back(std::move(plan));
  }
  return ranked(std::move(settled), [&](const Plan& plan) {
    double distance = 0;
    for (const Choices& choice : choices)
      distance += std::abs(std::log2((plan.*choice.field + 0.5) / (base.*choice.field + 0.5)));
    return distance;
  });
}

Plans ranked(Plans plans, const std::function<double(const Plan&)>& cost) {
  std::vector<std::pair<double, std::size_t>> order;
  for (const Plan& plan : plans) order.emplace_back(cost(plan), order.size());
  std::ranges::sort(order);
  Plans result;
  for (const auto& [unused, position] : order) result.push_back(std::move(plans[position]));
  return result;
}

int power_of_two(std::int64_t wanted, int low, int high) {
  int value = low;
  while (value < wanted && 2 * value <= high) value *= 2;
  return value;
}

}  // namespace pellucid::tile
