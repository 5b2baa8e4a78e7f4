#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/contraction.h"
#include "tile/results.h"
#include "tile/segments.h"
#include "tile/split.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What a thread of a matrix group has for sums and loaded values, beside its addresses, and beside those and a
/// piece of an epilogue. A third group leaves it fewer.
constexpr int kTileRegisters = 192;
constexpr int kTileRegistersOfThree = 120;
constexpr int kRegistersBesidePiece = 200;
/// The assembler starts on a piece as soon as it is loaded, so more pieces in flight would spill.
constexpr int kMostEarlyRegisters = 32;
/// A piece of an epilogue that takes about as long as a step of the next tile, and the steps that its loads need.
constexpr int kPieceColumns = 32;
constexpr std::int64_t kStepsToLoad = 2;
/// The steps that follow the last piece. They make a loop, into which the producer rolls those before.
constexpr int kStepsLeft = 2;

/// An epilogue that starts by rounding its sum to 16 bits, so that a tile's results can wait in half the registers.
struct Rounded {
  Node value;     ///< Of the sum, and at most of one value for each row or column.
  Node stand_in;  ///< For that value, in the group.
  Node group;
};

std::optional<Rounded> find_rounding(const Contraction& product) {
  const auto uses_sum = [&](const Node& x) { return std::ranges::count(find_all(x, Op::Symbol), product.result) != 0; };
  const auto is_matrix = [&](const Node& x) { return depends_on(x, product.m) && depends_on(x, product.n); };
  for (const Node& value : find_all(product.group, Op::Cast)) {
    if (size_of(value.dtype()) != 2 || !uses_sum(value)) continue;
    if (std::ranges::any_of(find_all(value, Op::Load), is_matrix)) break;
    const Node held = stand_in(1, value.dtype());
    if (const Node rest = substitute(product.group, {{value, held}}); !uses_sum(rest))
      return Rounded{value, held, rest};
  }
  return std::nullopt;
}

Plans alternatives(const Plans& ranked) {
  Plans plans = ranked;
  for (const Plan& base : ranked) {
    const Plans near =
        vary(base, {{&Plan::band, {2, 4, 8, 16, 32}}, {&Plan::overlap, {0}}, {&Plan::fed, {0}}}, [](Plan& plan) {
          plan.fed &= plan.overlap;
          return true;
        });
    plans.insert(plans.end(), near.begin(), near.end());
  }
  return plans;
}

/// The copy engine with strips as wide as there is room to stage, or none. Then results are stored from registers.
CopyEngine engine_for_results(const Plan& plan, const Target& target) {
  constexpr int kNarrowestStrip = 64;
  for (CopyEngine engine = target.copy_engine; engine.swizzle >= kNarrowestStrip; engine.swizzle /= 2) {
    if (plan.fed != 0 || copy_out_bytes(plan.rows, engine) <= room_beside_stages(plan, target)) return engine;
  }
  return {};
}

/// One side of the product, and where a step of it is staged.
struct Side {
  Segments segments;
  Node tile;
};

/// Blocks persist, so that a tile's first loads run under the epilogue of the tile before.
class Emitter {
 public:
  Emitter(const Shares& shares, const Plan& plan, const MatrixRow& row, const Target& target)
      : shares_(shares),
        product_(shares.product),
        plan_(plan),
        row_(row),
        target_(target),
        grid_(product_, plan),
        clusters_(simplify(minimum(grid_.units, std::max(target.processors / plan.cluster, 1)))),
        builder_({clusters_, index(plan.cluster)}),
        ring_(builder_.ring(plan.stages)),
        a_(make_side(product_.a, product_.m, plan.rows)),
        b_(make_side(product_.b, product_.n, summed_columns(plan))),
        layout_(accumulator_layout(row, plan.row_threads, plan.columns)),
        sums_(builder_.registers(row.accumulator, accumulator_layout(row, plan.row_threads, summed_columns(plan)))) {}

  Node build_in_turn() {
    builder_.share_out(grid_.units, [&](const Node& unit) {
      const Position at = grid_.locate(unit, builder_.block()[1]);
      Epilogue epilogue = make_epilogue(product_.group, at, 0);
      epilogue.load_early((plan_.row_threads > 2 ? kTileRegistersOfThree : kTileRegisters) -
                          layout_of(sums_).slot_count());
      multiply_between(index(0), steps(at), at);
      finish_sums();
      epilogue.write({{product_.result, [&](const Node& r, const Node& c) { return read(sums_, r, c); }}});
      if (plan_.fringe != 0) builder_.when(eq(at.column, 0), [&] { write_fringe(at); });
    });
    return builder_.finish(product_.name(), plan_.threads(), plan_.cluster);
  }

  /// Each tile's results are rounded and held, and written a piece at a time while the unit multiplies the next tile.
  /// The first tile and the last epilogue have code of their own: under a branch, no register of a piece would die.
  Node build_overlapped(const Rounded& rounded, const std::optional<Feed::Shape>& fed) {
    std::optional<Feed> feed;
    if (fed) feed.emplace(builder_, *fed);
    const Node held = builder_.registers(rounded.value.dtype(), layout_);
    const Results results{{rounded.stand_in, [&](const Node& r, const Node& c) { return read(held, r, c); }}};
    const Node takers = simplify(maximum(clusters_, 1));
    const Node last = simplify(maximum(ceil_div(grid_.units - builder_.block()[0], takers) - 1, 0));
    const auto position = [&](const Node& round) {
      return grid_.locate(minimum(builder_.block()[0] + round * takers, maximum(grid_.units - 1, 0)),
                          builder_.block()[1]);
    };
    const int held_registers = layout_.slot_count() / 2;

    multiply_between(index(0), steps(position(index(0))), position(index(0)));
    hold(rounded.value, held, position(index(0)));
    builder_.loop(last, [&](const Node& round) {
      const Position next = position(round + 1);
      Epilogue epilogue = make_epilogue(rounded.group, position(round), feed ? feed->columns() : kPieceColumns);
      const std::int64_t certain = std::max<std::int64_t>(steps(next).min() - kStepsLeft, 1);
      multiply(next, index(0));
      if (feed) epilogue.load_from(*feed);
      const bool loads =
          !feed && epilogue.load_early(
                       std::min(kRegistersBesidePiece - layout_.slot_count() - held_registers, kMostEarlyRegisters));
      const std::int64_t first = loads ? std::min(kStepsToLoad, certain / 2) : 0;
      std::int64_t done = 1;
      for (int piece = 0; piece < epilogue.pieces(); ++piece) {
        const std::int64_t due = 1 + first + piece * (certain - first) / epilogue.pieces();
        multiply_between(index(std::exchange(done, due)), index(due), next);
        epilogue.write_up_to(piece + 1, results);
      }
      multiply_between(index(done), steps(next), next);
      hold(rounded.value, held, next);
    });
    Epilogue epilogue = make_epilogue(rounded.group, position(last), feed ? feed->columns() : 0);
    epilogue.load_early(kTileRegisters - held_registers);
    epilogue.write(results);
    return builder_.finish(product_.name(), plan_.threads(), plan_.cluster);
  }

 private:
  using Position = TileGrid::Position;

  [[nodiscard]] Place row_of(const Position& at) const {
    return corner(product_.m, at.row, plan_.rows * plan_.cluster);
  }
  [[nodiscard]] Place column_of(const Position& at) const { return corner(product_.n, at.column, plan_.columns); }

  Side make_side(const Node& value, const Node& range, int extent) {
    const Segments segments = find_segments(value, product_.batch, range, product_.k, target_.copy_engine).value();
    const auto [rows, columns] =
        segments.transposed() ? std::pair(plan_.depth, extent) : std::pair(extent, plan_.depth);
    return {segments, swizzled_tile(builder_, row_.operand, rows, columns, target_.copy_engine, ring_)};
  }

  Epilogue make_epilogue(const Node& group, const Position& at, int piece_columns) {
    return {builder_,     group, at.batch, row_of(at), column_of(at), layout_, engine_for_results(plan_, target_),
            piece_columns};
  }

  [[nodiscard]] Node fringe_start() const { return simplify(product_.n[0] - plan_.fringe); }

  void write_fringe(const Position& at) {
    write_results(builder_, product_.group, at.batch, row_of(at), {product_.n, fringe_start()},
                  layout_.sliced(1, kFringeColumns), product_.result,
                  [&](const Node& r, const Node& c) { return read(sums_, r, c + plan_.columns); }, {});
  }

  [[nodiscard]] Node steps(const Position& at) const {
    return simplify(maximum(ceil_div(place(shares_.length, at.batch), plan_.depth), 1));
  }

  void multiply_between(const Node& first, const Node& end, const Position& at) {
    builder_.loop(end - first, [&](const Node& step) { multiply(at, simplify(step + first)); });
  }

  void multiply(const Position& at, const Node& step) {
    const Node k_start = place(shares_.first, at.batch) + step * plan_.depth;
    Nodes copies{a_.segments.copy_in(a_.tile, at.batch, at.row, k_start, std::int64_t{1})};
    const auto copy_b = [&](const Node& column, const Argument& how) {
      copies.push_back(b_.segments.copy_in(b_.tile, at.batch, column, k_start, how));
    };
    if (plan_.fringe == 0) {
      copy_b(at.column, std::int64_t{plan_.cluster});
    } else {
      copy_b(at.column, Ints{plan_.cluster, 0, plan_.columns});
      // Tiles that do not store the fringe take zeros from past its end, or all blocks would read the same few lines.
      copy_b(simplify(fringe_start() + minimum(at.column, kFringeColumns)),
             Ints{plan_.cluster, plan_.columns, kFringeColumns});
    }
    builder_.emit(Op::Produce, {ring_, statement(Op::Block, copies)});
    builder_.emit(Op::Consume, {ring_});
    builder_.emit(Op::Mma, {sums_, a_.tile, b_.tile, simplify(lt(0, step))},
                  MmaInfo{row_.name, plan_.rows, summed_columns(plan_), plan_.depth, a_.segments.transposed(),
                          b_.segments.transposed()});
    // One product stays in flight, so it is the stage before that has been read.
    builder_.emit(Op::MmaWait, {}, std::int64_t{1});
    builder_.when(lt(0, step), [&] { builder_.emit(Op::Release, {ring_}); });
  }

  void finish_sums() {
    builder_.emit(Op::MmaWait, {sums_}, std::int64_t{0});
    builder_.emit(Op::Release, {ring_});
  }

  /// One value for each column, such as a bias, is loaded under the last product, while `held` has room for it.
  void hold(const Node& value, const Node& held, const Position& at) {
    const auto placed = [&](const Node& x, const Node& r, const Node& c, const NodeMap<Node>& values) {
      return place(x, at.batch + Places{row_of(at).moved(r), column_of(at).moved(c)}, values);
    };
    const Nodes loads = find_all(value, Op::Load);
    const auto bias = std::ranges::find_if(loads, [&](const Node& access) {
      return access.size() == 1 && !reads_memory(access[0]) && is_contiguous(access, product_.n) &&
             size_of(access.dtype()) >= 2 && size_of(access.dtype()) <= 4;
    });
    Node biases;
    if (bias != loads.end()) {
      biases = builder_.tabulate(bias->dtype(), layout_.reduced(0),
                                 [&](const Node& r, const Node& c) { return placed(*bias, r, c, {}); });
    }
    finish_sums();
    builder_.assign(held, [&](const Node& r, const Node& c) {
      NodeMap<Node> values{{product_.result, read(sums_, r, c)}};
      if (biases) values.emplace(*bias, read(biases, 0, c));
      return placed(value, r, c, values);
    });
  }

  const Shares& shares_;
  const Contraction& product_;
  const Plan& plan_;
  const MatrixRow& row_;
  const Target& target_;
  TileGrid grid_;
  Node clusters_;
  Builder builder_;
  Node ring_;
  Side a_;
  Side b_;
  Layout layout_;
  Node sums_;
};

}  // namespace

Tiled contract_resident(const Contraction& product, const MatrixRow& row, const Target& target,
                        const Planner& planner) {
  const Shares shares = shares_of(product);
  const std::optional<Rounded> rounded = find_rounding(shares.product);
  const Contraction& whole = shares.product;
  const Segments a = find_segments(whole.a, whole.batch, whole.m, whole.k, target.copy_engine).value();
  const Segments b = find_segments(whole.b, whole.batch, whole.n, whole.k, target.copy_engine).value();
  ProductSize size = typical_size(product);
  // A fringe is a panel of its own.
  size.joined = b.transposed() && !b.along_sum && b.starts.size() > 1 && size.n - b.starts.back() <= kFringeColumns;
  Plans plans = plans_for_groups(size, row, target);
  std::erase_if(plans, [&](const Plan& plan) { return !a.suit(plan.rows) || !b.suit(plan.columns); });
  const auto feed_for = [&](const Plan& plan) {
    return Feed::fit(whole, rounded->group, plan.rows, std::gcd(kPieceColumns, plan.columns),
                     room_beside_stages(plan, target), target.copy_engine);
  };
  for (Plan& plan : plans) {
    plan.overlap = rounded && can_overlap(plan) && size.tiles(plan) > target.processors ? 1 : 0;
    plan.fed = plan.overlap != 0 && feed_for(plan) ? 1 : 0;
  }
  const Plan plan = planner.choose(plans.front(), [&] { return alternatives(plans); });
  Emitter emitter(shares, plan, row, target);
  return {.grid = rounded && plan.overlap != 0
                      ? emitter.build_overlapped(*rounded, plan.fed != 0 ? feed_for(plan) : std::nullopt)
                      : emitter.build_in_turn(),
          .plan = plan};
}

}  // namespace pellucid::tile
