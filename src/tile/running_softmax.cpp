#include "tile/running_softmax.h"

#include <numbers>

namespace pellucid::tile {

using namespace ir;

RunningSoftmax::RunningSoftmax(Builder& builder, const Attention& attention, const Node& scores)
    : builder_(builder),
      attention_(attention),
      scores_(scores),
      peak_(builder.registers(scores.dtype(), layout_of(scores).reduced(1))),
      shrink_(builder.registers(scores.dtype(), layout_of(peak_))),
      total_(builder.registers(scores.dtype(), layout_of(scores).sliced(1, 8))) {}

void RunningSoftmax::start(const Places& batch, const Node& first_query) {
  batch_ = batch;
  first_query_ = first_query;
  builder_.fill(total_, constant(total_.dtype(), 0));
  builder_.fill(peak_, minus_infinity(peak_.dtype()));
}

std::optional<double> RunningSoftmax::plain_scale() const {
  const Node& score = attention_.score;
  if (score == attention_.dot) return 1.0;
  const bool scaled = score.is(Op::Mul) && score[0] == attention_.dot && score[1].is(Op::Const);
  return scaled && score[1].as<double>() > 0 && score[1].as<double>() <= 1 ? std::optional(score[1].as<double>())
                                                                           : std::nullopt;
}

void RunningSoftmax::step(const Node& first_key) {
  const int keys = layout_of(scores_).extent(1);
  const std::optional<double> scale = plain_scale();
  const auto exp2 = [](const Node& x) { return apply(Op::Exp2, {x}, Accuracy::Half); };
  if (!scale) {
    builder_.assign(scores_, [&](const Node& r, const Node& c) {
      const Places at{{attention_.query, first_query_ + r}, {attention_.key, first_key + c}};
      return place(attention_.score, batch_ + at, {{attention_.dot, read(scores_, r, c)}});
    });
  }
  builder_.when(lt(attention_.limit_at(batch_, first_query_), first_key + keys), [&] {
    builder_.assign(scores_, [&](const Node& r, const Node& c) {
      return where(lt(first_key + c, attention_.limit_at(batch_, first_query_ + r)), read(scores_, r, c),
                   minus_infinity(scores_.dtype()));
    });
  });

  // A plain scale and the change of base go into the one multiply-add before each exp2, and the peak is kept scaled.
  // Any other score may be as low as a float goes, so it is lowered before it is scaled.
  const Node factor = constant(scores_.dtype(), scale.value_or(1) * std::numbers::log2e);
  const Node highest = builder_.fold(scores_, Op::Max, 1);
  builder_.map(layout_of(peak_), [&](const Node& r, const Node& c) {
    const Node peak = maximum(read(peak_, r, c), scale ? read(highest, r, c) * factor : read(highest, r, c));
    const Node fall = read(peak_, r, c) - safe_peak(peak);
    return statement(Op::Group, {write(shrink_, r, c, exp2(scale ? fall : fall * factor)), write(peak_, r, c, peak)});
  });
  builder_.assign(scores_, [&](const Node& r, const Node& c) {
    const Node peak = safe_peak(read(peak_, r, 0));
    return exp2(scale ? fma(read(scores_, r, c), factor, -peak) : (read(scores_, r, c) - peak) * factor);
  });
  builder_.assign(total_, [&](const Node& r, const Node& c) {
    Node sum = fma(read(total_, r, c), read(shrink_, r, 0), read(scores_, r, c));
    const int width = layout_of(total_).extent(1);
    for (int first = width; first < keys; first += width) sum = sum + read(scores_, r, c + first);
    return sum;
  });
}

void RunningSoftmax::finish() {
  const Node total = builder_.fold(total_, Op::Add, 1);
  builder_.assign(shrink_,
                  [&](const Node& r, const Node& /*column*/) { return attention_.share_of(read(total, r, 0)); });
  write_statistics(builder_, attention_, batch_, {attention_.query, first_query_}, peak_, total,
                   plain_scale() ? std::numbers::log2e : 1);
}

}  // namespace pellucid::tile
