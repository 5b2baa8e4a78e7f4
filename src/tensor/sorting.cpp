#include "pellucid/tensor/sorting.h"

#include "base/fail.h"
#include "ops/movement.h"
#include "ops/sort.h"
#include "pellucid/tensor/array.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"

namespace pellucid {

using ir::Node;

Tensor sort(const Tensor& x, const SortOptions& options) {
  return map_node("sort", x, [&](const Node& node) {
    return ops::take_along_axis(node, ops::argsort("sort", node, options.axis, options.descending), options.axis);
  });
}

Tensor argsort(const Tensor& x, const SortOptions& options) {
  return map_node("argsort", x,
                  [&](const Node& node) { return ops::argsort("argsort", node, options.axis, options.descending); });
}

Topk topk(const Tensor& x, const Size& k, const TopkOptions& options) {
  Builder builder("topk");
  const Node node = builder.node(x);
  const int axis = ops::normal_axis("topk", options.axis, node.rank());
  ops::require(ir::le(0, k.node()) & ir::le(k.node(), node.shape()[axis]), [&] {
    return fmt::format("topk: axis {} of {} does not have {} elements", axis, ops::describe(node.shape()),
                       to_string(k));
  });
  const Node indices = ops::slice_axis(ops::argsort("topk", node, axis, options.largest), axis, ir::index(0), k.node());
  return {builder.tensor(ops::gather(node, indices, axis)), builder.tensor(indices)};
}

Tensor searchsorted(const Tensor& haystack, const Tensor& needles, const SearchOptions& options) {
  Builder builder("searchsorted");
  const ir::Nodes both =
      builder.promoted({options.sorter.defined() ? take(haystack, options.sorter) : haystack, needles});
  return builder.tensor(ops::searchsorted(both[0], both[1], options.side == Side::Right));
}

Tensor isin(const Tensor& x, const Tensor& set) {
  if (x.is_number() || set.is_number()) return x.is_number() ? any(x == set) : x == set;
  return any(expand_dims(x, -1) == reshape(set, {set.size()}), {.axis = -1});
}

Tensors nonzero(const Tensor& x) {
  if (x.ndim() == 0) fail<ValueError>("nonzero: needs a tensor with an axis");
  const BufferPtr buffer = materialize("selecting by a mask or by value", astype(x, DType::Bool));
  std::vector<char> flags(x.size().value());
  buffer->copy_out(flags.data(), flags.size());
  std::vector<std::int64_t> rest;
  for (std::int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i] != 0) rest.push_back(i);
  }
  Tensors positions(x.ndim());
  std::vector<std::int64_t> digits(rest.size());
  for (int axis = x.ndim() - 1; axis >= 0; --axis) {
    const std::int64_t extent = x.shape(axis).value();
    for (std::size_t i = 0; i < rest.size(); ++i) digits[i] = std::exchange(rest[i], rest[i] / extent) % extent;
    positions[axis] = asarray(digits, {digits.size()}, {.device = buffer->device().name()});
  }
  return positions;
}

Unique unique_all(const Tensor& x) {
  const Tensor flat = reshape(x, {x.size()});
  const Tensor order = argsort(flat);
  const Tensor sorted = take(flat, order);
  const Tensor changes = sorted[Slice{.start = 1}] != sorted[Slice{.stop = -1}];
  const Tensor is_first = pad(changes, {{x.size().at_most(1), 0}}, true);
  const Tensor starts = nonzero(is_first).front();
  Tensor inverse = zeros_like(order);
  inverse.set({order}, cumulative_sum(is_first) - 1);
  return {.values = take(sorted, starts),
          .indices = take(order, starts),
          .inverse_indices = reshape(inverse, x.shape()),
          .counts = diff(starts, {.append = x.size()})};
}

Tensor unique_values(const Tensor& x) { return unique_all(x).values; }

}  // namespace pellucid
