#include "tile/map_reduce.h"

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/rows_plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

class Emitter {
 public:
  Emitter(const Rows& rows, const Plan& plan, const Target& target)
      : rows_(rows), plan_(plan), target_(target), layout_(step_layout(plan)), builder_(grid()) {}

  Node build() {
    const Node position = builder_.block()[rows_.batch.size()] * plan_.band + builder_.block().back();
    const Node last = simplify(maximum(ceil_div(rows_.row[0], plan_.rows) - 1, 0));
    if (plan_.band == 1) {
      over_rows(position);
    } else {
      builder_.when(le(position, last), [&] { over_rows(minimum(position, last)); });
    }
    const std::string_view kind = plan_.form == Form::Transposing ? "transpose" : "map";
    Nodes ranges = rows_.batch;
    ranges.insert(ranges.end(), {rows_.row, rows_.column});
    const bool reduces = !rows_.reductions.empty() || !rows_.tallies.empty();
    return builder_.finish(kernel_name(reduces ? "reduce" : kind, ranges), plan_.threads());
  }

 private:
  void over_rows(const Node& position) {
    const auto [start, length] = Span(rows_.row[0], plan_.rows, position);
    const bool vectors_cross = plan_.form != Form::AlongColumns;
    for (const Tally& tally : rows_.tallies) {
      tallies_.push_back(builder_.registers(tally.value.dtype(), layout_));
      builder_.fill(tallies_.back(), identity_of(tally.op, tally.value.dtype()));
    }
    builder_.pieces(start, length, layout_.extent(0), Edge::Gated, vectors_cross && peels(rows_.row),
                    [&](const Node& first, Edge reached) {
                      row_ = {rows_.row, first, reached};
                      results_.clear();
                      hold_rows();
                      for (int pass = 0; results_.size() < rows_.reductions.size(); ++pass) {
                        reduce(pass, true);
                        reduce(pass, false);
                      }
                      finish_rows();
                    });
    store_tallies();
  }

  [[nodiscard]] bool holds_rows() const { return plan_.form == Form::AlongColumns && plan_.stages > 1; }

  /// Rows that take several steps wait in shared memory between their passes, each element for the thread that loaded
  /// it. A block with tallies has few threads, so it starts all loads of a row before it waits for the first.
  void hold_rows() {
    held_.clear();
    const bool shared = holds_rows();
    if (!shared && (rows_.tallies.empty() || rows_.reductions.empty())) return;
    std::vector<std::pair<Node, Node>> tiles;
    const int width = static_cast<int>(round_up(rows_.column[0].max(), layout_.extent(1)));
    for (const Node& access : matrix_loads(rows_)) {
      tiles.emplace_back(access, shared ? builder_.shared(access.dtype(), layout_.extent(0), width,
                                                          row_major(layout_.extent(0), width))
                                        : builder_.registers(access.dtype(), layout_));
    }
    if (tiles.empty()) return;
    over_columns([&](const Place& column) {
      builder_.map(layout_, [&](const Node& r, const Node& c) {
        Nodes stores;
        for (const auto& [access, tile] : tiles)
          stores.push_back(write(tile, r, simplify(column.coordinate + c), at(access, column, r, c)));
        return statement(Op::Group, stores);
      });
    });
    held_ = std::move(tiles);
  }

  /// The threads of a column pass their parts through shared memory to one of them. In a fold, each would add all.
  void store_tallies() {
    if (tallies_.empty()) return;
    const int parts = plan_.row_threads;
    Nodes shared;
    for (std::size_t i = 0; i < tallies_.size(); ++i) {
      shared.push_back(builder_.shared(tallies_[i].dtype(), parts, plan_.columns, row_major(parts, plan_.columns)));
      builder_.map(layout_.sliced(0, parts), [&](const Node& r, const Node& c) {
        Node part = read(tallies_[i], r, c);
        for (int slot = 1; slot < plan_.row_slots; ++slot)
          part = binary(rows_.tallies[i].op, part, read(tallies_[i], r + slot * parts, c));
        return write(shared[i], r, c, part);
      });
    }
    builder_.barrier();
    const Layout each{
        .slots = {{1, 1, 1}, {1, static_cast<int>(divide_up(plan_.columns, plan_.threads())), plan_.threads()}},
        .threads = {{1, plan_.threads(), 1}}};
    over_columns([&](const Place& column) {
      builder_.map(each, [&](const Node& /*row*/, const Node& c) {
        const Node own = minimum(c, plan_.columns - 1);
        Nodes stores;
        for (std::size_t i = 0; i < tallies_.size(); ++i) {
          const Tally& tally = rows_.tallies[i];
          Node total = read(shared[i], 0, own);
          for (int part = 1; part < parts; ++part) total = binary(tally.op, total, read(shared[i], part, own));
          const Node result = stand_in(0, total.dtype());
          stores.push_back(place(store(tally.address, result, lt(c, plan_.columns)),
                                 builder_.places(rows_.batch) + Places{column.moved(own)}, {{result, total}}));
        }
        return statement(Op::Group, stores);
      });
    });
  }

  /// The last axis runs down a band of rows, so that running blocks share pages of memory along both axes.
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(rows_.batch);
    blocks.push_back(ceil_div(rows_.row[0], plan_.rows * plan_.band));
    blocks.push_back(rows_.reductions.empty() ? ceil_div(rows_.column[0], plan_.columns) : index(1));
    blocks.push_back(index(plan_.band));
    return blocks;
  }

  /// A gate that differs within a vector is too slow for any but the last piece. So is any gate in rows that are held,
  /// where arithmetic takes about as long as memory.
  [[nodiscard]] bool peels(const Node& range) const {
    return target_.vector_arithmetic || holds_rows() || known_divisor(range[0]) % plan_.vector != 0;
  }

  void over_columns(const std::function<void(const Place&)>& body) {
    auto [start, length] = Span(rows_.column[0], plan_.columns, builder_.block()[rows_.batch.size() + 1]);
    if (!rows_.reductions.empty()) length = rows_.column[0];
    builder_.pieces(start, length, layout_.extent(1), Edge::Gated, plan_.form != Form::AlongRows && peels(rows_.column),
                    [&](const Node& first, Edge edge) { body({rows_.column, first, edge}); });
  }

  [[nodiscard]] Node at(const Node& expression, const Place& column, const Node& r, const Node& c,
                        NodeMap<Node> values = {}) const {
    for (const auto& [result, tile] : results_)
      values.emplace(result, read(tile, layout_of(tile).extent(0) == 1 ? index(0) : r, 0));
    for (const auto& [access, tile] : held_) values.emplace(access, read(tile, r, simplify(column.coordinate + c)));
    return place(expression, builder_.places(rows_.batch) + Places{row_.moved(r), column.moved(c)}, values);
  }

  /// A processor's own prefetcher stops at each page, which costs a matrix times a vector a third of its bandwidth.
  void prefetch(const Place& column) {
    constexpr int kLine = 64;
    constexpr int kAhead = 4096;
    if (target_.max_threads > 1 || plan_.form != Form::AlongColumns || column.edge != Edge::Inside) return;
    for (const Node& access : accesses_of(rows_.body())) {
      const Node& buffer = access[0][0];
      const int size = size_of(buffer.dtype());
      const bool streams = access.is(Op::Load) && is_contiguous(access, rows_.column) && !reads_memory(access[0]) &&
                           depends_on(access[0], rows_.row) && buffer.shape()[0].min() > 2 * target_.l1_bytes / size;
      for (int r = 0; streams && r < layout_.extent(0); ++r) {
        const Node offset = at(access[0][1], column, index(r), index(0));
        for (int byte = 0; byte < layout_.extent(1) * size; byte += kLine)
          builder_.emit(Op::Prefetch, {buffer, offset + (kAhead + byte) / size});
      }
    }
  }

  void reduce(int pass, bool shared) {
    // A row that takes one step needs no running value, and its loads serve every pass.
    const bool once = rows_.column[0].max() <= layout_.extent(1) && rows_.column[0].min() > 0;
    // A GPU's threads hide each other's waits, so each keeps one vector of running values and not one for each slot.
    const bool folds_slots = !once && !target_.vector_arithmetic;
    const bool shares = !target_.vector_arithmetic && plan_.form == Form::AlongColumns;
    Layout sums = folds_slots ? layout_.sliced(1, layout_.extent(1) / plan_.column_slots) : layout_;
    if (shared) sums = sums.reduced(0);
    std::vector<std::pair<const Reduction*, Node>> running;
    for (const Reduction& reduction : rows_.reductions) {
      if (reduction.pass != pass || (shares && reduction.shared) != shared) continue;
      running.emplace_back(&reduction, builder_.registers(reduction.result.dtype(), sums));
      if (!once) builder_.fill(running.back().second, identity_of(reduction.op, reduction.result.dtype()));
    }
    if (running.empty()) return;
    over_columns([&](const Place& column) {
      if (pass == 0) prefetch(column);
      builder_.map(sums, [&](const Node& r, const Node& c) {
        Nodes stores;
        for (const auto& [reduction, tile] : running) {
          Node sum = once ? identity_of(reduction->op, tile.dtype()) : read(tile, r, c);
          // Beside the stores, a load of what they overwrite is gated as they are.
          const Node terms = reads_stores(rows_, *reduction) ? tuple({reduction->value, rows_.group, rows_.row_group})
                                                             : tuple({reduction->value});
          for (int first = 0; first < layout_.extent(1); first += sums.extent(1)) {
            const Node value = at(terms, column, r, c + first)[0];
            sum = where(column.moved(c + first).valid(), once ? value : accumulate(reduction->op, sum, value), sum);
          }
          stores.push_back(write(tile, r, c, sum));
        }
        return statement(Op::Group, stores);
      });
    });
    for (const auto& [reduction, tile] : running) {
      Node total = builder_.fold(tile, reduction->op, 1);
      // A sum starts from +0, so that of negative zeros is not negative.
      if (once && reduction->op == Op::Add && is_float(total.dtype())) {
        total = builder_.tabulate(total.dtype(), layout_of(total),
                                  [&](const Node& r, const Node& c) { return read(total, r, c) + 0.0; });
      }
      results_.emplace_back(reduction->result, total);
    }
  }

  Node load_turned(const Node& access, const Place& column) {
    const auto value = [&](const Node& r, const Node& c) { return at(access, column, r, c); };
    if (plan_.stages == 1) return builder_.tabulate(access.dtype(), turned(layout_), value);
    const int v = plan_.vector;
    const Layout across{.slots = layout_.slots, .threads = {{0, plan_.row_threads, v}, {1, plan_.column_threads, v}}};
    const Node squares = builder_.tabulate(access.dtype(), turned(across), value);
    // The swizzle spreads the squares of neighbouring threads over the banks, along either axis.
    const int run = kChunks * v;
    const Layout spread{
        .slots = {{1, run, 1}, {0, kChunks, v}, {0, v, 1}, {1, plan_.columns / run, run}, {0, plan_.rows / run, run}},
        .swizzle = kBankBytes};
    if (!staged_) staged_ = builder_.shared(access.dtype(), plan_.rows, plan_.columns, spread);
    builder_.map(across, [&](const Node& r, const Node& c) { return write(staged_, r, c, read(squares, r, c)); });
    builder_.barrier();
    return staged_;
  }

  void finish_rows() {
    if (rows_.row_group.size() > 0) {
      builder_.map(layout_.reduced(1), [&](const Node& r, const Node& c) {
        return at(rows_.row_group, {rows_.column, index(0), Edge::Inside}, r, c);
      });
    }
    if (!rows_.stores_columns) return;
    over_columns([&](const Place& column) {
      std::vector<std::pair<Node, Node>> tiles;
      for (const Node& access : plan_.form == Form::Transposing ? turned_loads(rows_) : Nodes{})
        tiles.emplace_back(access, load_turned(access, column));
      builder_.map(layout_, [&](const Node& r, const Node& c) {
        NodeMap<Node> loaded;
        for (const auto& [access, tile] : tiles) loaded.emplace(access, read(tile, r, c));
        Nodes parts{rows_.group};
        for (const Tally& tally : rows_.tallies) parts.push_back(tally.value);
        const Node placed = at(tuple(parts), column, r, c, loaded);
        Nodes stores = placed[0].sources();
        for (std::size_t i = 0; i < tallies_.size(); ++i) {
          const Node sum = read(tallies_[i], r, c);
          const Node next = accumulate(rows_.tallies[i].op, sum, placed[i + 1]);
          stores.push_back(write(tallies_[i], r, c, where(row_.moved(r).valid(), next, sum)));
        }
        return statement(Op::Group, stores);
      });
    });
  }

  const Rows& rows_;
  const Plan& plan_;
  const Target& target_;
  Layout layout_;
  Builder builder_;
  Place row_;
  Node staged_;                                 ///< A block takes one step, so the code for the edges shares it.
  std::vector<std::pair<Node, Node>> results_;  ///< Stand-ins, and the tiles that hold their values for these rows.
  std::vector<std::pair<Node, Node>> held_;     ///< The same for loads.
  Nodes tallies_;
};

}  // namespace

Tiled map_and_reduce(const Node& kernel, const Target& target, const Planner& planner) {
  const Rows rows = rows_of(kernel, target);
  const Plan plan = plan_rows(rows, target, planner);
  return {.grid = Emitter(rows, plan, target).build(), .plan = plan};
}

}  // namespace pellucid::tile
