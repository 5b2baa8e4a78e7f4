#include <algorithm>
#include <numeric>

#include "ir/pairs.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/blocked_plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A product with more rows than this reuses each panel so often that waiting for it does not show.
constexpr std::int64_t kMostRowsToPrefetch = 1024;

class Emitter {
 public:
  Emitter(const Contraction& product, const MatrixRow& row, const Plan& plan)
      : product_(product),
        plan_(plan),
        pairs_(row.k == 2),
        type_(product.result.dtype()),
        width_(plan.vector * plan.column_slots),
        depth_(static_cast<int>(round_up(plan.depth, plan.vector))),
        a_(row_access(product)),
        block_rows_(rows_in_block(product.m[0], plan, a_)),
        builder_(grid()),
        batch_(builder_.places(product.batch)),
        rows_(rows_of_block()),
        columns_(product.n[0], plan.columns, builder_.block()[product.batch.size()]),
        steps_(simplify(maximum(ceil_div(product.k[0], plan.depth), 1))) {}

  Node build() {
    if (!columns_in_place(product_, width_))
      staged_b_ = builder_.shared(type_, depth_, plan_.columns, panels(depth_, plan_.columns, width_));
    const bool one_step = is_constant(steps_, 1);
    const int kept_rows = one_step ? plan_.row_slots : plan_.rows;
    const int kept_columns = one_step ? width_ : plan_.columns;
    const Node sums = builder_.shared(type_, kept_rows, kept_columns, row_major(kept_rows, kept_columns));
    const int low = short_height(product_, plan_);

    builder_.loop(steps_, [&](const Node& step) {
      step_ = step;
      k_start_ = simplify(step * plan_.depth);
      k_length_ = known_divisor(product_.k[0]) % plan_.depth == 0 && product_.k[0].min() > 0
                      ? index(plan_.depth)
                      : simplify(minimum(product_.k[0] - k_start_, plan_.depth));
      if (staged_b_) stage(staged_b_, product_.b, {product_.n, columns_.start}, columns_.length, width_, 1);
      over_rows([&](const Node& i, const MapBody& a) {
        builder_.loop(ceil_div(columns_.length, width_), [&](const Node& panel) {
          const Node j = panel * width_;
          const auto kept = [&](const Node& r, const Node& c) {
            return one_step ? read(sums, r, c) : read(sums, i + r, j + c);
          };
          builder_.when(le(steps_ - 1, step), [&] { prefetch_epilogue(i, j); });
          const Node is_short = low == 0 ? boolean(false) : le(rows_.length - i, low);
          builder_.when(logical_not(is_short), [&] { multiply(plan_.row_slots, i, j, a, kept); });
          builder_.when(is_short, [&] { multiply(low, i, j, a, kept); });
          builder_.when(le(steps_ - 1, step), [&] { epilogue(i, j, kept); });
        });
      });
    });
    return builder_.finish(product_.name(), 1);
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(product_.batch);
    blocks.insert(blocks.end(), {ceil_div(product_.n[0], plan_.columns), ceil_div(product_.m[0], block_rows_)});
    return blocks;
  }

  [[nodiscard]] Span rows_of_block() const {
    Span span(product_.m[0], plan_.rows, builder_.block().back());
    if (block_rows_.is(Op::Const) && block_rows_.number() == plan_.rows) return span;
    span.start = simplify(builder_.block().back() * block_rows_);
    span.length = simplify(maximum(minimum(product_.m[0] - span.start, block_rows_), 1));
    return span;
  }

  [[nodiscard]] Node b_at(const Node& column, const Node& k) const {
    return place(product_.b, batch_ + Places{{product_.n, column, Edge::Inside}, {product_.k, k, Edge::Inside}});
  }

  /// Adds this step's terms to the sums that are `kept` for the register tile at row i and column j of the block.
  void multiply(int height, const Node& i, const Node& j, const MapBody& a, const MapBody& kept) {
    const Node sums = builder_.registers(
        type_, {.slots = {{1, plan_.vector, 1}, {1, plan_.column_slots, plan_.vector}, {0, height, 1}}});
    const auto add_terms = [&](const Node& first, const Node& count) {
      builder_.loop(count, [&](const Node& term) {
        const Node k = first + term;
        prefetch(i, j, k);
        builder_.assign(sums, [&](const Node& r, const Node& c) {
          const Node b = staged_b_ ? read(staged_b_, k, j + c) : b_at(columns_.start + j + c, k_start_ + k);
          return (pairs_ ? add_pair_products : ir::fma)(a(r, k), b, read(sums, r, c));
        });
      });
    };
    const int chain = a_.chain();
    builder_.loop(maximum(ceil_div(k_length_, chain), 1), [&](const Node& number) {
      const Node first = number * chain;
      const Node count = minimum(k_length_ - first, chain);
      builder_.fill(sums, constant(type_, 0));
      if (a_.piece == 0) {
        add_terms(first, count);
      } else {
        builder_.loop(chain == a_.piece ? index(1) : count / a_.piece,
                      [&](const Node& piece) { add_terms(first + piece * a_.piece, index(a_.piece)); });
      }
      builder_.when(lt(0, step_ + number), [&] {
        builder_.assign(sums, [&](const Node& r, const Node& c) { return read(sums, r, c) + kept(r, c); });
      });
      builder_.map(layout_of(sums),
                   [&](const Node& r, const Node& c) { return store(kept(r, c)[0], read(sums, r, c)); });
    });
  }

  /// A packed weight comes from memory. While the rows of tiles sweep one block of it, each fetches a share of the
  /// next.
  void prefetch(const Node& i, const Node& j, const Node& k) {
    const bool one_block = is_constant(steps_, 1) && product_.n[0].max() <= plan_.columns;
    if (staged_b_ || one_block || product_.m[0].min() > kMostRowsToPrefetch ||
        packed_width(product_.b, product_.n, product_.k) != width_) {
      return;
    }
    // The next block has other columns only after the last rows.
    const Node wraps = where(lt(rows_.start + rows_.length, product_.m[0]), index(0), simplify((step_ + 1) / steps_));
    const Node next = b_at(columns_.start + j + wraps * plan_.columns, (step_ + 1) % steps_ * plan_.depth);
    const Node& address = (next.is(Op::Cast) ? next[0] : next)[0];
    const Node share = ceil_div(index(width_), maximum(ceil_div(rows_.length, plan_.row_slots), 1));
    builder_.emit(Op::Prefetch, {address[0], address[1] + (i / plan_.row_slots * plan_.depth + k) * share});
  }

  /// What the epilogue reads for each result, such as a residual, arrives while the tile is summed.
  void prefetch_epilogue(const Node& i, const Node& j) {
    constexpr int kLine = 64;
    for (const Node& access : find_all(product_.group, Op::Load)) {
      if (!depends_on(access[0], product_.m) || !is_contiguous(access, product_.n) || reads_memory(access[0])) continue;
      builder_.loop(minimum(rows_.length - i, plan_.row_slots), [&](const Node& r) {
        const Node offset = place(access[0][1], batch_ + Places{{product_.m, rows_.start + i + r, Edge::Inside},
                                                                {product_.n, columns_.start + j, Edge::Inside}});
        for (int c = 0; c < width_; c += kLine / size_of(access.dtype()))
          builder_.emit(Op::Prefetch, {access[0][0], offset + c});
      });
    }
  }

  /// Calls `body` for the first row of each register tile of the block, with a way to read `a` from there.
  void over_rows(const std::function<void(const Node&, const MapBody&)>& body) {
    const int height = plan_.row_slots;
    if (a_.in_place) {
      const Edge edge = known_divisor(product_.m[0]) % height == 0 ? Edge::Inside : Edge::Clamped;
      builder_.loop(ceil_div(rows_.length, height), [&](const Node& tile) {
        body(tile * height, [&](const Node& r, const Node& k) {
          return place(product_.a, batch_ + Places{{product_.m, rows_.start + tile * height + r, edge},
                                                   {product_.k, k_start_ + k, Edge::Inside}});
        });
      });
      return;
    }
    // The copy lies as the operand does. The padding keeps the rows of a register tile out of one cache set.
    const bool along_k = runs_along_k(product_.a, product_.m);
    const Node a = along_k ? builder_.shared(type_, kStrip, depth_, row_major(kStrip, depth_ + plan_.vector))
                           : builder_.shared(type_, depth_, kStrip, row_major(depth_, kStrip));
    builder_.loop(ceil_div(rows_.length, kStrip), [&](const Node& number) {
      const Span strip(rows_.length, kStrip, number);
      stage(a, product_.a, {product_.m, rows_.start + strip.start}, ceil_div(strip.length, height) * height,
            along_k ? height : plan_.vector, along_k ? 0 : 1);
      builder_.loop(ceil_div(strip.length, height), [&](const Node& tile) {
        body(strip.start + tile * height, [&](const Node& r, const Node& k) {
          return along_k ? read(a, tile * height + r, k) : read(a, k, tile * height + r);
        });
      });
    });
  }

  [[nodiscard]] bool runs_along_k(const Node& operand, const Node& side) const {
    return contiguous_bytes(operand, product_.k) > contiguous_bytes(operand, side);
  }

  /// Copies `length` of an operand's side, from `start` on, into a tile whose axis `side_axis` follows that side and
  /// whose other axis follows k. It fills whole `unit`s, with anything past the operand's edge.
  void stage(const Node& tile, const Node& operand, const Place& start, const Node& length, int unit, int side_axis) {
    const int v = plan_.vector;
    const Node& side = start.range;
    const bool along_k = runs_along_k(operand, side);
    const bool turns = along_k && side_axis == 1;
    const Layout layout{.slots = {{1, v, 1}, turns ? Digit{0, v, 1} : Digit{1, along_k ? 1 : unit / v, v}}};
    const auto copy = [&](const Place& on_side, const Place& on_k) {
      const auto value = [&](const Node& r, const Node& c) {
        return place(operand,
                     batch_ + Places{on_side.moved(side_axis == 0 ? r : c), on_k.moved(side_axis == 0 ? c : r)});
      };
      const Node square = turns ? builder_.tabulate(type_, turned(layout), value) : Node();
      builder_.map(layout, [&](const Node& r, const Node& c) {
        const std::array<Node, 2> corner{on_side.coordinate - start.coordinate, on_k.coordinate - k_start_};
        return write(tile, corner.at(side_axis) + r, corner.at(1 - side_axis) + c,
                     turns ? read(square, r, c) : value(r, c));
      });
    };
    const auto over_k = [&](const std::function<void(const Place&)>& body) {
      builder_.pieces(k_start_, k_length_, layout.extent(1 - side_axis), Edge::Gated, true,
                      [&](const Node& first, Edge edge) { body({product_.k, first, edge}); });
    };
    // The operand is read in the order in which it lies.
    if (along_k) {
      const Edge edge = known_divisor(side[0]) % unit == 0 ? Edge::Inside : Edge::Clamped;
      builder_.pieces(start.coordinate, ceil_div(length, unit) * unit, layout.extent(side_axis), edge, false,
                      [&](const Node& first, Edge /*padded*/) {
                        over_k([&](const Place& on_k) { copy({side, first, edge}, on_k); });
                      });
      return;
    }
    const Node units = simplify(ceil_div(length, unit));
    const Node whole = simplify(minimum(units, (side[0] - start.coordinate) / unit));
    over_k([&](const Place& on_k) {
      builder_.loop(whole, [&](const Node& i) { copy({side, start.coordinate + i * unit, Edge::Inside}, on_k); });
      if (known_divisor(side[0]) % std::lcm(unit, side == product_.m ? plan_.row_slots : 1) == 0) return;
      builder_.loop(units - whole, [&](const Node& i) { copy({side, start.coordinate + (whole + i) * unit}, on_k); });
    });
  }

  void epilogue(const Node& i, const Node& j, const MapBody& sum) {
    // Two vectors at once hide each other's latency, and share the row's addresses.
    const bool whole = known_divisor(product_.n[0]) % width_ == 0;
    const int vectors = whole && plan_.column_slots % 2 == 0 ? 2 : 1;
    const Layout line{.slots = {{1, plan_.vector, 1}, {1, vectors, plan_.vector}}};
    builder_.loop(minimum(rows_.length - i, plan_.row_slots), [&](const Node& r) {
      builder_.pieces(0, whole ? index(width_) : minimum(columns_.length - j, width_), line.extent(1), Edge::Gated,
                      true, [&](const Node& first, Edge edge) {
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
  bool pairs_;  ///< Each term of a and b holds two.
  DType type_;
  int width_;
  int depth_;  ///< Of a step, in whole vectors.
  RowAccess a_;
  Node block_rows_;
  Builder builder_;
  Places batch_;
  Span rows_;
  Span columns_;
  Node steps_;
  Node staged_b_;  ///< Null if b is read in place.
  Node step_;
  Node k_start_;
  Node k_length_;
};

/// Matrices of a stack that share b become one, so that b is read once for all of them. A row's address is computed
/// once for a whole sum, so divisions in it cost little, unless vectors run along the rows.
void join_rows(Contraction& product) {
  Nodes rows{product.m};
  Nodes stack;
  for (const Node& range : product.batch) (depends_on(product.b, range) ? stack : rows).push_back(range);
  const auto has_vectors = [&](const Node& range) {
    return contiguous_bytes(tuple({product.a, product.group}), range) > 0;
  };
  if (rows.size() == 1 || std::ranges::any_of(rows, has_vectors)) return;
  std::ranges::sort(rows, {}, &Node::number);
  product.m = join(rows, 0, product.a, product.group);
  product.batch = stack;
}

}  // namespace

Tiled contract_blocked(const Contraction& product, const MatrixRow& row, const Target& target, const Planner& planner) {
  // Vectors run along a packed operand, also where the results then have to be stored one by one.
  Contraction ordered = product;
  const int panel = packed_width(product.a, product.m, product.k);
  if (panel >= row.n && panel <= row.max_n && product.m[0].min() > panel) {
    std::swap(ordered.m, ordered.n);
    std::swap(ordered.a, ordered.b);
  }
  join_rows(ordered);
  const Plan plan = plan_blocked(ordered, row, target, planner);
  return {.grid = Emitter(ordered, row, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile
