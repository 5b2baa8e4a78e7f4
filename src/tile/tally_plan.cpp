#include "tile/tally_plan.h"

#include <algorithm>

#include "tile/rows_plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A thread of a block with tallies keeps each of them for all its elements of a step, which are at most these.
constexpr int kTallyThreads = 256;
constexpr int kTallyElements = 24;
constexpr int kMostTallies = 3;

/// A block takes all rows of a share, and its columns in one step.
bool settle_tallies(Plan& plan, const Rows& rows, const Target& target) {
  const std::int64_t vectors = divide_up(rows.column[0].number(), plan.vector);
  plan.column_slots = rows.reductions.empty() ? 1 : static_cast<int>(divide_up(vectors, plan.column_threads));
  plan.rows = static_cast<int>(rows.row[0].number());
  plan.columns = step_layout(plan).extent(1);
  const std::int64_t folded = std::ssize(rows.tallies) * plan.row_threads * plan.columns * 4;
  return step_layout(plan).slot_count() <= 2 * kTallyElements && plan.threads() >= target.subgroup &&
         plan.threads() <= target.max_threads && folded + kFoldBytes <= target.local_bytes;
}

}  // namespace

bool suits_tallies(const TallySize& size, const Target& target) {
  // In a smaller share, folding and storing the tallies would take longer than reading the rows again.
  if (size.rows < 32 || size.rows * size.width < 4096) return false;
  const std::int64_t blocks = size.shares * (size.whole_rows ? 1 : divide_up(size.width, 8 * target.subgroup));
  return target.max_threads >= kTallyThreads && size.tallies <= kMostTallies &&
         target.local_bytes >= kMostTallies * kTallyThreads * kTallyElements * 4 + kFoldBytes &&
         (!size.whole_rows || size.width <= kTallyThreads * kTallyElements) && 4 * blocks >= 3 * target.processors;
}

Plan plan_for_tallies(const Rows& rows, const Target& target, const Planner& planner) {
  Plan usual{.vector = rows.vector};
  // So few threads gain more from loads that each cover whole lines than from fewer loads of the narrower types.
  for (const Node& access : rows.reductions.empty() ? Nodes() : matrix_loads(rows))
    usual.vector = std::min(usual.vector, target.vector_bytes / size_of(access.dtype()));
  const std::int64_t vectors = divide_up(rows.column[0].number(), usual.vector);
  if (rows.reductions.empty()) {
    usual.column_threads = power_of_two(vectors, 1, target.subgroup);
    usual.row_slots = power_of_two(rows.row[0].number() * usual.column_threads / kTallyThreads, 1, 4);
  } else {
    const int fewest = power_of_two(vectors / 2, 1, target.subgroup);
    usual.column_threads = power_of_two(divide_up(vectors, kTallyElements / usual.vector), fewest, kTallyThreads);
  }
  usual.row_threads = kTallyThreads / usual.column_threads;
  const auto settle = [&](Plan& plan) { return settle_tallies(plan, rows, target); };
  settle(usual);
  return planner.choose(usual, [&] {
    return vary(usual,
                {{&Plan::vector, {rows.vector, std::max(rows.vector / 2, 1)}},
                 {&Plan::column_threads, {2 * usual.column_threads, 4 * usual.column_threads}},
                 {&Plan::row_threads, {std::max(usual.row_threads / 2, 1), 2 * usual.row_threads}},
                 {&Plan::row_slots, {1, 2}}},
                settle);
  });
}

}  // namespace pellucid::tile
