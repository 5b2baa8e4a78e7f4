#include <algorithm>

#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/streaming.h"

namespace pellucid::tile {
namespace {

using namespace ir;

Plan make_plan(const Attention& attention, const Target& target) {
  Plan plan{
      .form = Form::SingleQuery, .columns = static_cast<int>(attention.width[0].max()), .depth = 1024, .row_slots = 2};
  plan.vector = vector_width(tuple({attention.k, attention.dot}), attention.depth, target);
  if (target.max_threads > 1) {
    const std::int64_t vectors = divide_up(std::max(attention.depth[0].max(), attention.width[0].max()), plan.vector);
    // Narrow subgroups would leave more partial results than shared memory holds.
    plan.column_threads = power_of_two(vectors, 1, std::max(target.subgroup, 32));
    plan.row_threads = std::min(256, target.max_threads) / plan.column_threads;
    plan.row_slots = vectors > plan.column_threads ? 1 : 4;
  }
  return plan;
}

/// Keys and values are read once, as rows, and a step's scores pass through shared memory so that softmax runs across
/// keys.
class Emitter {
 public:
  Emitter(const Attention& attention, const Plan& plan)
      : attention_(attention),
        plan_(plan),
        type_(attention.result.dtype()),
        builder_(grid()),
        batch_(builder_.places(attention.batch)),
        here_(batch_ + Places{{attention.query, index(0), Edge::Inside}}),
        line_{.slots = {{1, plan.threads() == 1 ? plan.vector : 1, 1}}, .threads = {{1, plan.threads(), 1}}},
        scores_(builder_.shared(type_, 1, plan.depth, row_major(1, plan.depth))),
        peak_(builder_.registers(type_, line_.reduced(1))),
        total_(builder_.registers(type_, line_)),
        output_(builder_.registers(type_, rows_of(attention.width))) {}

  Node build() {
    builder_.fill(peak_, minus_infinity(type_));
    builder_.fill(total_, constant(type_, 0));
    builder_.fill(output_, constant(type_, 0));
    const Node keys = attention_.limit_at(batch_, index(0));
    builder_.loop(ceil_div(keys, plan_.depth), [&](const Node& number) {
      const Span span(keys, plan_.depth, number);
      score(span);
      builder_.barrier();
      softmax(span);
      builder_.barrier();
      mix(span);
      builder_.barrier();
    });
    const Node total = builder_.fold(total_, Op::Add, 1);
    write_statistics(builder_, attention_, batch_, {attention_.query, index(0), Edge::Inside}, peak_, total);
    const Node output = builder_.fold(output_, Op::Add, 0);
    builder_.map(layout_of(output), [&](const Node& r, const Node& c) {
      const Node value = read(output, r, c) * attention_.share_of(read(total, 0, 0));
      return place(attention_.group, here_ + Places{{attention_.width, c}}, {{attention_.result, value}});
    });
    return builder_.finish(attention_.name(), plan_.threads());
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(attention_.batch);
    blocks.push_back(attention_.query[0]);
    return blocks;
  }

  /// A few keys, each with its whole head.
  [[nodiscard]] Layout rows_of(const Node& head) const {
    const int width = plan_.vector * plan_.column_threads;
    return {.slots = {{1, plan_.vector, 1},
                      {1, static_cast<int>(divide_up(head[0].max(), width)), width},
                      {0, plan_.row_slots, plan_.row_threads}},
            .threads = {{1, plan_.column_threads, plan_.vector}, {0, plan_.row_threads, 1}}};
  }

  /// Past the last key this reads the last one again, so that no load needs a gate.
  [[nodiscard]] Place key_at(const Span& span, const Node& i) const {
    return {attention_.key, span.start + minimum(i, span.length - 1), Edge::Inside};
  }

  void score(const Span& span) {
    const Layout layout = rows_of(attention_.depth);
    builder_.pieces(0, span.length, layout.extent(0), Edge::Gated, false, [&](const Node& first, Edge /*edge*/) {
      const Node products = builder_.tabulate(type_, layout, [&](const Node& r, const Node& c) {
        const Place depth{attention_.depth, c};
        return where(depth.valid(), place(attention_.q * attention_.k, here_ + Places{key_at(span, first + r), depth}),
                     constant(type_, 0));
      });
      const Node dots = builder_.fold(products, Op::Add, 1);
      builder_.map(layout_of(dots),
                   [&](const Node& r, const Node& c) { return write(scores_, 0, first + r, read(dots, r, c)); });
    });
  }

  void over_line(const Span& span, const MapBody& body) {
    builder_.pieces(0, span.length, line_.extent(1), Edge::Gated, false, [&](const Node& first, Edge /*edge*/) {
      builder_.map(line_, [&](const Node& /*row*/, const Node& c) { return body(first + c, c); });
    });
  }

  void softmax(const Span& span) {
    const Node highest =
        builder_.tabulate(type_, line_, [&](const Node& /*row*/, const Node& /*column*/) { return read(peak_, 0, 0); });
    over_line(span, [&](const Node& i, const Node& c) {
      const Node seen = lt(i, span.length);
      const Node dot = load(read(scores_, 0, i)[0], seen);
      const Node score = where(
          seen, place(attention_.score, here_ + Places{{attention_.key, span.start + i}}, {{attention_.dot, dot}}),
          minus_infinity(type_));
      return statement(Op::Group,
                       {write(scores_, 0, i, score), write(highest, 0, c, maximum(read(highest, 0, c), score))});
    });
    const Node peak = builder_.fold(highest, Op::Max, 1);
    const auto weight = [&](const Node& score) { return apply(Op::Exp, {score - safe_peak(read(peak, 0, 0))}); };
    for (const Node& tile : {total_, output_}) {
      builder_.assign(tile, [&](const Node& r, const Node& c) { return read(tile, r, c) * weight(read(peak_, 0, 0)); });
    }
    builder_.fill(peak_, read(peak, 0, 0));
    over_line(span, [&](const Node& i, const Node& c) {
      const Node value = weight(read(scores_, 0, i));
      return statement(Op::Group, {write(scores_, 0, i, value), write(total_, 0, c, read(total_, 0, c) + value)});
    });
  }

  void mix(const Span& span) {
    builder_.pieces(
        0, span.length, layout_of(output_).extent(0), Edge::Gated, false, [&](const Node& first, Edge /*edge*/) {
          builder_.assign(output_, [&](const Node& r, const Node& c) {
            const Node value = place(attention_.v, here_ + Places{key_at(span, first + r), {attention_.width, c}});
            const Node weight = read(scores_, 0, minimum(first + r, span.length - 1));
            return where(lt(first + r, span.length), fma(weight, value, read(output_, r, c)), read(output_, r, c));
          });
        });
  }

  const Attention& attention_;
  const Plan& plan_;
  DType type_;
  Builder builder_;
  Places batch_;
  Places here_;
  Layout line_;
  Node scores_;
  Node peak_;
  Node total_;
  Node output_;
};

}  // namespace

Tiled stream_single_query(const Attention& attention, const Target& target, const Planner& planner) {
  const Plan usual = make_plan(attention, target);
  const Plan plan = planner.choose(usual, [&] {
    return vary(usual,
                {{&Plan::row_slots, {1, 2, 4}}, {&Plan::row_threads, {usual.row_threads / 2, usual.row_threads * 2}}},
                [&](Plan& other) {
                  return other.threads() >= target.subgroup && other.threads() <= target.max_threads &&
                         other.row_slots * other.row_threads <= other.depth;
                });
  });
  return {.grid = Emitter(attention, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile
