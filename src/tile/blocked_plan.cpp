#include "tile/blocked_plan.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// An operand whose terms lie further apart is staged, since it would crowd a few sets of the caches.
constexpr std::int64_t kLongestStride = 256;
/// Two units with a latency of four cycles need that many independent sums.
constexpr int kFewestSums = 8;
/// Fewer rows are not worth a block of their own, and more would push b out of L2 with their sums.
constexpr std::int64_t kFewestRows = 24;
constexpr std::int64_t kMostRows = 1056;

bool is_plain_load(const Node& x) { return x.is(Op::Load) && x.size() == 1 && !reads_memory(x[0]); }

bool is_near(const Node& offset, const Node& k, DType dtype) {
  const Node stride = stride_of(offset, k);
  return stride && stride.is(Op::Const) && std::abs(stride.number()) * size_of(dtype) <= kLongestStride;
}

/// Rounded up to one unit at least.
int in_units(std::int64_t value, std::int64_t unit) {
  return static_cast<int>(round_up(std::max<std::int64_t>(value, 1), unit));
}

/// The time of a register tile's step, in multiply-adds. A small tile waits for its sums, and loads more for each.
/// The vectors of b come from L2, so they cost more than the elements of a.
double step_cost(int height, int vectors) {
  return std::max(height * vectors, kFewestSums) * (1 + 0.2 / vectors + 0.5 / height);
}

/// The register tile that wastes least on the edges. `only` fixes its vectors unless it is 0.
void choose_register_tile(Plan& plan, const MatrixRow& row, std::int64_t m, std::int64_t n, int only, bool staged) {
  const int widest = row.max_n / row.n;
  double best = 0;
  for (int vectors = only != 0 ? only : widest; vectors >= std::max(only, 1); --vectors) {
    // More rows than that have no registers for their addresses.
    for (int height = std::min(row.m * widest / vectors, staged ? 12 : 8); height >= 1; --height) {
      if (staged && kStrip % height != 0) continue;
      const auto tiles = static_cast<double>(divide_up(m, height) * divide_up(n, std::int64_t{vectors} * row.n));
      const double cost = tiles * step_cost(height, vectors);
      if (best != 0 && cost >= best) continue;
      best = cost;
      plan.row_slots = height;
      plan.column_slots = vectors;
    }
  }
}

/// The numbers of rows that a plan must suit. A length that is not known may well be short.
Ints likely_rows(const Node& extent) {
  Ints counts{std::max<std::int64_t>(typical(extent), 1)};
  for (const std::int64_t count : {std::int64_t{16}, std::int64_t{128}, extent.min()}) {
    if (count >= std::max<std::int64_t>(extent.min(), 16) && count < counts.front()) counts.push_back(count);
  }
  return counts;
}

int row_unit(const Plan& plan, const RowAccess& a) {
  return a.in_place ? plan.row_slots : std::lcm(plan.row_slots, plan.vector);
}

/// The block of `b` stays in L2, and `a` streams past it. A staged block fills half of L2. One that is read in place
/// leaves as much room again for the next, which is fetched meanwhile.
Plan make_plan(const Contraction& product, const MatrixRow& row, const Target& target) {
  const RowAccess a = row_access(product);
  const Ints heights = likely_rows(product.m[0]);
  const std::int64_t m = heights.front();
  const std::int64_t n = std::max<std::int64_t>(typical(product.n[0]), 1);
  const std::int64_t k = std::max<std::int64_t>(typical(product.k[0]), 1);
  const std::int64_t stack = std::max<std::int64_t>(typical(ir::product(extents_of(product.batch))), 1);
  Plan plan{.form = Form::Blocked, .instruction = row.name, .vector = row.n};
  const int given = packed_width(product.b, product.n, product.k);
  choose_register_tile(plan, row, product.m[0].is(Op::Const) ? m : std::int64_t{kStrip}, n,
                       given % row.n == 0 && given <= row.max_n ? given / row.n : 0, !a.in_place);

  const int width = plan.vector * plan.column_slots;
  const bool in_place = columns_in_place(product, width);
  // Getting a column of b and a row of a, in multiplies by one row and one column.
  const std::int64_t column_cost = in_place ? 3 : 12;
  const std::int64_t row_cost = a.in_place ? 2 : 12;
  const std::int64_t capacity = target.l2_bytes / (in_place ? 4 : 2) / size_of(row.accumulator);
  const std::int64_t steps =
      divide_up(k * std::clamp<std::int64_t>(n, width, std::max(width, a.in_place ? 64 : 128)), capacity);
  plan.depth = in_units(divide_up(k, steps), a.piece != 0 ? a.piece : plan.vector);
  const std::int64_t most_panels = std::clamp<std::int64_t>(capacity / plan.depth / width, 1, divide_up(n, width));

  const int unit = row_unit(plan, a);
  const auto time = [&](const Plan& candidate, std::int64_t height) {
    const bool known = product.m[0].is(Op::Const);
    const std::int64_t cuts = std::max(divide_up(height, candidate.rows),
                                       known ? 1 : std::min<std::int64_t>(candidate.cuts, height / kFewestRows));
    const std::int64_t rows = known ? candidate.rows : in_units(divide_up(height, cuts), unit);
    const std::int64_t used = std::min<std::int64_t>(rows, in_units(height, plan.row_slots));
    const std::int64_t columns = candidate.columns;
    const std::int64_t blocks = stack * divide_up(height, rows) * divide_up(n, columns);
    // Half a block is the wait at the end, when one processor has been slower than the others.
    return static_cast<double>(2 * divide_up(blocks, target.processors) + (target.processors > 1 ? 1 : 0)) *
           static_cast<double>(used * columns + column_cost * columns + row_cost * used) / static_cast<double>(height);
  };
  const std::int64_t most_cuts = std::max(16 * std::int64_t{target.processors}, divide_up(m, 256));
  Plan best = plan;
  double least = 0;
  for (std::int64_t panels = 1; panels <= most_panels; ++panels) {
    plan.columns = static_cast<int>(panels * width);
    for (std::int64_t cuts = 1; cuts <= most_cuts; cuts += divide_up(cuts, 4)) {
      const std::int64_t room = target.local_bytes / 4 / size_of(row.accumulator) / plan.columns;
      if (product.m[0].is(Op::Const)) {
        if (divide_up(m, cuts) > room) continue;
        plan.rows = in_units(divide_up(m, cuts), unit);
      } else {
        plan.rows = in_units(std::min({kMostRows, room, product.m[0].max()}), unit);
        plan.cuts = static_cast<int>(cuts);
      }
      double total = 0;
      for (const std::int64_t height : heights) total += time(plan, height);
      if (least == 0 || total < least) std::tie(best, least) = std::pair(plan, total);
    }
  }
  return best;
}

Plans alternatives(const Plan& usual, const RowAccess& a, const MatrixRow& row, const Target& target) {
  const int widest = row.max_n / row.n;
  return vary(usual,
              {{&Plan::row_slots, {4, 6, 8, 12}},
               {&Plan::column_slots, {1, 2, 3, 4}},
               {&Plan::rows, {usual.rows / 4, usual.rows / 2, usual.rows * 2}},
               {&Plan::columns, {usual.columns / 4, usual.columns / 2, usual.columns * 2}},
               {&Plan::depth, {usual.depth / 4, usual.depth / 2}}},
              [&](Plan& plan) {
                plan.rows = in_units(plan.rows, row_unit(plan, a));
                plan.columns = in_units(plan.columns, std::int64_t{plan.vector} * plan.column_slots);
                plan.depth = in_units(plan.depth, a.piece != 0 ? a.piece : plan.vector);
                const int held = plan.row_slots * plan.column_slots;
                const std::int64_t elements = std::int64_t{plan.rows + plan.depth} * plan.columns;
                return held <= row.m * widest && 2 * held >= usual.row_slots * usual.column_slots &&
                       elements * size_of(row.accumulator) <= target.local_bytes / 2;
              });
}

}  // namespace

RowAccess row_access(const Contraction& product) {
  if (!is_plain_load(product.a)) return {};
  const Node& offset = product.a[0][1];
  const Node& k = product.k;
  if (stride_of(offset, k)) return {.in_place = is_near(offset, k, product.a.dtype())};
  if (!k[0].is(Op::Const)) return {};
  std::int64_t run = k[0].number();
  for (const Node& node : toposort(offset)) {
    if ((node.is(Op::FloorDiv) || node.is(Op::Mod)) && node[1].is(Op::Const) && Linear::of(node[0]).factor_of(k) != 0)
      run = std::gcd(run, node[1].number());
  }
  std::int64_t piece = std::clamp<std::int64_t>(run, 1, kChain);
  while (run % piece != 0) --piece;
  const Node term = range(kLoopRanges, index(piece));
  const Node number = range(kLoopRanges + 1, index(k[0].number() / piece));
  const bool linear =
      piece > 1 && is_near(simplify(substitute(offset, {{k, number * piece + term}})), term, product.a.dtype());
  return linear ? RowAccess{true, static_cast<int>(piece)} : RowAccess{};
}

int packed_width(const Node& operand, const Node& side, const Node& k) {
  const Node& access = operand.is(Op::Cast) ? operand[0] : operand;
  if (!is_plain_load(access)) return 0;
  const Linear offset = Linear::of(access[0][1]);
  const std::int64_t width = offset.factor_of(k);
  if (width <= 1 || width > kLongestStride) return 0;
  return offset.factor_of(side[0].max() <= width ? side : side % width) == 1 ? static_cast<int>(width) : 0;
}

bool columns_in_place(const Contraction& product, int width) {
  // Widening in the register tile's loop is repeated for each tile, so it pays for few rows only.
  const bool widens = product.b.is(Op::Cast) && product.m[0].max() <= kStrip;
  const Node& access = widens ? product.b[0] : product.b;
  if (!is_plain_load(access)) return false;
  const Node lane = range(kLoopRanges, index(width));
  const Node panel = range(kLoopRanges + 1, simplify(ceil_div(product.n[0], width)));
  const Node offset = simplify(substitute(access[0][1], {{product.n, panel * width + lane}}));
  const Node stride = stride_of(offset, lane);
  return stride && is_constant(stride, 1) && is_near(offset, product.k, access.dtype()) &&
         provable(lt(offset, access[0][0].shape()[0]));
}

int panel_width(std::int64_t columns, DType sum, const Target& target) {
  // Integers are narrower in memory than in registers, so they are widened and packed a block at a time.
  const MatrixRow* row =
      target.max_threads == 1 && is_float(sum) ? resolve_matrix(target.matrix, sum, sum, sum) : nullptr;
  if (row == nullptr) return 0;
  Plan plan;
  choose_register_tile(plan, *row, std::int64_t{7} * kStrip, std::max<std::int64_t>(columns, 1), 0, false);
  return plan.column_slots * row->n;
}

Node rows_in_block(const Node& extent, const Plan& plan, const RowAccess& a) {
  if (extent.is(Op::Const)) return index(plan.rows);
  const int unit = row_unit(plan, a);
  const Node cuts = maximum(maximum(ceil_div(extent, plan.rows), minimum(extent / kFewestRows, plan.cuts)), 1);
  return simplify(maximum(minimum(ceil_div(extent, cuts * unit), plan.rows / unit), 1) * unit);
}

int short_height(const Contraction& product, const Plan& plan) {
  const Node& rows = product.m[0];
  const auto fewest =
      static_cast<int>(std::max<std::int64_t>(divide_up(kFewestSums, plan.column_slots), plan.row_slots * 2 / 3));
  if (!rows.is(Op::Const) && rows.min() < kStrip) return fewest < plan.row_slots ? fewest : 0;
  // The last rows matter most where there are fewest, as in a batch of one.
  const auto rest = static_cast<int>(rows.min() % plan.row_slots);
  return rows.min() < 5 * std::int64_t{kStrip} && fewest < plan.row_slots && rest <= fewest ? rest : 0;
}

Plan plan_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner) {
  const Plan usual = make_plan(product, row, target);
  return planner.choose(usual, [&] { return alternatives(usual, row_access(product), row, target); });
}

}  // namespace pellucid::tile
