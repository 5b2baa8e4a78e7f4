#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/contraction.h"
#include "tile/results.h"
#include "tile/split.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What a thread of a matrix group has for sums and loaded values, beside its addresses.
constexpr int kTileRegisters = 192;

Plans alternatives(const ProductSize& size, const MatrixRow& row, const Target& target) {
  Plans plans = plans_for_groups(size, row, target);
  for (const Plan& base : Plans(plans)) {
    const Plans near = vary(base, {{&Plan::band, {2, 4, 8, 16, 32}}}, [](Plan&) { return true; });
    plans.insert(plans.end(), near.begin(), near.end());
  }
  return plans;
}

/// One side of the product, and where a step of it is staged.
struct Side {
  StridedView view;
  Node tile;
};

class Emitter {
 public:
  Emitter(const Shares& shares, const Plan& plan, const MatrixRow& row, const Target& target)
      : shares_(shares),
        product_(shares.product),
        plan_(plan),
        row_(row),
        target_(target),
        tile_rows_(simplify(ceil_div(product_.m[0], plan.rows * plan.cluster))),
        tile_columns_(simplify(ceil_div(product_.n[0], plan.columns))),
        units_(simplify(ir::product(extents_of(product_.batch)) * tile_rows_ * tile_columns_)),
        clusters_(simplify(minimum(units_, std::max(target.processors / plan.cluster, 1)))),
        builder_({clusters_, index(plan.cluster)}),
        ring_(builder_.ring(plan.stages)),
        a_(make_side(product_.a, product_.m, plan.rows)),
        b_(make_side(product_.b, product_.n, plan.columns)) {}

  Node build() {
    const Node accumulator =
        builder_.registers(row_.accumulator, accumulator_layout(row_, plan_.row_threads, plan_.columns));
    // Blocks persist, so that one tile's loads run under the epilogue of the tile before.
    builder_.share_out(units_, [&](const Node& unit) {
      locate(unit);
      Epilogue epilogue(builder_, product_.group, batch_, corner(product_.m, row_start_, plan_.rows * plan_.cluster),
                        corner(product_.n, column_start_, plan_.columns), layout_of(accumulator), target_.copy_engine);
      epilogue.load_early(kTileRegisters - layout_of(accumulator).slot_count());
      builder_.loop(maximum(ceil_div(place(shares_.length, batch_), plan_.depth), 1), [&](const Node& step) {
        const Node k_start = place(shares_.first, batch_) + step * plan_.depth;
        const Node fill = builder_.capture([&] {
          stage(a_, row_start_, k_start, 1);
          stage(b_, column_start_, k_start, plan_.cluster);
        });
        builder_.emit(Op::Produce, {ring_, fill});
        builder_.emit(Op::Consume, {ring_});
        multiply(accumulator, step);
      });
      builder_.emit(Op::MmaWait, {accumulator}, std::int64_t{0});
      builder_.emit(Op::Release, {ring_});
      epilogue.write({{product_.result, [&](const Node& r, const Node& c) { return read(accumulator, r, c); }}});
    });
    return builder_.finish(product_.name(), plan_.threads(), plan_.cluster);
  }

 private:
  static Place corner(const Node& range, const Node& start, int size) {
    return {range, start, known_divisor(range[0]) % size == 0 ? Edge::Inside : Edge::Gated};
  }

  Side make_side(const Node& value, const Node& range, int extent) {
    const StridedView view = find_view(value, product_.batch, range, product_.k, target_.copy_engine).value();
    const auto [rows, columns] = view.transposed ? std::pair(plan_.depth, extent) : std::pair(extent, plan_.depth);
    return {view, swizzled_tile(builder_, row_.operand, rows, columns, target_.copy_engine, ring_)};
  }

  /// Finds a unit's place: each matrix is walked in bands of tile rows, and each band column by column.
  void locate(const Node& unit) {
    const Node rows = maximum(tile_rows_, 1);
    const Node columns = maximum(tile_columns_, 1);
    Nodes extents = extents_of(product_.batch);
    extents.push_back(rows * columns);
    const Nodes at = unflatten(unit, extents);
    batch_ = inside(product_.batch, at);
    const Node first = at.back() / (columns * plan_.band) * plan_.band;
    const Node within = at.back() % (columns * plan_.band);
    const Node height = Span(tile_rows_, plan_.band, first / plan_.band).length;
    // The last step only tells the simplifier what is true already.
    const auto bounded = [](const Node& x, const Node& extent) { return minimum(x, extent - 1); };
    row_start_ = simplify((bounded(first + within % height, rows) * plan_.cluster + builder_.block()[1]) * plan_.rows);
    column_start_ = simplify(bounded(within / height, columns) * plan_.columns);
  }

  void stage(const Side& side, const Node& start, const Node& k_start, int sharers) {
    builder_.emit(Op::CopyIn, {side.tile, side.view.view, side.view.origin(batch_, start, k_start)},
                  std::int64_t{sharers});
  }

  void multiply(const Node& accumulator, const Node& step) {
    builder_.emit(Op::Mma, {accumulator, a_.tile, b_.tile, lt(0, step)},
                  MmaInfo{row_.name, plan_.rows, plan_.columns, plan_.depth, a_.view.transposed, b_.view.transposed});
    // One product stays in flight, so it is the stage before that has been read.
    builder_.emit(Op::MmaWait, {}, std::int64_t{1});
    builder_.when(lt(0, step), [&] { builder_.emit(Op::Release, {ring_}); });
  }

  const Shares& shares_;
  const Contraction& product_;
  const Plan& plan_;
  const MatrixRow& row_;
  const Target& target_;
  Node tile_rows_;  ///< Of a cluster's tiles, which lie one above the other and share their columns of `b`.
  Node tile_columns_;
  Node units_;
  Node clusters_;
  Builder builder_;
  Node ring_;
  Side a_;
  Side b_;
  Places batch_;
  Node row_start_;
  Node column_start_;
};

}  // namespace

Tiled contract_resident(const Contraction& product, const MatrixRow& row, const Target& target,
                        const Planner& planner) {
  const ProductSize size = typical_size(product);
  const Plan plan =
      planner.choose(plans_for_groups(size, row, target).front(), [&] { return alternatives(size, row, target); });
  const Shares shares = shares_of(product);
  return {.grid = Emitter(shares, plan, row, target).build(), .plan = plan};
}

}  // namespace pellucid::tile
