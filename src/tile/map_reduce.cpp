#include "tile/map_reduce.h"

#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/mirror.h"

namespace pellucid::tile {
namespace {

using namespace ir;

struct Reduction {
  Op op = Op::Add;
  int pass = 0;  ///< It needs the results of all earlier passes over the row.
  Node value;
  Node result;          ///< A stand-in.
  bool shared = false;  ///< It is the same for every row.
};

/// A kernel as a stack of matrices whose rows are reduced.
struct Rows {
  Form form = Form::AlongColumns;
  Nodes batch;
  Node row;
  Node column;
  Node group;      ///< The stores of each element.
  Node row_group;  ///< Those of each row.
  std::vector<Reduction> reductions;
  bool stores_columns = true;
  bool paired = false;  ///< Each two neighbouring rows read the same elements.
  int vector = 1;

  [[nodiscard]] Node body() const {
    Nodes parts{group, row_group};
    for (const Reduction& reduction : reductions) parts.push_back(reduction.value);
    return tuple(parts);
  }
};

bool is_turned(const Node& access, const Node& row, const Node& column) {
  return access.is(Op::Load) && is_contiguous(access, row) && depends_on(access[0], column) &&
         !is_contiguous(access, column);
}

/// Replaces each reduction by a stand-in, and returns the ranges that they run over.
Nodes detach_reductions(const Node& kernel, Rows& rows) {
  Nodes columns;
  NodeMap<int> passes;
  rows.group = transform(kernel[0], [&](const Node& node, Nodes sources) {
    int pass = 0;
    for (const Node& source : node.sources()) pass = std::max(pass, passes.at(source));
    passes.emplace(node, node.is(Op::Reduce) ? pass + 1 : pass);
    if (!node.is(Op::Reduce)) return node.with_sources(std::move(sources));
    columns.assign(sources.begin() + 1, sources.end());
    rows.reductions.push_back(
        {node.as<ReduceInfo>().op, pass, sources[0], stand_in(static_cast<int>(rows.reductions.size()), node.dtype())});
    return rows.reductions.back().result;
  });
  return columns;
}

/// Where a kernel keeps the ranges of its columns, a store for a whole row is gated to the first of them.
void detach_row_stores(Rows& rows, const Nodes& columns, bool kept) {
  const bool possible = !rows.reductions.empty() && (!kept || product(extents_of(columns)).min() > 0);
  NodeMap<Node> first;
  for (const Node& column : columns) first.emplace(column, index(0));
  Nodes of_elements;
  Nodes of_rows;
  for (const Node& store : rows.group.sources()) {
    const bool of_row = possible && ((store[0].ranges() | store[1].ranges()) & bits_of(columns)) == 0;
    (of_row ? of_rows : of_elements).push_back(of_row ? simplify(substitute(store, first)) : store);
  }
  rows.group = statement(Op::Group, of_elements);
  rows.row_group = statement(Op::Group, of_rows);
  rows.stores_columns = !of_elements.empty();
}

/// If swapping the halves of a range only swaps reductions, makes neighbouring rows of each two that it swaps.
void pair_rows(Rows& rows, Nodes& outer) {
  for (auto range = outer.begin(); range != outer.end() && rows.reductions.size() > 1; ++range) {
    if (!Mirror::fits(*range)) continue;
    const Mirror mirror(*range);
    NodeSet values;
    for (const Reduction& reduction : rows.reductions) values.insert(mirror.straight(reduction.value));
    rows.paired = std::ranges::any_of(rows.reductions, [&](const Reduction& reduction) {
      const Node swapped = mirror.swapped(reduction.value);
      return swapped != mirror.straight(reduction.value) && values.contains(swapped);
    });
    if (!rows.paired) continue;
    for (Reduction& reduction : rows.reductions) reduction.value = mirror.straight(reduction.value);
    for (Node* group : {&rows.group, &rows.row_group}) *group = mirror.straight(*group);
    *range = mirror.rest;
    outer.push_back(mirror.half);
    return;
  }
}

/// Whether a reduction reads what the kernel overwrites. Only the threads of a real row may then compute it.
bool reads_stores(const Rows& rows, const Reduction& reduction) {
  const NodeSet stored = buffers_stored_by(tuple({rows.group, rows.row_group}));
  return std::ranges::any_of(find_all(reduction.value, Op::Param), [&](const Node& x) { return stored.contains(x); });
}

void find_shared_reductions(Rows& rows) {
  for (Reduction& reduction : rows.reductions) {
    const Nodes inputs = find_all(reduction.value, Op::Symbol);
    const auto differs = [&](const Reduction& other) {
      return !other.shared && std::ranges::count(inputs, other.result) != 0;
    };
    reduction.shared = !depends_on(reduction.value, rows.row) && !reads_stores(rows, reduction) &&
                       std::ranges::none_of(rows.reductions, differs);
  }
}

/// The loads of the matrices that are multiplied by a vector, if the kernel is such a product.
Nodes matrices_of(const Rows& rows) {
  Nodes matrices;
  bool has_vector = false;
  for (const Node& access : accesses_of(rows.body())) {
    if (!access.is(Op::Load) || !depends_on(access, rows.column)) continue;
    if (depends_on(access, rows.row)) matrices.push_back(access);
    has_vector = has_vector || !depends_on(access, rows.row);
  }
  return has_vector && !rows.reductions.empty() && !rows.stores_columns ? matrices : Nodes{};
}

Rows analyze(const Node& kernel, const Target& target) {
  Rows rows;
  Nodes columns = detach_reductions(kernel, rows);
  Nodes outer(kernel.sources().begin() + 1, kernel.sources().end());
  const bool reduces = !rows.reductions.empty();
  const auto is_column = [&](const Node& range) { return (bits_of(columns) & bit_of(range)) != 0; };
  detach_row_stores(rows, columns, std::erase_if(outer, is_column) > 0);

  if (target.max_threads > 1 && !rows.stores_columns) pair_rows(rows, outer);

  Node body = rows.body();
  Node unused = tuple({});
  outer = coalesce(outer, body, unused);
  if (!reduces && !outer.empty()) {
    columns = {outer.back()};
    outer.pop_back();
  }
  rows.column = join(columns, 0, body, unused);

  const auto across =
      std::ranges::max_element(outer, {}, [&](const Node& range) { return contiguous_bytes(body, range); });
  if (across != outer.end()) {
    const std::int64_t width = typical(rows.column[0]);
    const std::int64_t height = typical((*across)[0]);
    if (reduces) {
      const bool narrow = target.vector_arithmetic && width < 8 && height > width;
      if (narrow || (height >= 4 && contiguous_bytes(body, *across) > contiguous_bytes(body, rows.column)))
        rows.form = Form::AlongRows;
    } else if (width >= 8 && height >= 8 && std::ranges::any_of(accesses_of(body), [&](const Node& x) {
                 return is_turned(x, *across, rows.column);
               })) {
      rows.form = Form::Transposing;
    }
  }
  if (rows.form == Form::AlongColumns) {
    rows.row = join(outer, 1, body, unused);
  } else {
    rows.row = *across;
    outer.erase(across);
    rows.batch = outer;
  }
  rows.vector = vector_width(body, rows.form == Form::AlongRows ? rows.row : rows.column, target);
  rows.group = body[0];
  rows.row_group = body[1];
  for (std::size_t i = 0; i < rows.reductions.size(); ++i) rows.reductions[i].value = body[i + 2];
  find_shared_reductions(rows);
  return rows;
}

Layout step_layout(const Plan& plan) {
  const int v = plan.vector;
  const int rt = plan.row_threads;
  const int ct = plan.column_threads;
  if (plan.form == Form::Transposing) {
    const int near = plan.stages > 1 ? ct : std::min(ct, 8);
    return {.slots = {{1, v, 1}, {0, v, 1}}, .threads = {{1, near, v}, {0, rt, v}, {1, ct / near, near * v}}};
  }
  if (plan.form == Form::AlongRows) {
    return {.slots = {{0, v, 1}, {0, plan.row_slots, v * rt}, {1, plan.column_slots, ct}},
            .threads = {{0, rt, v}, {1, ct, 1}}};
  }
  return {.slots = {{1, v, 1}, {1, plan.column_slots, v * ct}, {0, plan.row_slots, plan.neighbours != 0 ? 1 : rt}},
          .threads = {{1, ct, v}, {0, rt, plan.neighbours != 0 ? plan.row_slots : 1}}};
}

constexpr int kBankBytes = 128;
constexpr int kChunks = 8;

Nodes turned_loads(const Rows& rows) {
  Nodes loads = accesses_of(rows.group);
  std::erase_if(loads, [&](const Node& access) { return !is_turned(access, rows.row, rows.column); });
  return loads;
}

/// Whether a transposing block can pass its squares through shared memory, so that its subgroups both load and store
/// long runs.
bool can_stage(const Plan& plan, const Rows& rows, const Target& target) {
  const Nodes loads = turned_loads(rows);
  return loads.size() == 1 && plan.vector * size_of(loads[0].dtype()) * kChunks == kBankBytes &&
         std::min(plan.row_threads, plan.column_threads) >= kChunks &&
         plan.rows * plan.columns * size_of(loads[0].dtype()) <= target.local_bytes;
}

/// One thread a block: a few independent vectors a step, and blocks long enough to outweigh handing them out.
Plan plan_for_cores(const Rows& rows) {
  constexpr std::int64_t kBlockElements = 1 << 15;
  const std::int64_t height = std::max<std::int64_t>(typical(rows.row[0]), 1);
  const std::int64_t width = std::max<std::int64_t>(typical(rows.column[0]), 1);
  Plan plan{.form = rows.form, .vector = rows.vector};
  if (rows.form == Form::AlongRows) {
    plan.row_slots = power_of_two(divide_up(height, plan.vector), 1, rows.stores_columns ? 2 : 8);
  } else if (rows.form == Form::AlongColumns) {
    plan.vector = width == 1 ? 1 : plan.vector;
    // One row at a time: the prefetcher follows one stream nearly twice as fast as four that lie side by side.
    if (!rows.reductions.empty()) plan.column_slots = power_of_two(width / plan.vector / 2, 1, 4);
  }
  const Layout step = step_layout(plan);
  plan.columns =
      power_of_two(rows.column[0].max(), step.extent(1), rows.form == Form::Transposing ? 256 : kBlockElements);
  const std::int64_t row_elements = rows.reductions.empty() ? std::min<std::int64_t>(width, plan.columns) : width;
  plan.rows = power_of_two(std::min(rows.row[0].max(), kBlockElements / row_elements), step.extent(0), kBlockElements);
  return plan;
}

/// Wide tiles gain most where rows do not start on a line of the cache, but they need the way through shared memory.
Plan plan_for_squares(const Rows& rows, const Target& target) {
  const auto with = [&](int most_columns, int stages) {
    Plan plan{.form = rows.form, .vector = rows.vector, .stages = stages};
    plan.column_threads = power_of_two(divide_up(typical(rows.column[0]), plan.vector), 1, most_columns);
    plan.row_threads = std::min(16 * most_columns, target.max_threads) / plan.column_threads;
    plan.rows = plan.row_threads * plan.vector;
    plan.columns = plan.column_threads * plan.vector;
    plan.band = power_of_two(typical(rows.row[0]) / (2 * plan.rows), 1, 16);
    return plan;
  };
  for (const int most_columns : {32, 16}) {
    if (const Plan staged = with(most_columns, 2); can_stage(staged, rows, target)) return staged;
  }
  return with(16, 1);
}

/// Many threads a block: each holds a few wide loads in flight, and a row that fits stays in registers between passes.
Plan plan_for_threads(const Rows& rows, const Target& target) {
  if (rows.form == Form::Transposing) return plan_for_squares(rows, target);
  const int threads = std::min(256, target.max_threads);
  const std::int64_t height = std::max<std::int64_t>(typical(rows.row[0]), 1);
  const std::int64_t stack = std::max<std::int64_t>(typical(product(extents_of(rows.batch))), 1);
  const std::int64_t width = std::max<std::int64_t>(typical(rows.column[0]), 1);
  const std::int64_t full = std::int64_t{target.processors} * 1024;
  Plan plan{.form = rows.form, .vector = rows.vector};
  const std::int64_t vectors = divide_up(rows.form == Form::AlongRows ? height : width, plan.vector);
  // Slots beyond the first are used only once there are threads enough to fill the device.
  const std::int64_t work = stack * vectors * (rows.form == Form::AlongRows ? width : height);
  const int slots = power_of_two(work / full, 1, 4);
  if (rows.form == Form::AlongRows) {
    plan.row_threads =
        power_of_two(std::min(vectors, std::max<std::int64_t>(stack * vectors / target.processors / 2, 2)), 1, threads);
    plan.row_threads =
        std::min(plan.row_threads, std::max(target.subgroup, threads / power_of_two(width / 4, 1, threads)));
    plan.column_threads =
        power_of_two(width, std::max(target.subgroup / plan.row_threads, 1), threads / plan.row_threads);
    plan.column_slots = power_of_two(width / plan.column_threads, 1, 4);
  } else if (rows.reductions.empty()) {
    plan.column_threads = power_of_two(vectors, 1, threads);
    plan.row_threads = threads / plan.column_threads;
    plan.column_slots = power_of_two(vectors / plan.column_threads, 1, slots);
    plan.row_slots = power_of_two(height / plan.row_threads, 1, slots / plan.column_slots);
  } else if (const Nodes matrices = matrices_of(rows); !matrices.empty() && vectors >= 2 * target.subgroup) {
    // Rows in one thread share the vector, and its norm.
    const bool shares = rows.paired || std::ranges::any_of(rows.reductions, &Reduction::shared);
    plan.row_slots = shares && height >= 2 * target.processors ? 2 : 1;
    plan.neighbours = rows.paired ? 1 : 0;
    const int loads = rows.paired ? plan.row_slots : plan.row_slots * static_cast<int>(matrices.size());
    const int depth = std::min(slots, std::max(4 / loads, 1));
    plan.column_threads = power_of_two(divide_up(vectors, depth), target.subgroup, threads);
    plan.column_slots = static_cast<int>(std::min<std::int64_t>(divide_up(vectors, plan.column_threads), 4));
    plan.row_threads = std::max(threads / 2 / plan.column_threads, 1);
  } else {
    plan.column_threads =
        power_of_two(divide_up(vectors, slots), 1, rows.stores_columns || work < full ? target.max_threads : threads);
    plan.column_slots = static_cast<int>(std::min<std::int64_t>(divide_up(vectors, plan.column_threads), 4));
    // A row too long for registers is read again from the cache. Two blocks on a processor fill each other's pauses.
    if (rows.stores_columns && vectors > 4 * target.max_threads && height >= 2 * target.processors) {
      plan.column_threads = std::min(target.max_threads, 512);
      plan.column_slots = 2;
    }
    plan.row_threads = std::max(threads / 2 / plan.column_threads, 1);
  }
  const Layout step = step_layout(plan);
  plan.rows = step.extent(0);
  plan.columns = step.extent(1);
  return plan;
}

Plans alternatives(const Plan& usual, const Rows& rows, const Target& target) {
  const bool threaded = target.max_threads > 1;
  const auto around = [](int x) { return std::vector{std::max(x / 4, 1), std::max(x / 2, 1), 2 * x, 4 * x}; };
  std::vector<Choices> choices{{&Plan::row_threads, around(usual.row_threads)},
                               {&Plan::column_threads, around(usual.column_threads)}};
  if (!threaded) choices = {{&Plan::rows, around(usual.rows)}};
  if (!threaded && rows.reductions.empty()) choices.push_back({&Plan::columns, around(usual.columns)});
  if (threaded && usual.form == Form::Transposing)
    choices.insert(choices.end(), {{&Plan::stages, {1, 2}}, {&Plan::band, {std::max(usual.band / 4, 1)}}});
  if (usual.form != Form::Transposing)
    choices.insert(choices.end(), {{&Plan::row_slots, {1, 2, 4}}, {&Plan::column_slots, {1, 2, 4, 8}}});
  return vary(usual, choices, [&](Plan& plan) {
    const Layout step = step_layout(plan);
    plan.rows = threaded ? step.extent(0) : std::max(plan.rows, step.extent(0));
    plan.columns = threaded ? step.extent(1) : std::max(plan.columns, step.extent(1));
    const bool idles = (plan.rows > usual.rows && plan.rows / 2 >= rows.row[0].max()) ||
                       (plan.columns > usual.columns && plan.columns / 2 >= rows.column[0].max());
    return !idles && (plan.stages == 1 || can_stage(plan, rows, target)) && plan.row_slots * plan.column_slots <= 8 &&
           plan.threads() >= target.subgroup && plan.threads() <= target.max_threads;
  });
}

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
    return builder_.finish(kernel_name(rows_.reductions.empty() ? kind : "reduce", ranges), plan_.threads());
  }

 private:
  void over_rows(const Node& position) {
    const auto [start, length] = Span(rows_.row[0], plan_.rows, position);
    const bool vectors_cross = plan_.form != Form::AlongColumns;
    builder_.pieces(start, length, layout_.extent(0), Edge::Gated, vectors_cross && peels(rows_.row),
                    [&](const Node& first, Edge reached) {
                      row_ = {rows_.row, first, reached};
                      results_.clear();
                      for (int pass = 0; results_.size() < rows_.reductions.size(); ++pass) {
                        reduce(pass, true);
                        reduce(pass, false);
                      }
                      finish_rows();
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

  /// A gate that differs within a vector is too slow for any but the last piece.
  [[nodiscard]] bool peels(const Node& range) const {
    return target_.vector_arithmetic || known_divisor(range[0]) % plan_.vector != 0;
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
    for (const auto& [reduction, tile] : running)
      results_.emplace_back(reduction->result, builder_.fold(tile, reduction->op, 1));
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
        return at(rows_.group, column, r, c, loaded);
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
};

}  // namespace

Tiled map_and_reduce(const Node& kernel, const Target& target, const Planner& planner) {
  const Rows rows = analyze(kernel, target);
  const Plan usual = target.max_threads == 1 ? plan_for_cores(rows) : plan_for_threads(rows, target);
  const Plan plan = planner.choose(usual, [&] { return alternatives(usual, rows, target); });
  return {.grid = Emitter(rows, plan, target).build(), .plan = plan};
}

}  // namespace pellucid::tile
