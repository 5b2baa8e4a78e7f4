#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/ordered.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// The entries that a thread looks through in one round, and those whose loads a block has in flight at once.
constexpr int kScanned = 32;
constexpr int kBatch = 16;

/// The row that an entry writes, as far as its low bits go. Null if that cannot be told outside a Map, or if
/// there may be more rows than 32 bits count.
Node row_written(const Node& group) {
  const Nodes checks = find_all(group[0][0], Op::CheckIndex);
  if (checks.size() != 1 || checks[0][1].max() > INT32_MAX) return {};
  const Node row = cast(checks[0][0], DType::Int32);
  return is_signed(checks[0][0].dtype()) ? where(lt(checks[0][0], 0), row + cast(checks[0][1], DType::Int32), row)
                                         : row;
}

Node check_of(const Node& store) { return find_all(store[0], Op::CheckIndex).front(); }

Node position_below(const Node& number, int limit) {
  return minimum(maximum(cast(number, DType::Index), 0), limit - 1);
}

/// Each row belongs to one block, which takes its entries in order. So there are no atomics.
class Emitter {
 public:
  Emitter(const Node& group, Node entry, Node column, const Plan& plan)
      : store_(group[0]),
        entry_(std::move(entry)),
        column_(std::move(column)),
        plan_(plan),
        layout_{.slots = {{1, plan.vector, 1}}, .threads = {{1, plan.column_threads, plan.vector}}},
        builder_({ceil_div(column_[0], plan.columns), index(plan.rows)}) {}

  Node build(const Node& row) {
    if (plan_.rows == 1) {
      builder_.loop(entry_[0], [&](const Node& i) {
        builder_.map(layout_, [&](const Node& /*row*/, const Node& c) { return at(store_, i, c, {}); });
      });
    } else {
      in_rounds(row);
    }
    return builder_.finish(kernel_name("scatter", {entry_, column_}), plan_.threads());
  }

 private:
  [[nodiscard]] Node at(const Node& x, const Node& i, const Node& c, const NodeMap<Node>& values) const {
    return place(x, {{entry_, i, Edge::Clamped}, {column_, builder_.block()[0] * plan_.columns + c}}, values);
  }

  [[nodiscard]] Node shared_row(int length) { return builder_.shared(DType::Int32, 1, length, row_major(1, length)); }

  void in_rounds(const Node& row) {
    const int length = plan_.threads() * kScanned;
    const Node counts = shared_row(plan_.threads());
    const Node list = shared_row(length);
    const Node total = shared_row(1);
    const int stride = std::min(length, 128);
    const Node rows = shared_row(stride);
    builder_.loop(ceil_div(entry_[0], length), [&](const Node& round) {
      list_own_entries(row, round * length, counts, list, total);
      const Node listed = read(total, 0, 0);
      const auto each_part = [&](const Node& first, int size, int parts, const std::function<void(const Node&)>& body) {
        builder_.loop(parts, [&](const Node& part) {
          builder_.when(lt(cast(first + part * size, DType::Int32), listed), [&] { body(first + part * size); });
        });
      };
      const auto entry_at = [&](const Node& slot) {
        const Node last = minimum(cast(slot, DType::Int32), listed - 1);
        return round * length + position_below(read(list, 0, position_below(last, length)), length);
      };
      // Most blocks own few entries, and so skip most of the list in long strides.
      each_part(index(0), stride, length / stride, [&](const Node& start) {
        const Layout each{.slots = {{1, 1, 1}, {1, stride / plan_.threads(), plan_.threads()}},
                          .threads = {{1, plan_.threads(), 1}}};
        builder_.map(each, [&](const Node& /*row*/, const Node& c) {
          const Node writes = gate_of(store_) & lt(cast(start + c, DType::Int32), listed);
          const Node checked = where(writes, cast(check_of(store_), DType::Int32), constant(DType::Int32, -1));
          return write(rows, 0, c, at(checked, entry_at(start + c), index(0), {}));
        });
        builder_.barrier();
        each_part(start, kBatch, stride / kBatch, [&](const Node& first) {
          Nodes entries;
          Nodes written;
          for (int j = 0; j < kBatch; ++j) {
            entries.push_back(entry_at(first + j));
            written.push_back(read(rows, 0, simplify(first - start + j)));
          }
          write_batch(entries, written);
        });
        builder_.barrier();
      });
      builder_.barrier();
    });
  }

  /// Lists, in order and counted from `first`, the entries of a round whose rows are this block's.
  void list_own_entries(const Node& row, const Node& first, const Node& counts, const Node& list, const Node& total) {
    const int threads = plan_.threads();
    const Layout each{.threads = {{1, threads, 1}}};
    const Node zero = constant(DType::Int32, 0);
    // Neighbouring threads load neighbouring entries, and pass them through the list to those that count them.
    const auto spread = [](const Node& i) { return i / kScanned * kScanned + (i + i / kScanned) % kScanned; };
    builder_.map({.slots = {{1, 1, 1}, {1, kScanned, threads}}, .threads = each.threads},
                 [&](const Node& /*row*/, const Node& c) {
                   const Node owner = place(row, {{entry_, first + c, Edge::Clamped}}) & (plan_.rows - 1);
                   const Node is_own = lt(first + c, entry_[0]) & eq(owner, cast(builder_.block()[1], DType::Int32));
                   return write(list, 0, spread(c), cast(is_own, DType::Int32));
                 });
    builder_.barrier();
    const Node words = builder_.tabulate(DType::UInt32, each, [&](const Node& /*row*/, const Node& c) {
      Node word = constant(DType::UInt32, 0);
      for (int bit = 0; bit < kScanned; ++bit) {
        const Node is_own = cast(read(list, 0, spread(c * kScanned + bit)), DType::UInt32);
        word = word | binary(Op::Shl, is_own, constant(DType::UInt32, bit));
      }
      return word;
    });
    const auto bit_of_word = [&](const Node& c, int bit) {
      return cast(binary(Op::Shr, read(words, 0, c), constant(DType::UInt32, bit)) & 1, DType::Int32);
    };
    builder_.map(each, [&](const Node& /*row*/, const Node& c) {
      Node count = zero;
      for (int bit = 0; bit < kScanned; ++bit) count = count + bit_of_word(c, bit);
      return write(counts, 0, c, count);
    });
    builder_.barrier();
    builder_.map(each, [&](const Node& /*row*/, const Node& c) {
      Node next = zero;
      for (int other = 0; other < threads; ++other) next = next + where(lt(other, c), read(counts, 0, other), zero);
      Nodes stores;
      for (int bit = 0; bit < kScanned; ++bit) {
        stores.push_back(write(list, 0, position_below(next, threads * kScanned),
                               cast(c * kScanned + bit, DType::Int32), eq(bit_of_word(c, bit), 1)));
        next = next + bit_of_word(c, bit);
      }
      stores.push_back(write(total, 0, 0, next, eq(c, threads - 1)));
      return statement(Op::Group, stores);
    });
    builder_.barrier();
  }

  /// Loads for all entries first. One whose row an earlier one of the batch writes takes that from registers, so the
  /// entries of a frequent row wait for memory once a batch, and not once each.
  /// `rows` holds the row of each, or -1 if it writes none.
  void write_batch(const Nodes& entries, const Nodes& rows) {
    const Node check = check_of(store_);
    const Nodes loads = find_all(store_, Op::Load);
    std::vector<std::vector<std::pair<Node, Node>>> tiles(entries.size());
    const auto known = [&](std::size_t j, const Node& c) {
      NodeMap<Node> values{{check, minimum(maximum(cast(rows[j], DType::Index), 0), maximum(check[1] - 1, 0))},
                           {gate_of(store_), le(0, rows[j])}};
      for (const auto& [access, tile] : tiles[j])
        values.emplace(access, read(tile, 0, depends_on(access, column_) ? c : index(0)));
      return values;
    };
    for (const Node& access : loads) {
      for (std::size_t j = 0; j < entries.size(); ++j) {
        const Node tile = builder_.tabulate(
            access.dtype(), depends_on(access, column_) ? layout_ : layout_.reduced(1),
            [&](const Node& /*row*/, const Node& c) { return at(access, entries[j], c, known(j, c)); });
        tiles[j].emplace_back(access, tile);
      }
    }
    const auto old = std::ranges::find(loads, store_[0][0], [](const Node& access) { return access[0][0]; });
    Nodes results;
    for (std::size_t j = 0; j < entries.size(); ++j) {
      results.push_back(builder_.tabulate(store_[1].dtype(), layout_, [&](const Node& /*row*/, const Node& c) {
        NodeMap<Node> values = known(j, c);
        for (std::size_t i = 0; i < j && old != loads.end(); ++i)
          values[*old] = where(eq(rows[i], rows[j]), read(results[i], 0, c), values[*old]);
        return at(store_[1], entries[j], c, values);
      }));
      builder_.map(layout_, [&](const Node& /*row*/, const Node& c) {
        const Node whole = at(store_, entries[j], c, known(j, c));
        return store(whole[0], read(results[j], 0, c), gate_of(whole));
      });
    }
  }

  Node store_;
  Node entry_;
  Node column_;
  const Plan& plan_;
  Layout layout_;
  Builder builder_;
};

}  // namespace

Tiled scatter(const Node& kernel, const Target& target) {
  Node group = kernel[0];
  Node unused = tuple({});
  const Node& entry = kernel[1];
  const Node column = join({kernel.sources().begin() + 2, kernel.sources().end()}, 0, group, unused);
  const std::int64_t width = typical(column[0]);
  // The entries of a frequent row are taken in turn, so a GPU spreads its columns over many threads.
  const bool vectors = width > 1 && target.max_threads == 1;
  Plan plan{.form = Form::Scatter, .vector = vectors ? vector_width(group, column, target) : 1};
  plan.column_threads = power_of_two(divide_up(width, plan.vector), 1, std::min(target.max_threads, 64));
  plan.columns = plan.vector * plan.column_threads;
  const Node row = row_written(group);
  if (target.max_threads > 1 && row) {
    const std::int64_t across = std::max<std::int64_t>(divide_up(width, plan.columns), 1);
    plan.rows = power_of_two(std::min(typical(entry[0]) / 16, 4 * target.processors / across), 1, 1024);
  }
  return {.grid = Emitter(group, entry, column, plan).build(row), .plan = plan};
}

}  // namespace pellucid::tile
