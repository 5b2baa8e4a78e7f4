#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/contraction.h"
#include "tile/streaming.h"

namespace pellucid::tile {
namespace {

using namespace ir;

Plan make_plan(const Attention& attention, const Target& target) {
  const DType type = attention.result.dtype();
  const MatrixRow& row = *resolve_matrix(target.matrix, type, type, type);
  Plan plan{.form = Form::QueryLanes, .instruction = row.name};
  if (target.max_threads == 1) {
    plan.vector = row.n;
    // Prompts are often short, so a length that is not known gets narrow blocks.
    const int most = attention.query[0].is(Op::Const) ? row.max_n / row.n : 2;
    plan.column_slots = static_cast<int>(std::min<std::int64_t>(divide_up(attention.query[0].max(), row.n), most));
    plan.row_slots = std::min(row.m * row.max_n / row.n / plan.column_slots, 8);
    plan.depth = 96;
  } else {
    const std::int64_t bytes = (attention.depth[0].max() + attention.width[0].max() + 64) * size_of(type);
    plan.column_threads = power_of_two(attention.query[0].max(), 1,
                                       static_cast<int>(std::min<std::int64_t>(target.local_bytes / 2 / bytes, 64)));
    plan.row_slots = 16;
    plan.depth = 32;
  }
  plan.rows = plan.vector * plan.column_slots * plan.column_threads;
  plan.columns = static_cast<int>(attention.width[0].max());
  return plan;
}

/// Every tile has a column for each query, which one lane owns. So softmax needs no exchange between lanes, and keys
/// and values are broadcast from where they lie.
class Emitter {
 public:
  Emitter(const Attention& attention, const Plan& plan)
      : attention_(attention),
        plan_(plan),
        type_(attention.result.dtype()),
        builder_(grid()),
        batch_(builder_.places(attention.batch)),
        query_{attention.query,
               simplify((ceil_div(attention.query[0], plan.rows) - 1 - builder_.block().back()) * plan.rows)},
        queries_(columns_of(attention.depth[0].max())),
        scores_(columns_of(plan.depth)),
        output_(columns_of(plan.columns)),
        sums_(builder_.registers(type_, lines(plan.row_slots))),
        peak_(builder_.registers(type_, lines(1))),
        total_(builder_.registers(type_, lines(1))) {}

  Node build() {
    over_squares(attention_.depth, [&](const Layout& square, const Place& depth, const Node& first) {
      const Node loaded = builder_.tabulate(type_, turned(square), [&](const Node& r, const Node& c) {
        return place(attention_.q, batch_ + Places{query_.moved(first + c), depth.moved(r)});
      });
      builder_.map(square, [&](const Node& r, const Node& c) {
        return write(queries_, depth.coordinate + r, first + c, read(loaded, r, c));
      });
    });
    over_lines(index(output_.as<TileInfo>().rows),
               [&](const Node& i, const Node& c) { return write(output_, i, c, constant(type_, 0)); });
    builder_.fill(peak_, minus_infinity(type_));
    builder_.fill(total_, constant(type_, 0));

    const Node keys = attention_.limit_at(batch_, query_.coordinate + (plan_.rows - 1));
    builder_.loop(ceil_div(keys, plan_.depth), [&](const Node& number) { step(Span(keys, plan_.depth, number)); });

    builder_.assign(total_, [&](const Node& r, const Node& c) { return safe_reciprocal(read(total_, r, c)); });
    over_lines(attention_.width[0], [&](const Node& i, const Node& c) {
      return write(output_, i, c, read(output_, i, c) * read(total_, 0, c));
    });
    over_squares(attention_.width, [&](const Layout& square, const Place& width, const Node& first) {
      const Node values = builder_.tabulate(
          type_, square, [&](const Node& r, const Node& c) { return read(output_, width.coordinate + r, first + c); });
      builder_.map(turned(square), [&](const Node& r, const Node& c) {
        return place(attention_.group, batch_ + Places{query_.moved(first + c), width.moved(r)},
                     {{attention_.result, read(values, r, c)}});
      });
    });
    return builder_.finish(attention_.name(), plan_.threads());
  }

 private:
  static constexpr int kPadding = 48;  ///< Whole register tiles and whole squares fit in a multiple of this.

  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(attention_.batch);
    blocks.push_back(ceil_div(attention_.query[0], plan_.rows));
    return blocks;
  }

  [[nodiscard]] Layout lines(int count) const {
    return {.slots = {{1, plan_.vector, 1}, {1, plan_.column_slots, plan_.vector}, {0, count, 1}},
            .threads = {{1, plan_.column_threads, 1}}};
  }

  Node columns_of(std::int64_t count) {
    const int unit = plan_.vector > 1 ? kPadding : plan_.row_slots;
    const int rows = static_cast<int>(divide_up(count, unit)) * unit;
    return builder_.shared(type_, rows, plan_.rows, row_major(rows, plan_.rows));
  }

  void over_lines(const Node& count, const MapBody& body) {
    builder_.loop(count, [&](const Node& i) {
      builder_.map(lines(1), [&](const Node& /*row*/, const Node& c) { return body(i, c); });
    });
  }

  /// Covers a head for all queries in squares, which are turned in registers between memory's order and the tiles'.
  void over_squares(const Node& range, const std::function<void(const Layout&, const Place&, const Node&)>& body) {
    const int height = std::max(plan_.vector, 4);
    const Layout square{.slots = {{1, plan_.vector, 1}, {0, plan_.vector > 1 ? plan_.vector : height, 1}},
                        .threads = lines(1).threads};
    builder_.loop(plan_.column_slots, [&](const Node& slot) {
      builder_.pieces(0, range[0], square.extent(0), Edge::Gated, false,
                      [&](const Node& first, Edge edge) { body(square, {range, first, edge}, slot * plan_.vector); });
    });
  }

  void step(const Span& keys) {
    builder_.pieces(0, keys.length, plan_.row_slots, Edge::Clamped, false, [&](const Node& first, Edge edge) {
      builder_.fill(sums_, constant(type_, 0));
      const auto key = [&](const Node& r, const Node& e) {
        return place(attention_.k, batch_ + Places{{attention_.key, keys.start + first + r, edge},
                                                   {attention_.depth, e, Edge::Inside}});
      };
      multiply_in_registers(builder_, sums_, attention_.depth[0], key,
                            [&](const Node& e, const Node& c) { return read(queries_, e, c); });
      builder_.map(layout_of(sums_),
                   [&](const Node& r, const Node& c) { return write(scores_, first + r, c, read(sums_, r, c)); });
    });

    const Node before =
        builder_.tabulate(type_, lines(1), [&](const Node& r, const Node& c) { return read(peak_, r, c); });
    over_lines(keys.length, [&](const Node& i, const Node& c) {
      const Places at{query_.moved(c), {attention_.key, keys.start + i, Edge::Inside}};
      const Node seen = lt(keys.start + i, attention_.limit_at(batch_, query_.coordinate + c));
      const Node score = where(seen, place(attention_.score, batch_ + at, {{attention_.dot, read(scores_, i, c)}}),
                               minus_infinity(type_));
      return statement(Op::Group, {write(scores_, i, c, score), write(peak_, 0, c, maximum(read(peak_, 0, c), score))});
    });
    const auto weight = [&](const Node& score, const Node& c) {
      return apply(Op::Exp, {score - safe_peak(read(peak_, 0, c))});
    };
    const Node shrink =
        builder_.tabulate(type_, lines(1), [&](const Node& r, const Node& c) { return weight(read(before, r, c), c); });
    builder_.assign(total_, [&](const Node& r, const Node& c) { return read(total_, r, c) * read(shrink, r, c); });
    over_lines(keys.length, [&](const Node& i, const Node& c) {
      const Node value = weight(read(scores_, i, c), c);
      return statement(Op::Group, {write(scores_, i, c, value), write(total_, 0, c, read(total_, 0, c) + value)});
    });

    builder_.pieces(0, attention_.width[0], plan_.row_slots, Edge::Clamped, false, [&](const Node& first, Edge edge) {
      builder_.assign(sums_,
                      [&](const Node& r, const Node& c) { return read(output_, first + r, c) * read(shrink, 0, c); });
      const auto value = [&](const Node& r, const Node& i) {
        return place(attention_.v, batch_ + Places{{attention_.key, keys.start + i, Edge::Inside},
                                                   {attention_.width, first + r, edge}});
      };
      multiply_in_registers(builder_, sums_, keys.length, value,
                            [&](const Node& i, const Node& c) { return read(scores_, i, c); });
      builder_.map(layout_of(sums_),
                   [&](const Node& r, const Node& c) { return write(output_, first + r, c, read(sums_, r, c)); });
    });
  }

  const Attention& attention_;
  const Plan& plan_;
  DType type_;
  Builder builder_;
  Places batch_;
  Place query_;
  Node queries_;
  Node scores_;
  Node output_;
  Node sums_;
  Node peak_;
  Node total_;
};

}  // namespace

Tiled stream_query_lanes(const Attention& attention, const Target& target, const Planner& planner) {
  const Plan usual = make_plan(attention, target);
  const Plan plan = planner.choose(usual, [&] {
    const int most = usual.column_slots;
    return vary(usual,
                {{&Plan::depth, {usual.depth / 2, usual.depth * 2}}, {&Plan::column_slots, {std::max(most / 2, 1)}}},
                [](Plan& other) {
                  other.rows = other.vector * other.column_slots * other.column_threads;
                  return other.depth % other.row_slots == 0;
                });
  });
  return {.grid = Emitter(attention, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile
