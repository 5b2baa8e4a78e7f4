#include "tile/ordered.h"

#include <algorithm>
#include <bit>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A row cut into one stretch for each thread of a block.
class Stretches {
 public:
  Stretches(const Node& kernel, Form form, const Target& target)
      : ranges(kernel.sources().begin() + 1, kernel.sources().end()),
        column(ranges.back()),
        plan{.form = form, .column_threads = power_of_two(typical(column[0]) / 8, 1, target.max_threads)},
        length(simplify(ceil_div(column[0], plan.threads()))),
        layout{.threads = {{1, plan.threads(), 1}}},
        builder(extents_of({ranges.begin(), ranges.end() - 1})),
        row(builder.places({ranges.begin(), ranges.end() - 1})) {}

  /// Calls `body` with each position of each thread's stretch, in order, and with the thread.
  void walk(const std::function<Node(const Place&, const Node&)>& body) {
    builder.loop(length, [&](const Node& i) {
      builder.map(layout,
                  [&](const Node& /*row*/, const Node& thread) { return body({column, thread * length + i}, thread); });
    });
  }

  Tiled finish(std::string_view kind) {
    return {.grid = builder.finish(kernel_name(kind, ranges), plan.threads()), .plan = plan};
  }

  Nodes ranges;
  Node column;
  Plan plan;
  Node length;
  Layout layout;
  Builder builder;
  Places row;
};

Node with_store(const Node& group, const Node& more) {
  Nodes stores = group.sources();
  stores.push_back(more);
  return statement(Op::Group, stores);
}

/// Two copies of every row's keys and positions, which the passes of a merge sort read and write in turn.
class SortBuffers {
 public:
  SortBuffers(int slot, DType key_type, const Stretches& rows) : count_(rows.column[0]) {
    const Nodes extents = extents_of(rows.ranges);
    const Node size = simplify(product(extents) * 2);
    keys = param(slot, key_type, {size});
    positions = param(slot + 1, count_.max() <= INT32_MAX ? DType::Int32 : DType::Int64, {size});
    start_ = flatten(rows.builder.block(), extents) * count_ * 2;
  }

  /// An index that was kept in a register has lost its bounds, so they are restated here.
  [[nodiscard]] Node at(const Node& buffer, const Node& pass, const Node& i) const {
    return address(buffer, start_ + pass % 2 * count_ + maximum(minimum(i, count_ - 1), 0));
  }

  Node keys;
  Node positions;

 private:
  Node count_;
  Node start_;
};

/// The two runs whose merge holds a position.
struct Runs {
  Runs(const Node& position, const Node& pass, const Node& count)
      : left(position >> (pass + 1) << (pass + 1)),
        right(minimum(left + (index(1) << pass), count)),
        end(minimum(left + (index(2) << pass), count)) {}

  Node left;
  Node right;
  Node end;
};

void merge_pass(Stretches& rows, const SortBuffers& buffers, const Node& pass, int search_steps) {
  Builder& builder = rows.builder;
  const Node& count = rows.column[0];
  const auto key = [&](const Node& i) { return load(buffers.at(buffers.keys, pass, i)); };
  const DType counter = buffers.positions.dtype();
  const Node taken = builder.registers(counter, rows.layout);  // How many of the left run come before this position.
  const auto get = [](const Node& tile, const Node& thread) { return cast(read(tile, 0, thread), DType::Index); };

  builder.fill(taken, constant(counter, 0));
  if (rows.plan.threads() > 1) {
    // A stretch that starts inside a merge finds its place in both runs by bisection.
    builder.loop(search_steps, [&](const Node& step) {
      builder.assign(taken, [&](const Node& /*row*/, const Node& thread) {
        const Node position = thread * rows.length;
        const Runs runs(position, pass, count);
        const Node guess = get(taken, thread) + (index(1) << (search_steps - 1 - step));
        const Node rival = runs.right + (position - runs.left) - guess;
        const Node fits = le(runs.left + guess, minimum(runs.right, position));
        const Node precedes = le(runs.end, rival) | le(key(runs.left + guess - 1), key(rival));
        return where(fits & precedes, cast(guess, counter), read(taken, 0, thread));
      });
    });
  }
  rows.walk([&](const Place& at, const Node& thread) {
    const Runs runs(at.coordinate, pass, count);
    const Node before = where(eq(at.coordinate, runs.left), index(0), get(taken, thread));
    const Node left = runs.left + before;
    const Node right = runs.right + (at.coordinate - left);
    const Node from_left = lt(left, runs.right) & (le(runs.end, right) | le(key(left), key(right)));
    const Node position = load(buffers.at(buffers.positions, pass, where(from_left, left, right)));
    return statement(Op::Group, {store(buffers.at(buffers.keys, pass + 1, at.coordinate),
                                       where(from_left, key(left), key(right)), at.valid()),
                                 store(buffers.at(buffers.positions, pass + 1, at.coordinate), position, at.valid()),
                                 write(taken, 0, thread, cast(before + cast(from_left, DType::Index), counter))});
  });
  builder.barrier();
}

}  // namespace

Tiled scan(const Node& kernel, const Node& anchor, const Target& target) {
  Stretches rows(kernel, Form::Scan, target);
  Builder& builder = rows.builder;
  const Op op = anchor.as<ReduceInfo>().op;
  const Node identity = identity_of(op, anchor.dtype());
  const Node running = builder.registers(anchor.dtype(), rows.layout);
  const auto next = [&](const Place& at, const Node& thread) {
    return where(at.valid(), binary(op, read(running, 0, thread), place(anchor[0], rows.row + Places{at})),
                 read(running, 0, thread));
  };
  builder.fill(running, identity);
  if (const int threads = rows.plan.threads(); threads > 1) {
    rows.walk([&](const Place& at, const Node& thread) { return write(running, 0, thread, next(at, thread)); });
    const Node totals = builder.shared(anchor.dtype(), 1, threads, row_major(1, threads));
    const auto exchange = [&](int distance, const std::function<Node(const Node& own, const Node& earlier)>& combine) {
      builder.map(rows.layout, [&](const Node& r, const Node& c) { return write(totals, r, c, read(running, r, c)); });
      builder.barrier();
      builder.assign(running, [&](const Node& r, const Node& c) {
        return combine(read(running, r, c),
                       where(le(distance, c), read(totals, r, maximum(c - distance, 0)), identity));
      });
      builder.barrier();
    };
    for (int distance = 1; distance < threads; distance *= 2) {
      exchange(distance, [&](const Node& own, const Node& earlier) { return binary(op, earlier, own); });
    }
    exchange(1, [](const Node& /*own*/, const Node& earlier) { return earlier; });
  }
  rows.walk([&](const Place& at, const Node& thread) {
    const Node value = next(at, thread);
    return with_store(place(kernel[0], rows.row + Places{at}, {{anchor, value}}), write(running, 0, thread, value));
  });
  return rows.finish("scan");
}

Tiled sort(const Node& kernel, const Node& anchor, int free_slot, const Target& target) {
  Stretches rows(kernel, Form::Sort, target);
  const Node& count = rows.column[0];
  const SortBuffers buffers(free_slot, anchor[0].dtype(), rows);
  rows.walk([&](const Place& at, const Node& /*thread*/) {
    return statement(Op::Group, {store(buffers.at(buffers.keys, index(0), at.coordinate),
                                       place(anchor[0], rows.row + Places{at}), at.valid()),
                                 store(buffers.at(buffers.positions, index(0), at.coordinate),
                                       cast(at.coordinate, buffers.positions.dtype()), at.valid())});
  });
  rows.builder.barrier();

  const int most = std::min(
      static_cast<int>(std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(count.max(), 1) - 1))), 48);
  Node passes = index(0);
  for (int pass = 0; pass < most; ++pass) passes = passes + cast(lt(std::int64_t{1} << pass, count), DType::Index);
  rows.builder.when(lt(0, count), [&] {
    rows.builder.loop(passes, [&](const Node& pass) { merge_pass(rows, buffers, pass, most); });
  });

  rows.walk([&](const Place& at, const Node& /*thread*/) {
    const Node position = load(buffers.at(buffers.positions, passes, at.coordinate));
    return place(kernel[0], rows.row + Places{at}, {{anchor, cast(position, anchor.dtype())}});
  });
  Tiled tiled = rows.finish("sort");
  tiled.workspaces = {buffers.keys, buffers.positions};
  return tiled;
}

}  // namespace pellucid::tile
