#include "tile/plan.h"

#include <fmt/core.h>

#include <array>

namespace pellucid::tile {

std::string describe(const Plan& plan) {
  static constexpr std::array kForms{"along-columns", "along-rows",  "transposing", "resident",
                                     "blocked",       "matrix-unit", "query-lanes", "single-query",
                                     "scan",          "sort",        "scatter"};
  std::string text = kForms.at(static_cast<std::size_t>(plan.form));
  if (!plan.instruction.empty()) text += " " + plan.instruction;
  text += fmt::format(" tile={}x{}x{} vector={} threads={}x{} slots={}x{}", plan.rows, plan.columns, plan.depth,
                      plan.vector, plan.row_threads, plan.column_threads, plan.row_slots, plan.column_slots);
  if (plan.stages > 1) text += fmt::format(" stages={} cluster={} band={}", plan.stages, plan.cluster, plan.band);
  return text;
}

int power_of_two(std::int64_t wanted, int low, int high) {
  int value = low;
  while (value < wanted && 2 * value <= high) value *= 2;
  return value;
}

}  // namespace pellucid::tile
