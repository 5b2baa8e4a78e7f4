#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/contraction.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// Rows of `a` that are staged at once, where it cannot be read in place: a multiple of every tile's height and of a
/// vector.
constexpr int kStrip = 48;

/// Terms that are summed from zero before they join the rest. One chain over all of k rounds several times worse.
constexpr int kRun = 256;

/// The register tile that wastes least on the edges. A narrower one loads more for each multiply.
void choose_register_tile(Plan& plan, const MatrixRow& row, std::int64_t m, std::int64_t n) {
  const int widest = row.max_n / row.n;
  double best = 0;
  for (int vectors = widest; vectors >= 1; --vectors) {
    int height = std::min(row.m * widest / vectors, 12);
    if (m < height) height = static_cast<int>(m > 4 ? divide_up(m, 2) * 2 : m);
    if (kStrip % height != 0) continue;
    const auto padded =
        static_cast<double>(divide_up(m, height) * height * divide_up(n, std::int64_t{vectors} * row.n) * vectors);
    const double cost = padded * (1 + 0.25 / vectors + 0.25 / height);
    if (best != 0 && cost >= best) continue;
    best = cost;
    plan.row_slots = height;
    plan.column_slots = vectors;
  }
}

/// The packed block of `b` fills half of L2, and `a` streams past it. Blocks are as tall as the processors allow,
/// since each packs `b` anew.
Plan make_plan(const Contraction& product, const MatrixRow& row, const Target& target) {
  // Packing a column of b and streaming a row of a, in multiplies by one row and one column.
  constexpr std::int64_t kPackCost = 12;
  constexpr std::int64_t kStreamCost = 4;
  const std::int64_t m = typical(product.m[0]);
  const std::int64_t n = typical(product.n[0]);
  const std::int64_t k = std::max<std::int64_t>(typical(product.k[0]), 1);
  const std::int64_t stack = typical(ir::product(extents_of(product.batch)));
  Plan plan{.form = Form::Blocked, .instruction = row.name, .vector = row.n, .row_slots = row.m};
  choose_register_tile(plan, row, product.m[0].is(Op::Const) ? m : std::int64_t{kStrip}, n);

  const int width = plan.vector * plan.column_slots;
  const std::int64_t capacity = target.l2_bytes / 2 / size_of(row.accumulator);
  plan.depth = static_cast<int>(divide_up(divide_up(k, divide_up(k * width, capacity)), plan.vector) * plan.vector);
  const std::int64_t most_panels = std::clamp<std::int64_t>(capacity / plan.depth / width, 1, divide_up(n, width));
  std::int64_t best = INT64_MAX;
  for (std::int64_t panels = 1; panels <= most_panels; ++panels) {
    for (std::int64_t cuts = 1; cuts <= std::max<std::int64_t>(4 * target.processors, divide_up(m, 512));
         cuts += divide_up(cuts, 4)) {
      const std::int64_t rows = divide_up(divide_up(m, cuts), plan.row_slots) * plan.row_slots;
      const std::int64_t columns = panels * width;
      if (rows * columns * size_of(row.accumulator) > target.local_bytes / 4) continue;
      const std::int64_t blocks = stack * divide_up(m, rows) * divide_up(n, columns);
      // A quarter of a block is the wait at the end, when one processor has been slower than the others.
      const std::int64_t time =
          (4 * divide_up(blocks, target.processors) + 1) * (rows * columns + kPackCost * columns + kStreamCost * rows);
      if (time >= best) continue;
      best = time;
      plan.rows = static_cast<int>(rows);
      plan.columns = static_cast<int>(columns);
    }
  }
  return plan;
}

Plans alternatives(const Plan& usual, const MatrixRow& row, const Target& target) {
  const int widest = row.max_n / row.n;
  const auto round_up = [](int value, int unit) {
    return static_cast<int>(divide_up(std::max(value, 1), unit)) * unit;
  };
  return vary(usual,
              {{&Plan::row_slots, {4, 6, 8, 12}},
               {&Plan::column_slots, {1, 2, 3, 4}},
               {&Plan::rows, {usual.rows / 4, usual.rows / 2, usual.rows * 2}},
               {&Plan::columns, {usual.columns / 4, usual.columns / 2, usual.columns * 2}},
               {&Plan::depth, {usual.depth / 4, usual.depth / 2}}},
              [&](Plan& plan) {
                plan.rows = round_up(plan.rows, plan.row_slots);
                plan.columns = round_up(plan.columns, plan.vector * plan.column_slots);
                plan.depth = round_up(plan.depth, plan.vector);
                const int held = plan.row_slots * plan.column_slots;
                const std::int64_t elements = std::int64_t{plan.rows + plan.depth} * plan.columns;
                return held <= row.m * widest && 2 * held >= usual.row_slots * usual.column_slots &&
                       elements * size_of(row.accumulator) <= target.local_bytes / 2;
              });
}

class Emitter {
 public:
  Emitter(const Contraction& product, const Plan& plan)
      : product_(product),
        plan_(plan),
        type_(product.result.dtype()),
        width_(plan.vector * plan.column_slots),
        builder_(grid()),
        batch_(builder_.places(product.batch)),
        rows_(product.m[0], plan.rows, builder_.block().back()),
        columns_(product.n[0], plan.columns, builder_.block()[product.batch.size()]) {}

  Node build() {
    const Node steps = simplify(maximum(ceil_div(product_.k[0], plan_.depth), 1));
    const bool one_step = is_constant(steps, 1);
    const Node b = builder_.shared(type_, plan_.depth, plan_.columns, panels(plan_.depth, plan_.columns, width_));
    const int kept_rows = one_step ? plan_.row_slots : plan_.rows;
    const int kept_columns = one_step ? width_ : plan_.columns;
    const Node sums = builder_.shared(type_, kept_rows, kept_columns, panels(kept_rows, kept_columns, width_));
    const Node accumulator = builder_.registers(
        type_, {.slots = {{1, plan_.vector, 1}, {1, plan_.column_slots, plan_.vector}, {0, plan_.row_slots, 1}}});

    builder_.loop(steps, [&](const Node& step) {
      k_start_ = simplify(step * plan_.depth);
      k_length_ = simplify(minimum(product_.k[0] - k_start_, plan_.depth));
      stage(b, product_.b, product_.n, columns_.start, columns_.length, 1);
      over_rows([&](const Node& i, const MapBody& a) {
        builder_.loop(ceil_div(columns_.length, width_), [&](const Node& panel) {
          const Node j = panel * width_;
          const auto kept = [&](const Node& r, const Node& c) {
            return one_step ? read(sums, r, c) : read(sums, i + r, j + c);
          };
          builder_.loop(maximum(ceil_div(k_length_, kRun), 1), [&](const Node& number) {
            const Node first = number * kRun;
            builder_.fill(accumulator, constant(type_, 0));
            multiply_in_registers(
                builder_, accumulator, minimum(k_length_ - first, kRun),
                [&](const Node& r, const Node& k) { return a(r, first + k); },
                [&](const Node& k, const Node& c) { return read(b, first + k, j + c); });
            builder_.when(lt(0, step + number), [&] {
              builder_.assign(accumulator,
                              [&](const Node& r, const Node& c) { return read(accumulator, r, c) + kept(r, c); });
            });
            builder_.map(layout_of(accumulator),
                         [&](const Node& r, const Node& c) { return store(kept(r, c)[0], read(accumulator, r, c)); });
          });
          builder_.when(le(steps - 1, step), [&] { epilogue(i, j, kept); });
        });
      });
    });
    return builder_.finish(product_.name(), 1);
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(product_.batch);
    blocks.insert(blocks.end(), {ceil_div(product_.n[0], plan_.columns), ceil_div(product_.m[0], plan_.rows)});
    return blocks;
  }

  /// Calls `body` for the first row of each register tile of the block, with a way to read `a` from there.
  void over_rows(const std::function<void(const Node&, const MapBody&)>& body) {
    const int height = plan_.row_slots;
    if (product_.a.is(Op::Load) && product_.a.size() == 1 && is_contiguous(product_.a, product_.k)) {
      builder_.pieces(0, rows_.length, height, Edge::Clamped, false, [&](const Node& i, Edge edge) {
        body(i, [&](const Node& r, const Node& k) {
          return place(product_.a, batch_ + Places{{product_.m, rows_.start + i + r, edge},
                                                   {product_.k, k_start_ + k, Edge::Inside}});
        });
      });
      return;
    }
    // The padding keeps the rows of a register tile out of one cache set.
    const Node a = builder_.shared(type_, kStrip, plan_.depth, row_major(kStrip, plan_.depth + plan_.vector));
    builder_.loop(ceil_div(rows_.length, kStrip), [&](const Node& number) {
      const Span strip(rows_.length, kStrip, number);
      stage(a, product_.a, product_.m, rows_.start + strip.start, strip.length, 0);
      builder_.loop(ceil_div(strip.length, height), [&](const Node& tile) {
        body(strip.start + tile * height, [&](const Node& r, const Node& k) { return read(a, tile * height + r, k); });
      });
    });
  }

  /// Copies an operand into a tile whose axis `side_axis` follows `side`, and whose other axis follows k. It fills
  /// whole register tiles, with anything past the operand's edge.
  void stage(const Node& tile, const Node& operand, const Node& side, const Node& start, const Node& length,
             int side_axis) {
    const int v = plan_.vector;
    const int unit = side_axis == 1 ? width_ : plan_.row_slots;
    const Node padded = ceil_div(length, unit) * unit;
    const bool k_contiguous = contiguous_bytes(operand, product_.k) > contiguous_bytes(operand, side);
    const bool turns = k_contiguous == (side_axis == 1);
    const Layout layout{
        .slots = {{1, v, 1}, turns ? Digit{0, v, 1} : Digit{1, side_axis == 1 ? plan_.column_slots : 1, v}}};
    const auto copy = [&](const Place& along_side, const Place& along_k) {
      const auto value = [&](const Node& r, const Node& c) {
        return place(operand,
                     batch_ + Places{along_side.moved(side_axis == 0 ? r : c), along_k.moved(side_axis == 0 ? c : r)});
      };
      const Node square = turns ? builder_.tabulate(type_, turned(layout), value) : Node();
      builder_.map(layout, [&](const Node& r, const Node& c) {
        const std::array<Node, 2> corner{along_side.coordinate - start, along_k.coordinate - k_start_};
        return write(tile, corner.at(side_axis) + r, corner.at(1 - side_axis) + c,
                     turns ? read(square, r, c) : value(r, c));
      });
    };
    const auto over_k = [&](const std::function<void(const Place&)>& body) {
      builder_.pieces(k_start_, k_length_, layout.extent(1 - side_axis), k_contiguous ? Edge::Gated : Edge::Clamped,
                      true, [&](const Node& first, Edge edge) { body({product_.k, first, edge}); });
    };
    // The operand is read in the order in which it lies.
    if (k_contiguous) {
      const Edge edge = known_divisor(simplify(length)) % unit == 0 ? Edge::Inside : Edge::Clamped;
      builder_.pieces(start, padded, layout.extent(side_axis), edge, false, [&](const Node& first, Edge /*padded*/) {
        over_k([&](const Place& along_k) { copy({side, first, edge}, along_k); });
      });
    } else if (side_axis == 1) {
      over_k([&](const Place& along_k) {
        builder_.pieces(start, length, width_, Edge::Gated, true,
                        [&](const Node& first, Edge edge) { copy({side, first, edge}, along_k); });
      });
    } else {
      over_k([&](const Place& along_k) {
        builder_.loop(ceil_div(padded, v), [&](const Node& i) { copy({side, start + i * v}, along_k); });
      });
    }
  }

  void epilogue(const Node& i, const Node& j, const MapBody& sum) {
    const Layout line{.slots = {{1, plan_.vector, 1}}};
    builder_.loop(minimum(rows_.length - i, plan_.row_slots), [&](const Node& r) {
      builder_.pieces(0, minimum(columns_.length - j, width_), plan_.vector, Edge::Gated, true,
                      [&](const Node& first, Edge edge) {
                        builder_.map(line, [&](const Node& /*row*/, const Node& c) {
                          const Places at{{product_.m, rows_.start + i + r, Edge::Inside},
                                          {product_.n, columns_.start + j + first + c, edge}};
                          return place(product_.group, batch_ + at, {{product_.result, sum(r, first + c)}});
                        });
                      });
    });
  }

  const Contraction& product_;
  const Plan& plan_;
  DType type_;
  int width_;
  Builder builder_;
  Places batch_;
  Span rows_;
  Span columns_;
  Node k_start_;
  Node k_length_;
};

}  // namespace

Tiled contract_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner) {
  const Plan usual = make_plan(product, row, target);
  const Plan plan = planner.choose(usual, [&] { return alternatives(usual, row, target); });
  return {.grid = Emitter(product, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile
