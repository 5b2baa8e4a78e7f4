#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/ordered.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// Entries whose owners are found in one go, so that their loads overlap.
constexpr int kGlance = 8;

/// The row that an entry writes, as far as its low bits go. Null if that cannot be told outside a Map.
Node row_written(const Node& group) {
  const Nodes checks = find_all(group[0][0], Op::CheckIndex);
  if (checks.size() != 1) return {};
  const Node row = cast(checks[0][0], DType::Int32);
  return is_signed(checks[0][0].dtype()) ? where(lt(checks[0][0], 0), row + cast(checks[0][1], DType::Int32), row)
                                         : row;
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
    builder.loop(ceil_div(entry[0], kGlance), [&](const Node& glance) {
      Node any = boolean(false);
      for (int i = 0; i < kGlance; ++i) any = any | is_own(glance * kGlance + i);
      builder.when(any, [&] {
        builder.loop(kGlance, [&](const Node& i) {
          builder.when(is_own(glance * kGlance + i), [&] { write_entry(glance * kGlance + i); });
        });
      });
    });
  }
  return {.grid = builder.finish(kernel_name("scatter", {entry, column}), plan.threads()), .plan = plan};
}

}  // namespace pellucid::tile
