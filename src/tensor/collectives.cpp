// The collectives across processes.

#include "ops/collectives.h"

#include "base/fail.h"
#include "collectives/world.h"
#include "ops/calls.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "pellucid/base/decisions.h"
#include "pellucid/device/backend.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/tensor/distributed.h"
#include "pellucid/tensor/jit.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"

namespace pellucid::distributed {
namespace {

using collectives::world;
using ir::Node;
using ir::Nodes;
using ir::Op;

/// A lazy collective would run only in the processes that read it, and again for each graph that holds it.
template <class Build>
Tensor collective(std::string_view op, const Tensor& x, const Build& build) {
  Builder builder(op);
  const Node operand = builder.node(x);
  if (is_eager()) ops::restart_turns();
  Tensors result;
  result.push_back(builder.tensor(build(operand)));
  if (!world().is_alone()) evaluate_if_eager(result);
  return result.front();
}

/// `reduce` gets the op that combines, and the operand in the type that it is combined in.
template <class Reduce>
Node combined(std::string_view op, const Node& x, Combine combine, const Reduce& reduce) {
  if (combine == Combine::Mean && !is_float(x.dtype()))
    fail<TypeError>("{}: a mean takes floats, not {}", op, name_of(x.dtype()));
  if (combine == Combine::Sum && x.dtype() == DType::Bool)
    fail<TypeError>("{}: a sum does not take bools. Use max, or convert them with astype.", op);
  if (world().is_alone()) return x;
  // The kernel that fills a bucket can divide on the way.
  if (combine == Combine::Mean)
    return ops::convert(reduce(Op::Add, ops::widen(x) / static_cast<double>(world_size())), x.dtype());
  return reduce(combine == Combine::Sum ? Op::Add : combine == Combine::Max ? Op::Max : Op::Min, x);
}

Node all_reduced(const Node& x, Combine combine) {
  return combined("all_reduce", x, combine,
                  [](Op op, const Node& wide) { return ops::all_reduce(op, wide, ops::world()); });
}

/// By the bounds of its shape, which all processes share.
double most_bytes(const Node& x) {
  double bytes = size_of(x.dtype());
  for (const Node& extent : x.shape()) bytes *= static_cast<double>(extent.max());
  return bytes;
}

void reduce_bucket(std::span<const Tensor> bucket, Combine combine, double bytes, Tensors& results) {
  Builder builder("all_reduce");
  Nodes operands;
  Nodes flat;
  for (const Tensor& x : bucket) flat.push_back(ops::flatten(operands.emplace_back(builder.node(x))));
  const Node total = all_reduced(bucket.size() == 1 ? operands[0] : ops::concat("all_reduce", flat, 0), combine);
  Node start = ir::index(0);
  for (std::size_t i = 0; i < bucket.size(); ++i) {
    const Node& count = flat[i].shape()[0];
    const Node part = bucket.size() == 1 ? total : ops::slice_axis(total, 0, start, count);
    results.push_back(builder.tensor(ops::reshape(part, operands[i].shape())));
    start = ir::simplify(start + count);
  }
  publish({.site = "collective",
           .op = "all_reduce",
           .chose = fmt::format("a bucket of {} tensors", bucket.size()),
           .instead_of = "a collective for each",
           .because = "they are neighbours of one type",
           .required = static_cast<std::int64_t>(std::min(bytes, 0x1p62))});
}

}  // namespace

int rank() { return world().rank(); }
int world_size() { return world().size(); }
int local_rank() { return world().local_rank(); }

std::string local_device() {
  const Device& first = default_device();
  const bool numbered = first.name().find_first_of(":,") != std::string::npos;
  const int ordinal = numbered ? 0 : local_rank() % std::max(first.backend().traits().siblings, 1);
  return ordinal == 0 ? first.name() : device(fmt::format("{}:{}", first.name(), ordinal)).name();
}

void barrier() {
  if (is_capturing()) fail<ValueError>("barrier: a jitted function would not repeat it. Call it outside.");
  world().barrier();
}

Tensor all_reduce(const Tensor& x, Combine combine) {
  return collective("all_reduce", x, [&](const Node& node) { return all_reduced(node, combine); });
}

Tensor all_gather(const Tensor& x, int axis) {
  return collective("all_gather", x, [&](const Node& node) {
    axis = ops::normal_axis("all_gather", axis, node.rank());
    if (world().is_alone()) return node;
    const Node rows = ops::move_axis(node, axis, 0);
    const Nodes shape = ops::with_extent(rows.shape(), 0, ir::simplify(rows.shape()[0] * world_size()));
    return ops::move_axis(ops::all_gather(rows, shape, ops::world()), 0, axis);
  });
}

Tensor reduce_scatter(const Tensor& x, Combine combine, int axis) {
  return collective("reduce_scatter", x, [&](const Node& node) {
    axis = ops::normal_axis("reduce_scatter", axis, node.rank());
    const Node& extent = node.shape()[axis];
    ops::require(ir::eq(extent % world_size(), 0), [&] {
      return fmt::format("reduce_scatter: axis {} of {} does not divide among {} processes", axis,
                         ops::describe(node.shape()), world_size());
    });
    return combined("reduce_scatter", node, combine, [&](Op op, const Node& wide) {
      const Node rows = ops::move_axis(wide, axis, 0);
      const Nodes shape = ops::with_extent(rows.shape(), 0, ir::simplify(extent / world_size()));
      return ops::move_axis(ops::reduce_scatter(op, rows, shape, ops::world()), 0, axis);
    });
  });
}

Tensor broadcast(const Tensor& x, int root) {
  if (root < 0 || root >= world_size())
    fail<ValueError>("broadcast: the root is {}, but the ranks are 0 to {}", root, world_size() - 1);
  return collective("broadcast", x, [&](const Node& node) {
    if (world().is_alone()) return node;
    if (!ops::is_differentiating() || !is_float(node.dtype())) return ops::broadcast(node, root, ops::world());
    // As a sum it has the right gradient: that of all processes at the root, and none elsewhere.
    return ops::all_reduce(Op::Add, ir::where(ir::boolean(rank() == root), node, ops::like(node, -0.0)), ops::world());
  });
}

Tensors all_reduce(const Tensors& tensors, Combine combine, const BucketOptions& buckets) {
  if (buckets.bytes < 0) fail<ValueError>("all_reduce: a bucket cannot have {} bytes", buckets.bytes);
  Tensors results;
  if (world().is_alone()) {
    for (const Tensor& x : tensors) results.push_back(all_reduce(x, combine));
    return results;
  }
  if (is_eager()) ops::restart_turns();
  for (std::size_t first = 0, end = 0; first < tensors.size(); first = end) {
    const auto fits = [&](const Tensor& x) {
      return x.dtype() == tensors[first].dtype() && x.device() == tensors[first].device();
    };
    double bytes = 0;
    do {
      bytes += most_bytes(tensors[end++].node());
    } while (end < tensors.size() && bytes < static_cast<double>(buckets.bytes) && fits(tensors[end]));
    reduce_bucket(std::span(tensors).subspan(first, end - first), combine, bytes, results);
  }
  evaluate_if_eager(results);
  return results;
}

}  // namespace pellucid::distributed
