#include "schedule/split.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "ops/attention.h"
#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "symbolic/coordinates.h"
#include "tile/split.h"
#include "tile/tally_plan.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// A reduction of fewer elements takes less time than a second launch saves.
constexpr std::int64_t kLongReduction = 1 << 17;

std::int64_t floor_to_power_of_two(std::int64_t x) {
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(x)));
}

Node reduce(Op op, const Node& x, const Ints& axes) {
  Nodes shape = x.shape();
  for (const std::int64_t axis : axes) shape[axis] = index(1);
  return {Op::Reduce, x.type(), {x, tuple(shape)}, ReduceInfo{op, axes}};
}

/// What a share of an axis is a multiple of: whole vectors, along the axis that they run along.
int granule(const Node& x, std::int64_t axis) { return axis + 1 == x.rank() ? 64 : 1; }

/// `shape` with `middle` in place of the axes from `first` to `last`.
Nodes spliced(Nodes shape, std::int64_t first, std::int64_t last, const Nodes& middle) {
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + last + 1), middle.begin(), middle.end());
  return shape;
}

/// The fewest shares of a sum down columns that the kernel of its rows could take in, or 0 if none would do.
std::int64_t shares_to_tally(const Node& sum, const Target& target) {
  const Ints& axes = sum.as<ReduceInfo>().axes;
  const Node elements = product(sum[0].shape());
  if (!elements.is(Op::Const) || axes.back() - axes.front() >= std::ssize(axes)) return 0;
  const std::int64_t width = product(sum.shape()).number();
  const std::int64_t rows = elements.number() / std::max<std::int64_t>(width, 1);
  const std::int64_t shares = floor_to_power_of_two(target.processors);
  const tile::TallySize size{.shares = shares, .rows = rows / shares, .width = width, .whole_rows = true};
  return rows % shares == 0 && tile::suits_tallies(size, target) ? shares : 0;
}

/// The most shares of a reduction down wide columns whose blocks all run at once. A second wave would be part empty.
std::int64_t shares_in_one_wave(const Node& node, const Target& target) {
  constexpr std::int64_t kBlocksPerProcessor = 2;
  const Node stored = narrow_form(node[0]) ? narrow_form(node[0]) : node[0];
  const std::int64_t row_bytes = typical(product(node.shape())) * size_of(stored.dtype());
  const std::int64_t block_bytes = std::int64_t{target.subgroup} * target.vector_bytes;
  if (row_bytes < block_bytes) return INT64_MAX;
  return std::max<std::int64_t>(kBlocksPerProcessor * target.processors / tile::divide_up(row_bytes, block_bytes), 4);
}

Node sum_of_shares(const Node& partial, const Nodes& shape, Prepared& notes) {
  notes.stored.insert(partial);
  notes.shares.insert(partial);
  return reshape(reduce(Op::Add, partial, {0}), shape);
}

}  // namespace

Node split_reduction(const Node& node, const Target& target, Prepared& notes) {
  const auto& [op, axes] = node.as<ReduceInfo>();
  const Node& x = node[0];
  const std::int64_t results = std::max<std::int64_t>(typical(product(node.shape())), 1);
  const std::int64_t length = typical(product(x.shape())) / results;
  const std::int64_t wanted = std::int64_t{16} * target.processors;
  // The outermost axis that is long enough, so that each share is one stretch of memory.
  const auto shares = [&](std::int64_t at) { return std::min(wanted, typical(x.shape()[at]) / granule(x, at)); };
  const std::int64_t axis = *std::ranges::max_element(axes, {}, shares);
  // Results that lie side by side in memory are computed a vector at a time.
  const std::int64_t side_by_side =
      axes.back() + 1 == x.rank() ? 1 : std::max(4 * target.vector_bytes, 4 * target.subgroup);
  const std::int64_t blocks = (results + side_by_side - 1) / side_by_side;

  std::int64_t parts =
      std::min({wanted / blocks, length * std::min(results, side_by_side) * 8 / kLongReduction, shares(axis)});
  if (length * std::min(results, side_by_side) < kLongReduction || parts < 4 || x.rank() == kMaxRank) return node;
  // Equal shares of an unknown number of rows would put a division in every address. Rows are shares enough.
  const bool has_rows = axes.size() > 1 && side_by_side == 1 && !x.shape()[axis].is(Op::Const) &&
                        x.shape().back().is(Op::Const) && x.shape().back().number() >= granule(x, x.rank() - 1);
  if (has_rows) {
    const Node rows = reduce(op, x, {axes.back()});
    notes.stored.insert(rows);
    const Node rest = reduce(op, rows, {axes.begin(), axes.end() - 1});
    return target.max_threads == 1 ? rest : split_reduction(rest, target, notes);
  }
  parts = floor_to_power_of_two(parts);
  if (const std::int64_t fewest = side_by_side > 1 ? shares_to_tally(node, target) : 0; fewest != 0) {
    // Sums of the same rows then have the same shares, whatever axes those rows have.
    if (axes.size() > 1) {
      const Node rows = reshape(x, spliced(x.shape(), axes.front(), axes.back(), {index(length)}));
      return reshape(split_reduction(reduce(op, rows, {axes.front()}), target, notes), node.shape());
    }
    parts = std::max(std::gcd(parts, length), fewest);
  } else if (side_by_side > 1 && target.max_threads > 1) {
    parts = std::min(parts, shares_in_one_wave(node, target));
  }

  const Node share = simplify(ceil_div(x.shape()[axis], parts * granule(x, axis)) * granule(x, axis));
  Nodes shape = x.shape();
  shape[axis] = share;
  shape.insert(shape.begin() + axis, index(parts));
  Ints inner = axes;
  for (std::int64_t& at : inner) at += at >= axis ? 1 : 0;
  const Node partial =
      reduce(op, reshape(pad(x, static_cast<int>(axis), share * parts, identity_of(op, x.dtype())), shape), inner);
  notes.stored.insert(partial);
  notes.decisions.push_back({.site = "split",
                             .op = fmt::format("{} of {} elements", name_of(op), length),
                             .chose = fmt::format("{} partial results", parts),
                             .instead_of = "one pass",
                             .because = "it has too few results to occupy the processors",
                             .required = wanted,
                             .available = blocks});
  return reshape(reduce(op, partial, {axis}), node.shape());
}

Node split_keys(const Node& call, const Target& target, Prepared& notes) {
  constexpr std::int64_t kManyKeys = 1024;
  const int rank = call.rank();
  const Node& keys = call[2].shape()[rank - 2];
  const std::int64_t blocks =
      std::max<std::int64_t>(typical(product({call.shape().begin(), call.shape().end() - 1})), 1);
  const std::int64_t parts = floor_to_power_of_two(std::min<std::int64_t>(2 * target.processors / blocks, 16));
  if (target.max_threads == 1 || !is_constant(call.shape()[rank - 2], 1) || keys.max() <= kManyKeys || parts < 4 ||
      rank + 2 >= kMaxRank)
    return call;

  const Node share = simplify(ceil_div(keys, parts));
  const auto divided = [&](const Node& x, int axis) {
    if (x.rank() == 0) return x;
    const Node padded = pad(x, axis, share * parts, constant(x.dtype(), 0));
    if (padded != x) notes.inlined.insert(padded);
    return ops::move_axis(reshape(padded, spliced(x.shape(), axis, axis, {index(parts), share})), axis, 0);
  };
  const auto repeated = [&](const Node& x) {
    return expand(reshape(x, spliced(x.shape(), 0, -1, {index(1)})), spliced(x.shape(), 0, -1, {index(parts)}));
  };
  const Nodes square = spliced(spliced(call.shape(), rank - 1, rank - 1, {share}), 0, -1, {index(parts)});
  const Node exists = lt(ops::iota(square, 0) * share + ops::iota(square, rank), keys);
  const Node keep = is_constant(call[4], 1) ? exists : exists & divided(call[4], rank - 1);
  Nodes operands{repeated(call[1]),          divided(call[2], rank - 2),
                 divided(call[3], rank - 2), keep,
                 divided(call[5], rank - 1), call[6]};
  if (call.size() > ops::kFillSource) {
    const Node fill = divided(call[ops::kFillSource], rank - 1);
    const Node hidden = constant(fill.dtype(), -HUGE_VAL);
    operands.push_back(fill == hidden ? fill : where(exists, fill, hidden));
  }
  notes.decisions.push_back({.site = "split",
                             .op = "attention of one query",
                             .chose = fmt::format("{} shares of the keys", parts),
                             .instead_of = "one pass",
                             .because = "it has too few heads to occupy the processors",
                             .required = target.processors,
                             .available = blocks});
  const Node result = ops::attention_in_shares(operands);
  // Without epilogues, they merge into one launch.
  for (const Node& node : toposort(result, [](const Node& node) { return !node.is(Op::Call); })) {
    if (node.is(Op::Call)) notes.stored.insert(node);
  }
  return result;
}

Node split_product(const Node& node, const Nodes& factors, const std::array<AxisSet, 2>& varying, const Target& target,
                   Prepared& notes) {
  const Nodes& shape = node[0].shape();
  const Ints& axes = node.as<ReduceInfo>().axes;
  const auto [first, last] = std::ranges::minmax(axes);
  const Node depth = product({shape.begin() + first, shape.begin() + last + 1});
  const MatrixRow* row = resolve_matrix(target.matrix, factors[0].dtype(), factors[1].dtype(), node.dtype());
  if (row == nullptr || !depth.is(Op::Const) || last - first >= std::ssize(axes) || node.rank() == kMaxRank)
    return node;

  tile::ProductSize size{1, 1, 1, depth.number(), under_views(factors[1]).is(Op::Concat)};
  for (int axis = 0; axis < node.rank(); ++axis) {
    const bool in_a = (varying[0] >> axis & 1) != 0;
    const bool in_b = (varying[1] >> axis & 1) != 0;
    (in_a == in_b ? size.stack : in_a ? size.m : size.n) *= std::max<std::int64_t>(typical(node.shape()[axis]), 1);
  }
  const std::int64_t share = size.k > 0 ? tile::share_of_sum(size, *row, target) : 0;
  if (share >= size.k) return node;

  const std::int64_t parts = tile::divide_up(size.k, share);
  const Nodes shares{index(parts), index(share)};
  Nodes terms;
  for (const Node& factor : factors) {
    Nodes compact = shape;
    for (int axis = 0; axis < node.rank(); ++axis) {
      const bool repeats = (varying.at(terms.size()) >> axis & 1) == 0;
      if (repeats && (axis < first || axis > last)) compact[axis] = simplify(minimum(compact[axis], 1));
    }
    const Node line = reshape(crop(factor, compact), spliced(compact, first, last, {depth}));
    const Node padded = pad(line, static_cast<int>(first), index(parts * share), constant(factor.dtype(), 0));
    if (padded != line) notes.inlined.insert(padded);
    const Node term = reshape(padded, spliced(compact, first, last, shares));
    terms.push_back(cast(expand(term, spliced(shape, first, last, shares)), node.dtype()));
  }
  const Node partial = ops::move_axis(reduce(Op::Add, terms[0] * terms[1], {first + 1}), static_cast<int>(first), 0);
  notes.decisions.push_back({.site = "split",
                             .op = fmt::format("product {} x {} x {}", size.m, size.n, size.k),
                             .chose = fmt::format("{} partial results", parts),
                             .instead_of = "one pass",
                             .because = "its tiles would leave processors idle"});
  return sum_of_shares(partial, node.shape(), notes);
}

Node slice_shares(const Node& view, Prepared& notes) {
  const Node& sum = view[0].is(Op::Reshape) ? view[0][0] : view[0];
  if (!sum.is(Op::Reduce) || !notes.shares.contains(sum[0]) || view.rank() == kMaxRank ||
      notes.stored.contains(view[0]))
    return view;
  const Node& count = sum[0].shape()[0];
  Ints steps = view.as<Ints>();
  steps.insert(steps.begin(), 1);
  const Node shares =
      ops::slice(reshape(sum[0], spliced(view[0].shape(), 0, -1, {count})),
                 spliced(view[1].sources(), 0, -1, {index(0)}), spliced(view.shape(), 0, -1, {count}), steps);
  return reshape(reduce(Op::Add, shares, {0}), view.shape());
}

Node permute_shares(const Node& view, Prepared& notes) {
  const Converted converted = under_conversions(view[0], notes.stored);
  const Node& sum = converted.source;
  if (!sum.is(Op::Reduce)) return view;
  // The other slices keep such shares in their order. Only a kernel without a sum transposes well.
  if (sum[0].is(Op::Slice) && notes.shares.contains(under_views(sum[0]))) notes.stored.insert(view[0]);
  if (view.rank() == kMaxRank || notes.shares.erase(sum[0]) == 0) return view;
  notes.stored.erase(sum[0]);
  Ints order{0};
  for (const std::int64_t axis : view.as<Ints>()) order.push_back(axis + 1);
  const Node partial = reshape(sum[0], spliced(view[0].shape(), 0, -1, {sum[0].shape()[0]}));
  return converted.applied_to(sum_of_shares(permute(partial, order), view.shape(), notes));
}

}  // namespace pellucid::schedule
