#include "tile/rows_plan.h"

#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/tally_plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// The loads of the matrices that are multiplied by a vector, if the kernel is such a product.
Nodes matrices_of(const Rows& rows) {
  Nodes matrices;
  bool has_vector = false;
  for (const Node& access : accesses_of(rows.body())) {
    if (!access.is(Op::Load) || !depends_on(access, rows.column)) continue;
    if (depends_on(access, rows.row)) matrices.push_back(access);
    has_vector = has_vector || !depends_on(access, rows.row);
  }
  return has_vector && !rows.reductions.empty() && !rows.stores_columns ? matrices : Nodes{};
}

/// Whether a transposing block can pass its squares through shared memory, so that its subgroups both load and store
/// long runs.
bool can_stage(const Plan& plan, const Rows& rows, const Target& target) {
  const Nodes loads = turned_loads(rows);
  return loads.size() == 1 && plan.vector * size_of(loads[0].dtype()) * kChunks == kBankBytes &&
         std::min(plan.row_threads, plan.column_threads) >= kChunks &&
         plan.rows * plan.columns * size_of(loads[0].dtype()) <= target.local_bytes;
}

/// Whether the rows of a step can wait in shared memory between their passes, with room left for a second block.
bool can_hold(const Plan& plan, const Rows& rows, const Target& target) {
  if (plan.form != Form::AlongColumns || rows.reductions.empty() || !rows.stores_columns) return false;
  if (rows.column[0].max() > target.local_bytes || std::ranges::any_of(rows.reductions, &Reduction::shared))
    return false;
  const Layout step = step_layout(plan);
  std::int64_t bytes = 0;
  for (const Node& access : matrix_loads(rows))
    bytes += step.extent(0) * round_up(rows.column[0].max(), step.extent(1)) * size_of(access.dtype());
  return bytes > 0 && 2 * (bytes + kFoldBytes) <= target.local_bytes;
}

/// One thread a block: a few independent vectors a step, and blocks long enough to outweigh handing them out.
Plan plan_for_cores(const Rows& rows) {
  constexpr std::int64_t kBlockElements = 1 << 15;
  const std::int64_t height = std::max<std::int64_t>(typical(rows.row[0]), 1);
  const std::int64_t width = std::max<std::int64_t>(typical(rows.column[0]), 1);
  Plan plan{.form = rows.form, .vector = rows.vector};
  if (rows.form == Form::AlongRows) {
    plan.row_slots = power_of_two(divide_up(height, plan.vector), 1, rows.stores_columns ? 2 : 8);
  } else if (rows.form == Form::AlongColumns) {
    plan.vector = width == 1 ? 1 : plan.vector;
    // One row at a time: the prefetcher follows one stream nearly twice as fast as four that lie side by side.
    if (!rows.reductions.empty()) plan.column_slots = power_of_two(width / plan.vector / 2, 1, 4);
  }
  const Layout step = step_layout(plan);
  plan.columns =
      power_of_two(rows.column[0].max(), step.extent(1), rows.form == Form::Transposing ? 256 : kBlockElements);
  const std::int64_t row_elements = rows.reductions.empty() ? std::min<std::int64_t>(width, plan.columns) : width;
  plan.rows = power_of_two(std::min(rows.row[0].max(), kBlockElements / row_elements), step.extent(0), kBlockElements);
  return plan;
}

/// Wide tiles gain most where rows do not start on a line of the cache, but they need the way through shared memory.
Plan plan_for_squares(const Rows& rows, const Target& target) {
  const auto with = [&](int most_columns, int stages) {
    Plan plan{.form = rows.form, .vector = rows.vector, .stages = stages};
    plan.column_threads = power_of_two(divide_up(typical(rows.column[0]), plan.vector), 1, most_columns);
    plan.row_threads = std::min(16 * most_columns, target.max_threads) / plan.column_threads;
    plan.rows = plan.row_threads * plan.vector;
    plan.columns = plan.column_threads * plan.vector;
    plan.band = power_of_two(typical(rows.row[0]) / (2 * plan.rows), 1, 16);
    return plan;
  };
  for (const int most_columns : {32, 16}) {
    if (const Plan staged = with(most_columns, 2); can_stage(staged, rows, target)) return staged;
  }
  return with(16, 1);
}

/// Many threads a block: each holds a few wide loads in flight, and a row that fits stays in registers between passes.
Plan plan_for_threads(const Rows& rows, const Target& target) {
  if (rows.form == Form::Transposing) return plan_for_squares(rows, target);
  const int threads = std::min(256, target.max_threads);
  const std::int64_t height = std::max<std::int64_t>(typical(rows.row[0]), 1);
  const std::int64_t stack = std::max<std::int64_t>(typical(product(extents_of(rows.batch))), 1);
  const std::int64_t width = std::max<std::int64_t>(typical(rows.column[0]), 1);
  const std::int64_t full = std::int64_t{target.processors} * 1024;
  Plan plan{.form = rows.form, .vector = rows.vector};
  const std::int64_t vectors = divide_up(rows.form == Form::AlongRows ? height : width, plan.vector);
  // Slots beyond the first are used only once there are threads enough to fill the device.
  const std::int64_t work = stack * vectors * (rows.form == Form::AlongRows ? width : height);
  const int slots = power_of_two(work / full, 1, 4);
  if (rows.form == Form::AlongRows) {
    plan.row_threads =
        power_of_two(std::min(vectors, std::max<std::int64_t>(stack * vectors / target.processors / 2, 2)), 1, threads);
    plan.row_threads =
        std::min(plan.row_threads, std::max(target.subgroup, threads / power_of_two(width / 4, 1, threads)));
    plan.column_threads =
        power_of_two(width, std::max(target.subgroup / plan.row_threads, 1), threads / plan.row_threads);
    plan.column_slots = power_of_two(width / plan.column_threads, 1, 4);
  } else if (rows.reductions.empty()) {
    plan.column_threads = power_of_two(vectors, 1, threads);
    plan.row_threads = threads / plan.column_threads;
    plan.column_slots = power_of_two(vectors / plan.column_threads, 1, slots);
    plan.row_slots = power_of_two(height / plan.row_threads, 1, slots / plan.column_slots);
  } else if (const Nodes matrices = matrices_of(rows); !matrices.empty() && vectors >= 2 * target.subgroup) {
    // Rows in one thread share the vector, and its norm.
    const bool shares = rows.paired || std::ranges::any_of(rows.reductions, &Reduction::shared);
    plan.row_slots = shares && height >= 2 * target.processors ? 2 : 1;
    plan.neighbours = rows.paired ? 1 : 0;
    const int loads = rows.paired ? plan.row_slots : plan.row_slots * static_cast<int>(matrices.size());
    const int depth = std::min(slots, std::max(4 / loads, 1));
    plan.column_threads = power_of_two(divide_up(vectors, depth), target.subgroup, threads);
    plan.column_slots = static_cast<int>(std::min<std::int64_t>(divide_up(vectors, plan.column_threads), 4));
    plan.row_threads = std::max(threads / 2 / plan.column_threads, 1);
  } else {
    plan.column_threads =
        power_of_two(divide_up(vectors, slots), 1, rows.stores_columns || work < full ? target.max_threads : threads);
    plan.column_slots = static_cast<int>(std::min<std::int64_t>(divide_up(vectors, plan.column_threads), 4));
    // The threads of a short row together load a whole line of the cache.
    if (plan.column_threads < kChunks && vectors >= kChunks) {
      plan.column_threads = kChunks;
      plan.column_slots = static_cast<int>(divide_up(vectors, kChunks));
      plan.row_slots = std::max(4 / plan.column_slots, 1);
    }
    plan.row_threads = std::max(threads / 2 / plan.column_threads, 1);
    // A row too long for registers waits in shared memory, or else is read again from the cache. Two blocks on a
    // processor fill each other's pauses.
    if (rows.stores_columns && vectors > 4 * target.max_threads && height >= 2 * target.processors) {
      plan.column_threads = threads;
      plan.column_slots = 2;
      plan.stages = can_hold(plan, rows, target) ? 2 : 1;
      if (plan.stages == 1) plan.column_threads = std::min(target.max_threads, 512);
    }
  }
  const Layout step = step_layout(plan);
  plan.rows = step.extent(0);
  plan.columns = step.extent(1);
  return plan;
}

Plans alternatives(const Plan& usual, const Rows& rows, const Target& target) {
  const bool threaded = target.max_threads > 1;
  const auto around = [](int x) { return std::vector{std::max(x / 4, 1), std::max(x / 2, 1), 2 * x, 4 * x}; };
  std::vector<Choices> choices{{&Plan::row_threads, around(usual.row_threads)},
                               {&Plan::column_threads, around(usual.column_threads)}};
  if (!threaded) choices = {{&Plan::rows, around(usual.rows)}};
  if (!threaded && rows.reductions.empty()) choices.push_back({&Plan::columns, around(usual.columns)});
  if (threaded && usual.form == Form::Transposing)
    choices.insert(choices.end(), {{&Plan::stages, {1, 2}}, {&Plan::band, {std::max(usual.band / 4, 1)}}});
  if (threaded && usual.form == Form::AlongColumns && usual.columns < rows.column[0].max())
    choices.push_back({&Plan::stages, {1, 2}});
  if (usual.form != Form::Transposing)
    choices.insert(choices.end(), {{&Plan::row_slots, {1, 2, 4}}, {&Plan::column_slots, {1, 2, 4, 8}}});
  return vary(usual, choices, [&](Plan& plan) {
    const Layout step = step_layout(plan);
    plan.rows = threaded ? step.extent(0) : std::max(plan.rows, step.extent(0));
    plan.columns = threaded ? step.extent(1) : std::max(plan.columns, step.extent(1));
    const bool idles = (plan.rows > usual.rows && plan.rows / 2 >= rows.row[0].max()) ||
                       (plan.columns > usual.columns && plan.columns / 2 >= rows.column[0].max());
    const bool stages = plan.form == Form::Transposing ? can_stage(plan, rows, target) : can_hold(plan, rows, target);
    return !idles && (plan.stages == 1 || stages) && plan.row_slots * plan.column_slots <= 8 &&
           plan.threads() >= target.subgroup && plan.threads() <= target.max_threads;
  });
}

}  // namespace

Layout step_layout(const Plan& plan) {
  const int v = plan.vector;
  const int rt = plan.row_threads;
  const int ct = plan.column_threads;
  if (plan.form == Form::Transposing) {
    const int near = plan.stages > 1 ? ct : std::min(ct, 8);
    return {.slots = {{1, v, 1}, {0, v, 1}}, .threads = {{1, near, v}, {0, rt, v}, {1, ct / near, near * v}}};
  }
  if (plan.form == Form::AlongRows) {
    return {.slots = {{0, v, 1}, {0, plan.row_slots, v * rt}, {1, plan.column_slots, ct}},
            .threads = {{0, rt, v}, {1, ct, 1}}};
  }
  return {.slots = {{1, v, 1}, {1, plan.column_slots, v * ct}, {0, plan.row_slots, plan.neighbours != 0 ? 1 : rt}},
          .threads = {{1, ct, v}, {0, rt, plan.neighbours != 0 ? plan.row_slots : 1}}};
}

Plan plan_rows(const Rows& rows, const Target& target, const Planner& planner) {
  if (!rows.tallies.empty()) return plan_for_tallies(rows, target, planner);
  const Plan usual = target.max_threads == 1 ? plan_for_cores(rows) : plan_for_threads(rows, target);
  return planner.choose(usual, [&] { return alternatives(usual, rows, target); });
}

}  // namespace pellucid::tile
