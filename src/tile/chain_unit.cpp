#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/chain_weights.h"
#include "tile/unit_walk.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// An operand as the copy engine sees it. Equal views share their tile.
struct Source {
  StridedView view;
  int columns = 0;
  Node tile;
};

class Sources {
 public:
  /// The place of an operand in the list, or nothing if the matrix unit cannot be fed from it.
  std::optional<std::size_t> add(const Node& operand, const Nodes& batch, const Node& row, const Node& column,
                                 DType dtype, const CopyEngine& engine) {
    const std::optional<StridedView> view = find_view(operand, batch, row, column, engine);
    if (!view || view->transposed || view->view.dtype() != dtype) return std::nullopt;
    const auto same = std::ranges::find_if(
        list, [&](const Source& other) { return other.view.view == view->view && other.view.batch == view->batch; });
    if (same != list.end()) return same - list.begin();
    list.push_back({*view, padded(column, engine.swizzle / size_of(dtype))});
    return list.size() - 1;
  }

  [[nodiscard]] std::int64_t row_bytes() const {
    std::int64_t bytes = 0;
    for (const Source& source : list) bytes += std::int64_t{source.columns} * size_of(source.view.view.dtype());
    return bytes;
  }

  std::vector<Source> list;
};

struct Operands {
  Sources owned;
  Sources streamed;
  std::vector<std::pair<std::size_t, std::size_t>> dots;
  std::vector<std::size_t> mixes;
  /// What the weights load for a row alone, and for a position alone where the copy engine can bring that.
  Nodes of_rows;
  std::vector<std::pair<Node, Source>> of_positions;
};

std::optional<Operands> find_operands(const Chain& chain, DType dtype, const CopyEngine& engine) {
  Operands found;
  for (const Chain::Dot& dot : chain.dots) {
    const auto a = found.owned.add(dot.owned, chain.batch, chain.row, dot.range, dtype, engine);
    const auto b = found.streamed.add(dot.streamed, chain.batch, chain.position, dot.range, dtype, engine);
    if (!a || !b) return std::nullopt;
    found.dots.emplace_back(*a, *b);
  }
  for (const Chain::Mix& mix : chain.mixes) {
    const auto value = found.streamed.add(mix.value, chain.batch, chain.position, chain.width, dtype, engine);
    if (!value) return std::nullopt;
    found.mixes.push_back(*value);
  }
  const SideLoads sides = side_loads(chain);
  found.of_rows = sides.of_rows;
  for (const Node& access : sides.of_positions) {
    const auto view = find_view(access, chain.batch, range(kSpareRanges, index(1)), chain.position, engine);
    if (view && !view->transposed) found.of_positions.emplace_back(access, Source{*view});
  }
  return found;
}

/// What a thread has for the tiles of running products, beside its addresses and the weights in progress.
int sum_registers(const Plan& plan) { return plan.row_threads > 2 ? 128 : 192; }

Plan make_plan(const Chain& chain, const Operands& operands, const MatrixRow& row, const Target& target,
               const Planner& planner) {
  Plan plan{.form = Form::MatrixUnit,
            .instruction = row.name,
            .columns = operands.streamed.list[operands.mixes.front()].columns,
            .depth = chain.position[0].max() <= 64 ? 64 : 128,
            .row_threads = chain.row[0].max() <= row.m ? 1 : 2,
            .column_threads = row.threads};
  const auto sums = [&](const Plan& other) {
    return (std::ssize(chain.mixes) * other.columns + std::ssize(chain.dots) * other.depth) * row.m / row.threads;
  };
  const auto settle = [&](Plan& other) {
    other.rows = other.row_threads * row.m;
    const std::int64_t lines = std::ssize(operands.of_positions);
    const std::int64_t room = target.local_bytes - copy_out_bytes(other.rows, target.copy_engine) - 1024 -
                              other.row_slots * other.rows * operands.owned.row_bytes();
    const std::int64_t stages = room / (other.depth * (operands.streamed.row_bytes() + 4 * lines));
    other.stages = static_cast<int>(std::clamp<std::int64_t>(stages, 1, 4));
    return stages >= 2 && sums(other) <= sum_registers(other);
  };
  // The next tile's own operands are loaded early, in a second slot, where there is room.
  plan.row_slots = operands.owned.row_bytes() <= 256 ? 2 : 1;
  if (!settle(plan)) plan.depth = 64;
  if (!settle(plan)) plan.row_threads = 1;
  settle(plan);
  if (depends_on(tuple({chain.first, chain.limit}), chain.row))
    plan.band = RowWalk::band(chain.batch, chain.row, plan.rows, target.processors);
  return planner.choose(plan, [&] {
    return vary(
        plan,
        {{&Plan::row_threads, {1, 2, 3}}, {&Plan::depth, {64, 128}}, {&Plan::row_slots, {1, 2}}, {&Plan::band, {1, 2}}},
        settle);
  });
}

/// A block owns some rows and streams the positions past them. Its groups take turns at the matrix unit, so that one
/// computes its weights while the products of another run. A turn takes the mixes of one step and the dots of the next.
class Emitter {
 public:
  Emitter(const Chain& chain, Operands operands, const Plan& plan, const MatrixRow& row, const Target& target)
      : chain_(chain),
        operands_(std::move(operands)),
        plan_(plan),
        row_(row),
        engine_(target.copy_engine),
        walk_(chain.batch, chain.row, plan, target.processors),
        builder_(walk_.grid()),
        owned_ring_(builder_.ring(plan.row_slots)),
        ring_(builder_.ring(plan.stages)),
        square_(accumulator_layout(row, plan.row_threads, plan.depth)) {
    for (Source& source : operands_.owned.list)
      source.tile = swizzled_tile(builder_, row.operand, plan.rows, source.columns, engine_, owned_ring_);
    for (Source& source : operands_.streamed.list)
      source.tile = swizzled_tile(builder_, row.operand, plan.depth, source.columns, engine_, ring_);
    for (auto& [access, source] : operands_.of_positions)
      source.tile = builder_.shared(access.dtype(), 1, plan.depth, row_major(1, plan.depth), ring_);
    while (dots_.size() < chain.dots.size()) dots_.push_back(builder_.registers(row.accumulator, square_));
    while (weights_.size() < chain.mixes.size()) {
      weights_.push_back(builder_.registers(row.operand, square_));
      outputs_.push_back(builder_.registers(row.accumulator, accumulator_layout(row, plan.row_threads, plan.columns)));
    }
  }

  Node build() {
    walk_.run(builder_, [&](const Places& batch, const Node& first_row) {
      batch_ = batch;
      first_row_ = first_row;
      sweep();
    });
    return builder_.finish(chain_.name(), plan_.threads());
  }

 private:
  void sweep() {
    builder_.emit(Op::Produce, {owned_ring_, builder_.capture([&] { copy_all(operands_.owned, first_row_); })});
    for (const Node& output : outputs_) builder_.fill(output, constant(row_.accumulator, 0));
    known_ = hold_rows(builder_, chain_, operands_.of_rows, square_, batch_, first_row_);
    for (std::size_t i = 0; i < dots_.size(); ++i) known_.emplace_back(chain_.dots[i].result, reader_of(dots_[i]));
    for (const auto& [access, source] : operands_.of_positions)
      known_.emplace_back(access,
                          [line = source.tile](const Node& /*row*/, const Node& c) { return read(line, 0, c); });
    builder_.emit(Op::Consume, {owned_ring_});
    const auto [first, limit] = chain_.seen_by_any(batch_, first_row_, plan_.rows);
    const Node skipped = simplify(first / plan_.depth);
    const auto start_of = [&](const Node& step) { return simplify((skipped + step) * plan_.depth); };
    produce(start_of(index(0)));
    builder_.emit(Op::Consume, {ring_});
    in_turn([&] { start_dots(); });
    find_weights(start_of(index(0)));
    builder_.loop(maximum(ceil_div(limit, plan_.depth) - skipped - 1, 0), [&](const Node& before) {
      produce(start_of(before + 1));
      in_turn([&] {
        start_mixes();
        builder_.emit(Op::Consume, {ring_});
        if (!has_room_for_both()) finish_mixes(0);
        start_dots();
      });
      if (has_room_for_both()) finish_mixes(std::ssize(dots_));
      builder_.emit(Op::Release, {ring_});
      find_weights(start_of(before + 1));
    });
    in_turn([&] { start_mixes(); });
    finish_mixes(0);
    builder_.emit(Op::Release, {ring_});
    builder_.emit(Op::Release, {owned_ring_});

    Results results;
    for (std::size_t i = 0; i < outputs_.size(); ++i)
      results.emplace_back(chain_.mixes[i].result, reader_of(outputs_[i]));
    Epilogue(builder_, chain_.group, batch_, {chain_.row, first_row_}, {chain_.width, index(0)},
             layout_of(outputs_.front()), engine_)
        .write(results);
  }

  void copy(const Source& source, const Node& row, const Node& column) {
    builder_.emit(Op::CopyIn, {source.tile, source.view.view, source.view.origin(batch_, row, column)},
                  std::int64_t{1});
  }

  void copy_all(const Sources& sources, const Node& row) {
    for (const Source& source : sources.list) copy(source, row, index(0));
  }

  void in_turn(const Builder::Body& body) { builder_.emit(Op::Turn, {builder_.capture(body)}); }

  void produce(const Node& start) {
    builder_.emit(Op::Produce, {ring_, builder_.capture([&] {
                                  copy_all(operands_.streamed, start);
                                  for (const auto& [access, source] : operands_.of_positions)
                                    copy(source, index(0), start);
                                })});
  }

  /// Whether the dots have room beside the weights of the step before. Then they keep the unit busy while a group
  /// learns that its mixes are done. The assembler frees no register before a wait for all products, so it is all or
  /// none.
  [[nodiscard]] bool has_room_for_both() const {
    const int mix = layout_of(outputs_.front()).slot_count() + square_.slot_count() / 2;
    return std::ssize(outputs_) * mix + std::ssize(dots_) * square_.slot_count() <= sum_registers(plan_);
  }

  void start_dots() {
    for (std::size_t i = 0; i < dots_.size(); ++i) {
      const Source& a = operands_.owned.list[operands_.dots[i].first];
      const Source& b = operands_.streamed.list[operands_.dots[i].second];
      builder_.emit(Op::Mma, {dots_[i], a.tile, b.tile, boolean(false)},
                    MmaInfo{row_.name, plan_.rows, plan_.depth, a.columns});
    }
  }

  void find_weights(const Node& start) {
    builder_.emit(Op::MmaWait, dots_, std::int64_t{0});
    weigh(builder_, chain_, weights_, known_, batch_, first_row_, start);
  }

  void start_mixes() {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      builder_.emit(Op::Mma,
                    {outputs_[i], weights_[i], operands_.streamed.list[operands_.mixes[i]].tile, boolean(true)},
                    MmaInfo{row_.name, plan_.rows, plan_.columns, plan_.depth, false, true});
    }
  }

  void finish_mixes(std::int64_t running_dots) {
    Nodes busy = outputs_;
    busy.insert(busy.end(), weights_.begin(), weights_.end());
    builder_.emit(Op::MmaWait, busy, running_dots);
  }

  const Chain& chain_;
  Operands operands_;
  const Plan& plan_;
  const MatrixRow& row_;
  const CopyEngine& engine_;
  RowWalk walk_;
  Builder builder_;
  Node owned_ring_;
  Node ring_;
  Layout square_;
  Nodes dots_;
  Nodes weights_;
  Nodes outputs_;
  Results known_;
  Places batch_;
  Node first_row_;
};

}  // namespace

std::optional<Tiled> chain_on_unit(const Chain& chain, const MatrixRow& row, const Target& target,
                                   const Planner& planner) {
  std::optional<Operands> operands = find_operands(chain, row.operand, target.copy_engine);
  if (!operands) return std::nullopt;
  const Plan plan = make_plan(chain, *operands, row, target, planner);
  return Tiled{.grid = Emitter(chain, *std::move(operands), plan, row, target).build(), .plan = plan};
}

}  // namespace pellucid::tile
