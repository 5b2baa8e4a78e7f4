#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/results.h"
#include "tile/running_softmax.h"
#include "tile/unit_walk.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// Q, K or V as the copy engine sees it, and the ring of tiles that it passes through.
struct Stream {
  StridedView view;
  Node ring;
  Node tile;
};

/// The next tile's queries are loaded early where they take little room.
int query_stages(int depth) { return depth <= 64 ? 2 : 1; }

Plan make_plan(const Attention& attention, const MatrixRow& row, const Target& target, const Planner& planner) {
  const int panel = target.copy_engine.swizzle / size_of(row.operand);
  const int depth = padded(attention.depth, panel);
  const int width = padded(attention.width, panel);
  int groups = attention.query[0].max() <= row.m ? 1 : 2;
  // With small heads softmax takes as long as the products, and a third group hides more of it. Its taller tiles
  // waste more on the diagonal, which only long sequences make up for.
  if (std::max(depth, width) <= panel && typical(attention.query[0]) >= 4096) groups = 3;
  Plan plan{.form = Form::MatrixUnit,
            .instruction = row.name,
            .rows = groups * row.m,
            .columns = width,
            .depth = std::max(depth, width) > 128 || attention.key[0].max() <= 64 ? 64 : 128,
            .row_threads = groups,
            .column_threads = row.threads};
  if (depends_on(attention.key_limit, attention.query))
    plan.band = RowWalk::band(attention.batch, attention.query, plan.rows, target.processors);
  const auto settle = [&](Plan& other) {
    other.rows = other.row_threads * row.m;
    const std::int64_t room = target.local_bytes - copy_out_bytes(other.rows, target.copy_engine) - 1024 -
                              std::int64_t{query_stages(depth)} * other.rows * depth * size_of(row.operand);
    const std::int64_t stages = room / (std::int64_t{other.depth} * (depth + width) * size_of(row.operand));
    other.stages = static_cast<int>(std::clamp<std::int64_t>(stages, 1, 4));
    return stages >= 2;
  };
  settle(plan);
  return planner.choose(plan, [&] {
    return vary(plan, {{&Plan::row_threads, {1, 2, 3}}, {&Plan::depth, {64, 128}}, {&Plan::band, {1, 2}}}, settle);
  });
}

/// A block owns some queries and streams the keys past them. Each step's softmax runs under the product of the step
/// before with V, and keys run backwards, so that the steps that need a mask come first.
class Emitter {
 public:
  Emitter(const Attention& attention, const Plan& plan, const MatrixRow& row, const Target& target,
          const std::array<StridedView, 3>& views)
      : attention_(attention),
        plan_(plan),
        row_(row),
        engine_(target.copy_engine),
        walk_(attention.batch, attention.query, plan, target.processors),
        builder_(walk_.grid()),
        depth_(padded(attention.depth, engine_.swizzle / size_of(row.operand))),
        q_(make_stream(views[0], plan.rows, depth_, query_stages(depth_))),
        k_(make_stream(views[1], plan.depth, depth_, plan.stages)),
        v_(make_stream(views[2], plan.depth, plan.columns, plan.stages)),
        scores_(builder_.registers(row.accumulator, accumulator_layout(row, plan.row_threads, plan.depth))),
        weights_(builder_.registers(row.operand, layout_of(scores_))),
        output_(builder_.registers(row.accumulator, accumulator_layout(row, plan.row_threads, plan.columns))),
        softmax_(builder_, attention, scores_) {}

  Node build() {
    walk_.run(builder_, [&](const Places& batch, const Node& first_query) {
      batch_ = batch;
      first_query_ = first_query;
      attend();
    });
    return builder_.finish(attention_.name(), plan_.threads());
  }

 private:
  void attend() {
    const Node steps =
        simplify(maximum(ceil_div(attention_.limit_at(batch_, first_query_ + (plan_.rows - 1)), plan_.depth), 1));
    const auto first_key = [&](const Node& step) { return simplify((steps - 1 - step) * plan_.depth); };
    builder_.fill(output_, constant(row_.accumulator, 0));
    softmax_.start(batch_, first_query_);

    produce(k_, first_key(index(0)));
    produce(q_, first_query_);
    builder_.emit(Op::Consume, {q_.ring});
    start_scores();
    finish(scores_, k_, 0);
    softmax_.step(first_key(index(0)));
    narrow();
    builder_.loop(steps - 1, [&](const Node& before) {
      produce(k_, first_key(before + 1));
      produce(v_, first_key(before));
      builder_.emit(Op::Turn, {builder_.capture([&] {
                      start_scores();
                      start_output();
                    })});
      finish(scores_, k_, 1);
      softmax_.step(first_key(before + 1));
      finish(output_, v_, 0);
      narrow();
      builder_.assign(output_, [&](const Node& r, const Node& c) { return softmax_.rescaled(output_, r, c); });
    });
    builder_.emit(Op::Release, {q_.ring});
    produce(v_, index(0));
    start_output();
    softmax_.finish();
    finish(output_, v_, 0);
    write_results(
        builder_, attention_.group, batch_, {attention_.query, first_query_}, {attention_.width, index(0)},
        layout_of(output_), attention_.result,
        [&](const Node& r, const Node& c) { return softmax_.rescaled(output_, r, c); }, engine_);
  }

  Stream make_stream(const StridedView& view, int rows, int columns, int stages) {
    const Node ring = builder_.ring(stages);
    return {view, ring, swizzled_tile(builder_, row_.operand, rows, columns, engine_, ring)};
  }

  void produce(const Stream& stream, const Node& first_row) {
    const Node copy = statement(
        Op::CopyIn, {stream.tile, stream.view.view, stream.view.origin(batch_, first_row, index(0))}, std::int64_t{1});
    builder_.emit(Op::Produce, {stream.ring, copy});
  }

  void start_scores() {
    builder_.emit(Op::Consume, {k_.ring});
    builder_.emit(Op::Mma, {scores_, q_.tile, k_.tile, boolean(false)},
                  MmaInfo{row_.name, plan_.rows, plan_.depth, depth_});
  }

  void start_output() {
    builder_.emit(Op::Consume, {v_.ring});
    builder_.emit(Op::Mma, {output_, weights_, v_.tile, boolean(true)},
                  MmaInfo{row_.name, plan_.rows, plan_.columns, plan_.depth, false, true});
  }

  void finish(const Node& product, const Stream& stream, std::int64_t still_running) {
    builder_.emit(Op::MmaWait, product == output_ ? Nodes{output_, weights_} : Nodes{product}, still_running);
    builder_.emit(Op::Release, {stream.ring});
  }

  void narrow() {
    builder_.assign(weights_, [&](const Node& r, const Node& c) { return cast(read(scores_, r, c), row_.operand); });
  }

  const Attention& attention_;
  const Plan& plan_;
  const MatrixRow& row_;
  const CopyEngine& engine_;
  RowWalk walk_;
  Builder builder_;
  Places batch_;
  Node first_query_;
  int depth_;
  Stream q_;
  Stream k_;
  Stream v_;
  Node scores_;
  Node weights_;
  Node output_;
  RunningSoftmax softmax_;
};

}  // namespace

std::optional<Tiled> stream_on_unit(const Attention& attention, const MatrixRow& row, const Target& target,
                                    const Planner& planner) {
  const std::array<std::array<Node, 3>, 3> operands{{{attention.q, attention.query, attention.depth},
                                                     {attention.k, attention.key, attention.depth},
                                                     {attention.v, attention.key, attention.width}}};
  std::array<StridedView, 3> views;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto& [value, rows, columns] = operands.at(i);
    const std::optional<StridedView> view = find_view(value, attention.batch, rows, columns, target.copy_engine);
    if (!view || view->transposed || view->view.dtype() != row.operand) return std::nullopt;
    views.at(i) = *view;
  }
  const Plan plan = make_plan(attention, row, target, planner);
  return Tiled{.grid = Emitter(attention, plan, row, target, views).build(), .plan = plan};
}

}  // namespace pellucid::tile
