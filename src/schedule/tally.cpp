#include "schedule/tally.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/tally_plan.h"

namespace pellucid::schedule {
namespace {

using namespace ir;
using Kind = Outline::Kind;

bool is_plain_sum(const Node& store) {
  const Node& sum = store[1];
  return store.size() == 2 && sum.is(Op::Reduce) && size_of(sum.dtype()) == 4 && find_all(sum[0], Op::Reduce).empty();
}

bool is_fixed(const Outline& outline) {
  return std::ranges::all_of(outline.ranges,
                             [](const Node& range) { return range[0].is(Op::Const) && range.max() > 0; });
}

/// The number of a row in memory, from the ranges that count the shares and the rows of one. Null if no load tells.
Node row_number(const Node& group, Nodes ranges, const Node& column) {
  for (const Node& access : find_all(group, Op::Load)) {
    const auto stride = [&](const Node& range) {
      const Node found = stride_of(access[0][1], range);
      return found && found.is(Op::Const) ? found.number() : 0;
    };
    if (stride(column) != 1 || !std::ranges::all_of(ranges, stride)) continue;
    std::ranges::stable_sort(ranges, std::greater(), stride);
    return flatten(ranges, extents_of(ranges));
  }
  return {};
}

void spread(const Node& number, const Nodes& ranges, NodeMap<Node>& renaming) {
  const Nodes coordinates = unflatten(number, extents_of(ranges));
  for (std::size_t i = 0; i < ranges.size(); ++i) renaming.emplace(ranges[i], simplify(coordinates[i]));
}

/// The stores of a kernel at that row and column, or null if its elements are not such rows.
Node in_rows(const Node& group, const Outline& outline, const Node& row, const Node& column) {
  Nodes rows = outline.kept;
  Nodes columns;
  for (; rows.size() > 1 && product(extents_of(columns)) != column[0]; rows.pop_back())
    columns.insert(columns.begin(), rows.back());
  if (product(extents_of(columns)) != column[0]) return {};
  if (outline.reduced != 0 && (columns.size() != 1 || outline.reduced != bit_of(columns[0]))) return {};
  const auto runs_along = [&](const Node& access) {
    return !depends_on(access[0], columns.back()) || tile::is_contiguous(access, columns.back());
  };
  if (!std::ranges::all_of(tile::accesses_of(group), runs_along)) return {};
  NodeMap<Node> renaming;
  spread(row, rows, renaming);
  spread(column, columns, renaming);
  return simplify(substitute(group, renaming));
}

}  // namespace

bool may_tally(const Outline& rows, const Outline& sums, const Target& target) {
  if (rows.kind > Kind::Tallied || rows.sums_columns || !sums.sums_columns || !is_fixed(rows) || !is_fixed(sums))
    return false;
  const Node elements = product(extents_of(sums.ranges));
  const std::int64_t shares = sums.kept[0][0].number();
  const std::int64_t width = sums.kept[1][0].number();
  return product(extents_of(rows.ranges)) == elements &&
         tile::suits_tallies({.shares = shares, .rows = elements.number() / shares / width, .width = width}, target);
}

std::optional<Aligned> align_tallies(Aligned both, const Outline& rows, const Outline& sums, const Target& target) {
  if (!may_tally(rows, sums, target)) return std::nullopt;
  if (!std::ranges::all_of(both.second.sources(), is_plain_sum)) return std::nullopt;
  const Nodes summed(sums.ranges.begin() + 2, sums.ranges.end());
  const Node share = range(0, sums.kept[0][0]);
  const Node row = range(1, product(extents_of(summed)));
  const Node column = range(2, sums.kept[1][0]);
  both.kept = {share, row, column};
  NodeMap<Node> renaming{{sums.kept[0], share}, {sums.kept[1], column}};
  spread(row, summed, renaming);

  if (rows.kind != Kind::Tallied) {
    Nodes counting = summed;
    counting.push_back(sums.kept[0]);
    const Node number = row_number(both.second, counting, sums.kept[1]);
    if (!number || product(extents_of(rows.kept)) != product(extents_of(both.kept))) return std::nullopt;
    both.first = in_rows(both.first, rows, substitute(number, renaming), column);
    if (!both.first) return std::nullopt;
  } else if (rows.kept != both.kept) {
    return std::nullopt;
  }

  Nodes stores;
  for (const Node& each : both.second.sources()) {
    const Node sum = each[1].with_sources({substitute(each[1][0], renaming), row});
    stores.push_back(store(substitute(each[0], renaming), sum, eq(row, 0)));
  }
  both.second = simplify(statement(Op::Group, stores));

  const Nodes reductions = find_all(both.first, Op::Reduce);
  const auto earlier = std::ranges::count(reductions, row, [](const Node& sum) { return sum[1]; });
  const tile::TallySize size{.shares = share[0].number(),
                             .rows = row[0].number(),
                             .width = column[0].number(),
                             .tallies = earlier + std::ssize(stores),
                             .whole_rows = std::ssize(reductions) > earlier};
  return tile::suits_tallies(size, target) ? std::optional(both) : std::nullopt;
}

}  // namespace pellucid::schedule
