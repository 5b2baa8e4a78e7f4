#include <algorithm>
#include <array>

#include "layout/gathered.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/target/tables.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/contraction.h"
#include "tile/results.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A block's tile, and the grid of subgroups that share it.
struct Split {
  int rows;
  int columns;
  int row_subgroups;
  int column_subgroups;
};

constexpr auto kSplits = std::to_array<Split>({{128, 256, 2, 4},
                                               {256, 128, 4, 2},
                                               {128, 128, 2, 2},
                                               {128, 128, 2, 4},
                                               {64, 128, 2, 2},
                                               {128, 64, 2, 2},
                                               {64, 64, 2, 2},
                                               {32, 64, 2, 2},
                                               {32, 32, 2, 2},
                                               {16, 64, 1, 4},
                                               {16, 16, 1, 1}});

/// The most accumulator fragments of a subgroup. Every product of a step is an instruction of the unrolled loop.
constexpr int kMostFragments = 32;

class Chooser {
 public:
  Chooser(const Contraction& product, const MatrixRow& row, const Target& target)
      : product_(product),
        row_(row),
        target_(target),
        a_(product.a, product.m, product.k, target),
        b_(product.b, product.n, product.k, target),
        copied_(target.async_copies && a_.is_plain() && b_.is_plain()) {}

  /// Every plan that fits, best first.
  [[nodiscard]] Plans plans() const {
    Plans plans;
    for (const Split& split : kSplits) {
      for (int depth = 4 * row_.k; depth >= row_.k; depth /= 2) {
        for (const auto& [stages, ahead] : {std::pair(4, 0), {3, 0}, {2, 0}, {1, 1}, {1, 0}}) {
          const Plan plan{.form = Form::Resident,
                          .instruction = row_.name,
                          .rows = split.rows,
                          .columns = split.columns,
                          .depth = depth,
                          .row_threads = split.row_subgroups,
                          .column_threads = split.column_subgroups * row_.threads,
                          .row_slots = split.rows / split.row_subgroups / row_.m,
                          .column_slots = split.columns / split.column_subgroups / row_.n,
                          .stages = stages,
                          .ahead = ahead,
                          .band = 8};
          if (fits(plan)) plans.push_back(plan);
        }
      }
    }
    return ranked(plans, [&](const Plan& plan) { return cost(plan); });
  }

 private:
  [[nodiscard]] bool fits(const Plan& plan) const {
    const int threads = plan.threads();
    const int subgroups = threads / row_.threads;
    const bool whole = plan.row_slots * plan.column_slots * subgroups * row_.m * row_.n == plan.rows * plan.columns &&
                       plan.depth % row_.k == 0 && row_.m * row_.n % row_.threads == 0 &&
                       std::min(plan.rows, plan.columns) * plan.depth % threads == 0;
    const int sums = plan.rows * plan.columns / threads;
    // Without background copies the next step waits in registers, an element in each unless it comes in vectors.
    const auto waiting = [&](const StagedOperand& operand, int extent) {
      if (plan.stages + plan.ahead == 1 || (target_.async_copies && operand.is_plain())) return 0;
      return extent * plan.depth / threads * (operand.is_plain() ? size_of(row_.operand) : 8) / 4;
    };
    return whole && threads <= target_.max_threads && plan.row_slots * plan.column_slots <= kMostFragments &&
           (copied_ || plan.stages <= 2) && (plan.ahead == 0 || !target_.async_copies) &&
           2 * sums <= target_.registers + 1 &&
           sums + waiting(a_, plan.rows) + waiting(b_, plan.columns) <= target_.registers * 2 / 3 &&
           shared_bytes(plan) <= target_.local_bytes;
  }

  [[nodiscard]] int shared_bytes(const Plan& plan) const {
    const int unpacking = row_.opaque ? plan.threads() / row_.threads * row_.m * row_.n * size_of(row_.accumulator) : 0;
    return unpacking + plan.stages * (a_.bytes(plan.rows, plan.depth) + b_.bytes(plan.columns, plan.depth));
  }

  /// The time of the busiest processor, in products of two elements.
  [[nodiscard]] double cost(const Plan& plan) const {
    constexpr double kCopy = 32;     // Of an element, from L2 to shared memory.
    constexpr double kFragment = 8;  // Of an element, from there to a subgroup.
    constexpr double kBarrier = 65536;
    constexpr double kResult = 64;
    const double area = plan.rows * plan.columns;
    const int column_subgroups = plan.column_threads / row_.threads;
    const double loads = kCopy * (plan.rows + plan.columns) +
                         kFragment * (plan.rows * column_subgroups + plan.columns * plan.row_threads);
    const std::int64_t tiles = typical(product(extents_of(product_.batch))) *
                               divide_up(typical(product_.m[0]), plan.rows) *
                               divide_up(typical(product_.n[0]), plan.columns);
    const auto steps = static_cast<double>(divide_up(typical(product_.k[0]), plan.depth));
    const std::int64_t blocks = divide_up(tiles, target_.processors);
    double step = plan.depth * (area + loads) + kBarrier;
    if (target_.async_copies) {
      // A step's last products run during the next barrier, and a large tile has enough of them to hide it.
      if (copied_ && plan.depth > row_.k) step -= std::min(kBarrier, 2 * area);
      step *= plan.stages == 1 ? 1.5 : (plan.stages == 2 && copied_ ? 1.15 : 1);
    } else {
      // Only other blocks on the same processor hide the wait for a step's loads.
      constexpr double kWait = 8e5;
      constexpr int kOtherRegisters = 96;
      const int resident =
          resident_blocks(plan.rows * plan.columns + kOtherRegisters * plan.threads(), shared_bytes(plan), target_);
      const double alone = step + (plan.stages + plan.ahead == 1 ? 2 : 1) * kWait;
      step = std::max(step, alone / static_cast<double>(std::clamp<std::int64_t>(blocks, 1, resident))) +
             plan.ahead * kBarrier;
    }
    return (plan.depth * loads + step * steps + kResult * area) * static_cast<double>(blocks);
  }

  const Contraction& product_;
  const MatrixRow& row_;
  const Target& target_;
  StagedOperand a_;
  StagedOperand b_;
  bool copied_;  ///< Both operands reach shared memory in the background.
};

/// Pairs of narrow results would fill only parts of memory's sectors, so threads first gather vectors of eight.
Layout results_layout(const Contraction& product, const Layout& sums, const MatrixRow& row) {
  const auto gains = [&](const Node& output) {
    return size_of(output[1].dtype()) < 4 && is_contiguous(output, product.n);
  };
  const bool gathers = !row.opaque && size_of(row.accumulator) == 4 && known_divisor(product.n[0]) % 8 == 0 &&
                       std::ranges::any_of(product.group.sources(), gains);
  return gathers ? gathered(sums).value_or(sums) : sums;
}

Node emit(const Contraction& product, const Plan& plan, const MatrixRow& row, const Target& target) {
  const TileGrid tiles(product, plan);
  Builder builder({tiles.units});
  const TileGrid::Position at = tiles.locate(builder.block()[0], index(0));

  const StagedOperand a(product.a, product.m, product.k, target);
  const StagedOperand b(product.b, product.n, product.k, target);
  const Node ring = builder.ring(plan.stages + plan.ahead);
  const Node a_tile = a.make_tile(builder, plan.rows, plan.depth, plan.ahead == 0 ? ring : Node());
  const Node b_tile = b.make_tile(builder, plan.columns, plan.depth, plan.ahead == 0 ? ring : Node());
  const Layout layout =
      subgroups_layout(row, plan.rows, plan.columns, plan.row_threads, plan.column_threads / row.threads);
  const Node sums = builder.registers(row.accumulator, results_layout(product, layout, row));
  Node accumulator = row.opaque ? builder.fragments(row.accumulator, layout) : sums;
  if (layout_of(sums) != layout) accumulator = builder.registers(row.accumulator, layout);

  builder.fill(accumulator, constant(row.accumulator, 0));
  builder.loop(ceil_div(product.k[0], plan.depth), [&](const Node& step) {
    builder.emit(Op::Produce, {ring, builder.capture([&] {
                                 a.fill(builder, a_tile, plan.threads(), at.batch, at.row, step * plan.depth);
                                 b.fill(builder, b_tile, plan.threads(), at.batch, at.column, step * plan.depth);
                               })});
    builder.emit(Op::Consume, {ring});
    builder.emit(Op::Mma, {accumulator, a_tile, b_tile, boolean(true)},
                 MmaInfo{row.name, plan.rows, plan.columns, plan.depth, a.transposed(), b.transposed()});
    builder.emit(Op::Release, {ring});
  });
  if (sums != accumulator) builder.emit(Op::Unpack, {sums, accumulator});
  write_results(builder, product.group, at.batch, corner(product.m, at.row, plan.rows),
                corner(product.n, at.column, plan.columns), layout_of(sums), product.result,
                [&](const Node& r, const Node& c) { return cast(read(sums, r, c), product.result.dtype()); }, {});
  return builder.finish(product.name(), plan.threads());
}

}  // namespace

std::optional<Tiled> contract_on_subgroups(const Contraction& product, const MatrixRow& row, const Target& target,
                                           const Planner& planner) {
  const Plans plans = Chooser(product, row, target).plans();
  if (plans.empty()) return std::nullopt;
  const Plan plan = planner.choose(plans.front(), [&] { return Plans(plans); });
  return Tiled{.grid = emit(product, plan, row, target), .plan = plan};
}

}  // namespace pellucid::tile
