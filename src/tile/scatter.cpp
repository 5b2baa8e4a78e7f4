#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/ordered.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A block finds its own entries as the bits of words, and walks those a byte at a time.
constexpr int kWordBits = 32;
constexpr int kByteBits = 8;

/// The row that an entry writes, as far as its low bits go. Null if that cannot be told outside a Map.
Node row_written(const Node& group) {
  const Nodes checks = find_all(group[0][0], Op::CheckIndex);
  if (checks.size() != 1) return {};
  const Node row = cast(checks[0][0], DType::Int32);
  return is_signed(checks[0][0].dtype()) ? where(lt(checks[0][0], 0), row + cast(checks[0][1], DType::Int32), row)
                                         : row;
}

/// Runs `body` for each set bit of the words, in order, with its number.
void over_bits(Builder& builder, const Node& words, const std::function<void(const Node&)>& body) {
  builder.loop(words.as<TileInfo>().columns, [&](const Node& number) {
    const Node word = read(words, 0, number);
    const auto any_of = [&](const Node& first, int count) {
      return logical_not(eq(binary(Op::Shr, word, cast(first, DType::UInt32)) & ((1 << count) - 1), 0));
    };
    builder.when(logical_not(eq(word, 0)), [&] {
      builder.loop(kWordBits / kByteBits, [&](const Node& byte) {
        builder.when(any_of(byte * kByteBits, kByteBits), [&] {
          builder.loop(kByteBits, [&](const Node& bit) {
            const Node at = byte * kByteBits + bit;
            builder.when(any_of(at, 1), [&] { body(number * kWordBits + at); });
          });
        });
      });
    });
  });
}

/// Asks for the run of each operand that starts at `first`, as far as that is whole vectors inside it.
void prefetch(Builder& builder, const Node& group, const Node& column, const Places& first, int length,
              const Target& target) {
  for (const Node& access : accesses_of(group)) {
    if (!access.is(Op::Load) || !is_contiguous(access, column) || reads_memory(access[0]) || access.size() > 1)
      continue;
    const Node offset = simplify(place(access[0][1], first));
    const int unit = target.vector_bytes / size_of(access.dtype());
    if (known_divisor(offset) % unit == 0 && length % unit == 0 && known_divisor(column[0]) % length == 0)
      builder.emit(Op::Prefetch, {access[0][0], offset, index(length)});
  }
}

}  // namespace

// Each row belongs to one block, which takes its entries in order. So there are no atomics.
Tiled scatter(const Node& kernel, const Target& target) {
  Node group = kernel[0];
  Node unused = tuple({});
  const Node& entry = kernel[1];
  const Node column = join({kernel.sources().begin() + 2, kernel.sources().end()}, 0, group, unused);
  const std::int64_t width = typical(column[0]);
  Plan plan{.form = Form::Scatter, .vector = width > 1 ? vector_width(group, column, target) : 1};
  const std::int64_t vectors = divide_up(width, plan.vector);
  plan.column_threads = power_of_two(vectors, 1, std::min(target.max_threads, 64));
  const Node row = row_written(group);
  if (target.max_threads > 1 && row) {
    plan.column_slots = static_cast<int>(std::clamp<std::int64_t>(divide_up(vectors, plan.column_threads), 1, 4));
    const std::int64_t across =
        std::max<std::int64_t>(divide_up(vectors, std::int64_t{plan.column_threads} * plan.column_slots), 1);
    plan.rows = power_of_two(std::min(typical(entry[0]) / 16, 2 * target.processors / across), 1, 1024);
  }
  const Layout layout{.slots = {{1, plan.vector, 1}, {1, plan.column_slots, plan.vector * plan.column_threads}},
                      .threads = {{1, plan.column_threads, plan.vector}}};
  plan.columns = layout.extent(1);

  Builder builder({ceil_div(column[0], plan.columns), index(plan.rows)});
  const auto write_entry = [&](const Node& i) {
    builder.map(layout, [&](const Node& /*row*/, const Node& c) {
      return place(group, {{entry, i, Edge::Clamped}, {column, builder.block()[0] * plan.columns + c}});
    });
  };
  const auto is_own = [&](const Node& i) {
    return eq(place(row, {{entry, i, Edge::Clamped}}) & (plan.rows - 1), cast(builder.block()[1], DType::Int32));
  };
  if (plan.rows == 1) {
    builder.loop(entry[0], write_entry);
  } else {
    const int threads = plan.threads();
    const Node words = builder.shared(DType::UInt32, 1, threads, row_major(1, threads));
    builder.loop(ceil_div(entry[0], threads * kWordBits), [&](const Node& round) {
      const Node first = round * (threads * kWordBits);
      builder.map({.threads = {{1, threads, 1}}}, [&](const Node& /*row*/, const Node& c) {
        Node word = constant(DType::UInt32, 0);
        for (int bit = 0; bit < kWordBits; ++bit) {
          const Node i = first + c * kWordBits + bit;
          word = word | where(lt(i, entry[0]) & is_own(i), constant(DType::UInt32, std::int64_t{1} << bit),
                              constant(DType::UInt32, 0));
        }
        return write(words, 0, c, word);
      });
      builder.barrier();
      // The entries of a frequent row wait for each other, so none should also wait for memory.
      if (target.copy_engine) {
        over_bits(builder, words, [&](const Node& i) {
          const Places start{{entry, first + i, Edge::Clamped},
                             {column, builder.block()[0] * plan.columns, Edge::Inside}};
          prefetch(builder, group, column, start, plan.columns, target);
        });
      }
      over_bits(builder, words, [&](const Node& i) { write_entry(first + i); });
      builder.barrier();
    });
  }
  return {.grid = builder.finish(kernel_name("scatter", {entry, column}), plan.threads()), .plan = plan};
}

}  // namespace pellucid::tile
