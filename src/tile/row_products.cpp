#include "tile/row_products.h"

#include <numeric>

#include "pellucid/symbolic/simplify.h"
#include "pellucid/target/tables.h"
#include "symbolic/coordinates.h"
#include "tile/unit_walk.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What aligning the tiles of one kernel may add to their bytes.
constexpr int kAlignmentBytes = 1024;

/// Rows of weights in shared memory are padded by 16 bytes, as those of any operand are.
int pitch_of_weights(const Plan& plan, const MatrixRow& row) { return plan.depth + 16 / size_of(row.operand); }

bool fits(const Plan& plan, const RowNeeds& needs, const MatrixRow& row, const Target& target) {
  const int threads = plan.threads();
  const bool whole = plan.depth % std::lcm(row.n, row.k) == 0 && threads % plan.depth == 0 &&
                     std::gcd(plan.rows, plan.depth) * needs.narrowest % threads == 0;
  std::int64_t bytes = needs.staged_bytes + kAlignmentBytes;
  if (row.opaque) {
    bytes += needs.weights * plan.rows * pitch_of_weights(plan, row) * size_of(row.operand) +
             needs.unpacks * plan.row_threads * row.m * row.n * size_of(row.accumulator);
  }
  return whole && threads <= target.max_threads && bytes <= target.local_bytes &&
         plan.rows * needs.sums / threads + needs.other_registers <= target.registers;
}

}  // namespace

std::optional<MatrixRow> row_for_weights(DType stored, const Target& target) {
  const std::optional<MatrixArm> arm = matrix_arm(target, {stored, stored, widened(stored)}, {}, Emission::Statement);
  const bool usable = arm && is_half(stored) && arm->row.m * arm->row.n % arm->row.threads == 0;
  return usable ? std::optional(arm->row) : std::nullopt;
}

int in_whole_fragments(const Node& range, const MatrixRow& row) { return padded(range, std::lcm(row.n, row.k)); }

Plans plans_for_rows(const RowProblem& problem, const MatrixRow& row, const Target& target) {
  Plans plans;
  // A subgroup with two rows of fragments loads each streamed fragment half as often.
  for (const auto& [subgroups, slots] : {std::pair(4, 2), {4, 1}, {8, 1}, {2, 1}}) {
    for (const int depth : {64, 32, 128, 16}) {
      const Plan plan{.form = Form::MatrixUnit,
                      .instruction = row.name,
                      .rows = subgroups * slots * row.m,
                      .columns = problem.width,
                      .depth = depth,
                      .row_threads = subgroups,
                      .column_threads = row.threads,
                      .row_slots = slots,
                      .stages = problem.copied ? 2 : 1};
      if (fits(plan, problem.needs(plan), row, target)) plans.push_back(plan);
    }
  }
  const std::int64_t stack = typical(product(extents_of(problem.batch)));
  const std::int64_t height = typical(problem.rows[0]);
  // Tall tiles come last if they would be half empty, or leave processors without work.
  return ranked(plans, [&](const Plan& plan) {
    const bool too_tall = 2 * height <= plan.rows || stack * divide_up(height, plan.rows) < target.processors;
    return (too_tall && plan.rows > 4 * row.m ? 2 : 0) + (plan.depth < 32 ? 1 : 0);
  });
}

Layout RowProducts::layout(int columns) const {
  return subgroups_layout(row_, plan_.rows, columns, plan_.row_threads, 1);
}

RowProducts::Sums RowProducts::sums(int columns) {
  const Node values = builder_.registers(row_.accumulator, layout(columns));
  return {row_.opaque ? builder_.fragments(row_.accumulator, layout(columns)) : values, values};
}

void RowProducts::multiply(const Sums& sums, const Factor& a, const Factor& b, bool adds) {
  const auto& info = b.tile.as<TileInfo>();
  const auto [columns, depth] = b.transposed ? std::pair(info.columns, info.rows) : std::pair(info.rows, info.columns);
  builder_.emit(Op::Mma, {sums.accumulator, a.tile, b.tile, boolean(adds)},
                MmaInfo{row_.name, plan_.rows, columns, depth, a.transposed, b.transposed});
}

void RowProducts::unpack(const Sums& sums) {
  if (row_.opaque) builder_.emit(Op::Unpack, {sums.values, sums.accumulator});
}

Factor RowProducts::as_factor(const Node& weights) {
  if (!row_.opaque) return {weights};
  const Node copy =
      builder_.shared(weights.dtype(), plan_.rows, plan_.depth, row_major(plan_.rows, pitch_of_weights(plan_, row_)));
  builder_.map(layout_of(weights),
               [&](const Node& r, const Node& c) { return write(copy, r, c, read(weights, r, c)); });
  // A subgroup reads only the rows that it wrote, and the ring's barrier comes before it writes them again.
  builder_.emit(Op::Barrier, {}, Scope::Subgroup);
  return {copy};
}

}  // namespace pellucid::tile
