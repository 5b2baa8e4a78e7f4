#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/row_lanes.h"
#include "tile/streaming.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A lane owns a query, so softmax needs no exchange between lanes, and keys and values need no packing.
class Emitter {
 public:
  Emitter(const Attention& attention, const Plan& plan)
      : attention_(attention),
        plan_(plan),
        type_(attention.result.dtype()),
        builder_(grid()),
        lanes_(builder_, plan, type_),
        batch_(builder_.places(attention.batch)),
        query_{attention.query,
               simplify((ceil_div(attention.query[0], plan.rows) - 1 - builder_.block().back()) * plan.rows)},
        queries_(lanes_.shared_lines(attention.depth[0].max())),
        scores_(lanes_.shared_lines(plan.depth)),
        output_(lanes_.shared_lines(plan.columns)),
        peak_(builder_.registers(type_, lanes_.lines(1))),
        total_(builder_.registers(type_, lanes_.lines(1))) {}

  Node build() {
    lanes_.load(queries_, attention_.depth, [&](const Place& depth, const Node& c) {
      return place(attention_.q, batch_ + Places{query_.moved(c), depth});
    });
    lanes_.over_lines(index(output_.as<TileInfo>().rows),
                      [&](const Node& i, const Node& c) { return write(output_, i, c, constant(type_, 0)); });
    builder_.fill(peak_, minus_infinity(type_));
    builder_.fill(total_, constant(type_, 0));

    const Node keys = attention_.limit_at(batch_, query_.coordinate + (plan_.rows - 1));
    builder_.loop(ceil_div(keys, plan_.depth), [&](const Node& number) { step(Span(keys, plan_.depth, number)); });

    write_statistics(builder_, attention_, batch_, query_, peak_, total_);
    builder_.assign(total_, [&](const Node& r, const Node& c) { return attention_.share_of(read(total_, r, c)); });
    lanes_.over_lines(attention_.width[0], [&](const Node& i, const Node& c) {
      return write(output_, i, c, read(output_, i, c) * read(total_, 0, c));
    });
    lanes_.unload({output_}, attention_.width, [&](const Place& width, const Node& c, const Nodes& values) {
      return place(attention_.group, batch_ + Places{query_.moved(c), width}, {{attention_.result, values[0]}});
    });
    return builder_.finish(attention_.name(), plan_.threads());
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(attention_.batch);
    blocks.push_back(ceil_div(attention_.query[0], plan_.rows));
    return blocks;
  }

  void step(const Span& keys) {
    const auto key = [&](const Place& at, const Node& e) {
      return place(attention_.k, batch_ + Places{at, {attention_.depth, e, Edge::Inside}});
    };
    lanes_.multiply(
        scores_, {attention_.key, keys.start}, keys.length,
        [&](const Node& /*line*/, const Node& /*column*/) { return constant(type_, 0); }, key, queries_,
        attention_.depth[0]);

    const Layout line = lanes_.lines(1);
    const Node before = builder_.tabulate(type_, line, [&](const Node& r, const Node& c) { return read(peak_, r, c); });
    lanes_.over_lines(keys.length, [&](const Node& i, const Node& c) {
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
        builder_.tabulate(type_, line, [&](const Node& r, const Node& c) { return weight(read(before, r, c), c); });
    builder_.assign(total_, [&](const Node& r, const Node& c) { return read(total_, r, c) * read(shrink, r, c); });
    lanes_.over_lines(keys.length, [&](const Node& i, const Node& c) {
      const Node value = weight(read(scores_, i, c), c);
      return statement(Op::Group, {write(scores_, i, c, value), write(total_, 0, c, read(total_, 0, c) + value)});
    });

    const auto value = [&](const Place& width, const Node& i) {
      return place(attention_.v, batch_ + Places{{attention_.key, keys.start + i, Edge::Inside}, width});
    };
    lanes_.multiply(
        output_, {attention_.width, index(0)}, attention_.width[0],
        [&](const Node& i, const Node& c) { return read(output_, i, c) * read(shrink, 0, c); }, value, scores_,
        keys.length);
  }

  const Attention& attention_;
  const Plan& plan_;
  DType type_;
  Builder builder_;
  RowLanes lanes_;
  Places batch_;
  Place query_;
  Node queries_;
  Node scores_;
  Node output_;
  Node peak_;
  Node total_;
};

}  // namespace

Tiled stream_query_lanes(const Attention& attention, const Target& target, const Planner& planner) {
  const std::int64_t width = attention.width[0].max();
  Plan usual =
      plan_row_lanes(attention.query[0], attention.depth[0].max() + width + 64, attention.result.dtype(), target);
  usual.columns = static_cast<int>(width);
  const Plan plan = planner.choose(usual, [&] { return vary_row_lanes(usual); });
  return {.grid = Emitter(attention, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile
