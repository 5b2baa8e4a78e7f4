#include "schedule/convolution.h"

#include <algorithm>

#include "ops/convolution.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "schedule/convolution_unit.h"
#include "schedule/movement.h"
#include "schedule/packing.h"

namespace pellucid::schedule {
namespace {

using namespace ops;
using ir::index;
using ir::product;
using ir::simplify;

/// A depthwise kernel of at most that many elements is written out term by term.
constexpr std::int64_t kMostTerms = 49;
/// The most elements of all the partial sums of a weight's gradient.
constexpr std::int64_t kMostPartialSums = 1 << 19;

Node channels_last(const Node& x) { return move_axis(x, 1, x.rank() - 1); }

Node spread(const Node& x, DType dtype, const Nodes& shape) {
  return broadcast_to("convolution", ir::cast(x, dtype), shape);
}

/// `x`, whose channels are last, without the zeros that a pad put around it. The sweeps get them as their padding,
/// which needs no copy of `x`.
Node without_zero_border(Node x, Sweeps& sweeps) {
  const auto is_zero = [](const Node& part) { return ir::is_constant(under_views(part), 0); };
  while (x.is(Op::Concat) && x.number() >= 1 && x.number() <= std::ssize(sweeps)) {
    const auto parts = std::span(x.sources()).subspan(1);
    const auto inner = std::ranges::find_if_not(parts, is_zero);
    if (inner == parts.end() || !std::all_of(inner + 1, parts.end(), is_zero)) break;
    Node& before = sweeps[x.number() - 1].before;
    for (auto part = parts.begin(); part != inner; ++part) before = simplify(before + part->shape()[x.number()]);
    x = Node(*inner);
  }
  return x;
}

/// [batch, windows..., groups, kernel..., channels of a group], as a view of memory.
Node windows_of(const Correlation& what) {
  Sweeps sweeps = what.sweeps;
  const auto axes = static_cast<int>(sweeps.size());
  Node x = without_zero_border(channels_last(what.x), sweeps);
  x = with_contiguous_rows(with_stored_padding(x, 1, sweeps));
  for (int i = axes - 1; i >= 0; --i) x = unfold(x, 1 + i, sweeps[i], ir::constant(x.dtype(), 0));
  Nodes shape = with_extent(x.shape(), x.rank() - 1, index(what.groups));
  shape.push_back(simplify(what.x.shape()[1] / what.groups));
  Ints order{0};
  for (int i = 0; i < axes; ++i) order.push_back(2 + 2 * i);
  order.push_back(1 + 2 * axes);
  for (int i = 0; i < axes; ++i) order.push_back(1 + 2 * i);
  order.push_back(2 + 2 * axes);
  return permute(reshape(x, shape), order);
}

/// Each channel meets one filter, so vectors run across the channels and there is nothing to reuse in tiles.
Node depthwise(const Node& windows, const Node& filters, DType sum) {
  const Node& pixels = windows.shape()[0];
  const Node& groups = windows.shape()[1];
  const Node& terms = windows.shape()[2];
  const Node weights = move_axis(with_contiguous_rows(move_axis(reshape(filters, {groups, terms}), 0, 1)), 0, 1);
  const Node b = spread(weights, sum, windows.shape());
  if (!terms.is(Op::Const) || terms.number() > kMostTerms || terms.number() == 0)
    return reduce(Op::Add, ir::cast(windows, sum) * b, {2});
  Node total;
  for (std::int64_t i = 0; i < terms.number(); ++i) {
    const auto term = [&](const Node& x) { return reshape(slice_axis(x, 2, index(i), index(1)), {pixels, groups}); };
    const Node a = ir::cast(term(windows), sum);
    total = total ? ir::fma(a, term(b), total) : a * term(b);
  }
  return total;
}

Node forward(const Node& call, const Correlation& what, const Target& target) {
  const Nodes places = joined({call.shape()[0]}, counts_of(what.sweeps));
  const Node pixels = product(places);
  const Node groups = index(what.groups);
  const Node outputs = simplify(call.shape()[1] / what.groups);
  const Node depth = product(joined({what.other.shape()[1]}, spatial(what.other)));
  const Node windows = reshape(windows_of(what), {pixels, groups, depth});
  const Node filters = reshape(channels_last(what.other), {groups, outputs, depth});
  Node sums;
  if (is_one(outputs)) {
    sums = depthwise(windows, filters, call.dtype());
  } else {
    const Nodes shape{pixels, groups, outputs, depth};
    sums = reduce(Op::Add,
                  spread(unsqueeze(windows, 2), call.dtype(), shape) *
                      spread(packed(filters, call.dtype(), target), call.dtype(), shape),
                  {3});
  }
  return move_axis(reshape(sums, joined(places, {call.shape()[1]})), call.rank() - 1, 1);
}

/// Into how many parts to cut the batch, since a small weight has too few tiles to share out.
std::int64_t parts_of_batch(const Node& batch, const Node& results, const Target& target) {
  if (!batch.is(Op::Const) || !results.is(Op::Const)) return 1;
  std::int64_t parts = std::min({batch.number(), std::int64_t{4} * target.processors,
                                 kMostPartialSums / std::max<std::int64_t>(results.number(), 1)});
  while (parts > 1 && batch.number() % parts != 0) --parts;
  return std::max<std::int64_t>(parts, 1);
}

/// Windows as memory with aligned rows. Copying them in this order moves runs of channels, and transposes nothing.
Node as_matrix(const Node& rows, int unit) {
  const Node& length = rows.shape().back();
  const Node whole =
      pad(rows, rows.rank() - 1, simplify(ir::ceil_div(length, unit) * unit), ir::constant(rows.dtype(), 0));
  const bool is_copy = whole != rows || product(under_views(rows).shape()) != product(rows.shape());
  return is_copy ? crop(stored(whole), rows.shape()) : rows;
}

Node weight_gradient(const Node& call, const Correlation& what, const Target& target) {
  const Node& batch = what.x.shape()[0];
  const MatrixRow* row = resolve_matrix(target.matrix, what.x.dtype(), what.x.dtype(), call.dtype());
  // A copy engine needs a plain matrix, whose long sum is split like any other.
  const bool by_engine = row != nullptr && row->scope == MatrixScope::Group;
  const std::int64_t count = by_engine ? 1 : parts_of_batch(batch, product(call.shape()), target);
  const Node parts = index(count);
  const Node pixels = product(joined({simplify(batch / count)}, counts_of(what.sweeps)));
  const Node groups = index(what.groups);
  const Node outputs = simplify(call.shape()[0] / what.groups);
  const Nodes filter = joined(spatial(call), {call.shape()[1]});
  const Node depth = product(filter);

  const Nodes shape{parts, pixels, depth, groups, outputs};
  Node rows = reshape(windows_of(what), {parts, pixels, groups, depth});
  if (by_engine) rows = as_matrix(rows, target.copy_engine.alignment / size_of(rows.dtype()));
  const Node windows = unsqueeze(move_axis(rows, 2, 3), 4);
  const Node seeds = reshape(with_contiguous_rows(channels_last(what.other)), with_extent(shape, 2, index(1)));
  Node sums = reduce(Op::Add, spread(windows, call.dtype(), shape) * spread(seeds, call.dtype(), shape), {1});
  sums = stored(sums);
  if (count > 1) sums = stored(reduce(Op::Add, sums, {0}));
  const Node by_output = move_axis(reshape(sums, joined(filter, {call.shape()[0]})), call.rank() - 1, 0);
  return move_axis(by_output, call.rank() - 1, 1);
}

}  // namespace

Node lower_convolution(const Node& call, const Target& target) {
  Correlation what = correlation_of(call);
  // Integers that were widened are stored as they were, which also tells the product how few bits they have.
  for (Node* operand : {&what.x, &what.other}) {
    const bool widens = operand->is(Op::Cast) && is_integer(operand->dtype()) && is_integer((*operand)[0].dtype()) &&
                        size_of((*operand)[0].dtype()) < size_of(operand->dtype());
    if (widens) *operand = Node((*operand)[0]);
  }
  const auto is_empty = [](const Node& x) { return ir::is_constant(product(x.shape()), 0); };
  if (is_empty(call) || is_empty(what.x) || is_empty(what.other))
    return spread(ir::constant(call.dtype(), 0), call.dtype(), call.shape());
  if (Node gathered = convolve_on_unit(call, target)) return gathered;
  return what.gives_weight ? weight_gradient(call, what, target) : forward(call, what, target);
}

}  // namespace pellucid::schedule
