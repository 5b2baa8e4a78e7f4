#include "tensor/placing.h"

#include <algorithm>

#include "base/fail.h"
#include "collectives/partition.h"
#include "collectives/stored.h"
#include "ops/collectives.h"
#include "ops/promotion.h"
#include "pellucid/tensor/distributed.h"
#include "pellucid/tensor/graph.h"
#include "pellucid/tensor/jit.h"
#include "tensor/evaluate.h"

namespace pellucid {

using ir::Node;
using ir::Op;

Device* common_device(Device& a, Device& b) {
  if (&a == &b || std::ranges::count(members_of(a), &b) != 0) return &a;
  return std::ranges::count(members_of(b), &a) != 0 ? &b : nullptr;
}

namespace distributed {
namespace {

/// A tensor on the group, whose node `place` makes from that of `x`. An executable of a group takes inputs from any
/// device, so `x` may come from anywhere.
template <class Place>
Tensor placed(const Tensor& x, Device& group, const Place& place) {
  Contents contents = Cell::of(x).read();
  contents.node = place(ops::convert(contents.node, x.dtype()));
  Tensors result;
  result.push_back(Cell::tensor({.node = std::move(contents.node),
                                 .device = &group,
                                 .policy = contents.policy.value_or(current_numerics()),
                                 .depth = contents.depth + 1}));
  evaluate_if_eager(result);  // So its data moves once, and when the program says.
  return result.front();
}

Node with_devices(Op op, const Node& x, Device& group, ir::Argument argument = {}) {
  ir::Nodes sources{x};
  for (const Device* member : members_of(group)) sources.push_back(ops::device_node(member->name()));
  return {op, x.dtype(), std::move(sources), std::move(argument)};
}

}  // namespace

Tensor replicate(const Tensor& x, const std::vector<std::string>& devices) {
  Device& group = group_of(devices);
  if (!is_group(group)) return x.to(group.name());
  return placed(x, group, [&](const Node& node) { return with_devices(Op::Copy, node, group); });
}

Tensor shard(const Tensor& x, const std::vector<std::string>& devices, int axis) {
  Device& group = group_of(devices);
  axis = ops::normal_axis("shard", axis, x.ndim());
  if (!is_group(group)) return x.to(group.name());
  return placed(x, group, [&](const Node& node) {
    const auto members = static_cast<int>(members_of(group).size());
    const Node& extent = node.shape()[axis];
    if (!ir::is_constant(extent, 0) && !collectives::divides(node.shape(), {axis}, members)) {
      fail<ValueError>("shard: axis {} of {} does not divide among {} devices.{}", axis, ops::describe(node.shape()),
                       members, extent.is(Op::Const) ? "" : " Give its Dim a multiple_of.");
    }
    return with_devices(Op::Shard, node, group, std::int64_t{axis});
  });
}

Tensor place_like(const Tensor& x, const Tensor& other) {
  if (x.shape() != other.shape())
    fail<ValueError>("place_like: the shapes {} and {} differ", to_string(x.shape()), to_string(other.shape()));
  Device& group = device(other.device());
  if (!is_group(group)) return x.to(group.name());
  return placed(x, group, [&](const Node& node) {
    return node.rank() == 0 ? with_devices(Op::Copy, node, group) : ops::placed_like(node, other.node());
  });
}

Sharding sharding_of(const Tensor& x) {
  Device& group = device(x.device());
  Sharding sharding;
  for (const Device* member : members_of(group)) sharding.devices.push_back(member->name());
  if (!is_group(group)) return sharding;
  if (is_capturing()) fail<ValueError>("sharding_of: a jitted function is captured before its shardings are known");
  const BoundGraph graph = bind_graph({x});
  collectives::Given given(graph.inputs.size());
  for (const Node& param : ir::find_all(graph.outputs, Op::Param))
    given[param.number()] = collectives::split_of(*graph.inputs[param.number()], group, param.shape(), {});
  const collectives::Split split =
      collectives::splits_of(graph.outputs, given, static_cast<int>(sharding.devices.size())).front();
  if (!split.is_whole()) sharding.axis = split.axis;
  sharding.blocks = split.rounds;
  return sharding;
}

Tensors pieces(const Tensor& x) {
  Device& group = device(x.device());
  if (!is_group(group)) return {x};
  const ir::Nodes shape = x.node().shape();
  BufferPtr buffer = materialize("pieces", x);
  const std::optional<collectives::Split> split = collectives::split_of(*buffer, group, shape, {});
  if (!split) {
    const BufferPtr stored = std::exchange(buffer, group.create_buffer(buffer->size(), buffer->dtype()));
    pieces_of(*buffer).copy_from(*stored);
  }
  const std::vector<BufferPtr>& parts = pieces_of(*buffer).pieces();
  const ir::Nodes own =
      collectives::piece_shape(shape, split.value_or(collectives::Split{}), static_cast<int>(parts.size()));
  Tensors tensors;
  for (const BufferPtr& part : parts) tensors.push_back(Cell::tensor(contents_of(part, own)));
  return tensors;
}

}  // namespace distributed
}  // namespace pellucid
