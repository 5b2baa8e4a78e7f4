#include "ops/collectives.h"

#include <algorithm>

#include "ops/calls.h"
#include "ops/promotion.h"

namespace pellucid::ops {
namespace {

constexpr const char* kWorld = "world";
constexpr const char* kPlacedLike = "placed_like";

thread_local std::int64_t next_turn = 0;

Node collective(Op kind, const Node& x, const Node& shape, const Nodes& group, ir::Argument argument) {
  Nodes sources{group == world() ? Node(Op::After, x.type(), {x, ir::index(next_turn++)}) : x};
  if (shape) sources.push_back(shape);
  sources.insert(sources.end(), group.begin(), group.end());
  return {kind, x.dtype(), std::move(sources), std::move(argument)};
}

Node combining(Op kind, Op combine, const Node& x, const Node& shape, const Nodes& group) {
  const DType wide = is_float(x.dtype()) || size_of(x.dtype()) >= 4 ? widened(x.dtype()) : DType::Int32;
  return convert(collective(kind, convert(x, wide), shape, group, ir::ReduceInfo{combine, {}}), x.dtype());
}

}  // namespace

Node device_node(const std::string& name) { return ir::statement(Op::Device, {}, name); }

Nodes world() { return {device_node(kWorld)}; }

Nodes group_of(const Node& collective) {
  return {std::ranges::find(collective.sources(), Op::Device, &Node::op), collective.sources().end()};
}

bool crosses_processes(const Node& node) { return is_collective(node.op()) && group_of(node) == world(); }

Node all_reduce(Op combine, const Node& x, const Nodes& group) {
  return combining(Op::AllReduce, combine, x, {}, group);
}

Node reduce_scatter(Op combine, const Node& x, const Nodes& shape, const Nodes& group) {
  return combining(Op::ReduceScatter, combine, x, ir::tuple(shape), group);
}

Node all_gather(const Node& x, const Nodes& shape, const Nodes& group) {
  return collective(Op::AllGather, x, ir::tuple(shape), group, {});
}

Node broadcast(const Node& x, int root, const Nodes& group) {
  return collective(Op::Broadcast, x, {}, group, std::int64_t{root});
}

std::int64_t turn_of(const Node& collective) {
  const Node& operand = collective[0];
  return operand.is(Op::After) && operand.size() == 2 ? ir::integer_of(operand[1]).value_or(0) : 0;
}

void restart_turns() { next_turn = 0; }

Node placed_like(const Node& x, const Node& other) {
  return x.rank() == 0 ? x : Node(Op::Call, x.dtype(), {x, other}, std::string(kPlacedLike));
}

bool is_placed_like(const Node& node) { return is_call(node, kPlacedLike); }

}  // namespace pellucid::ops
