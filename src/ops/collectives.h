#pragma once

#include "ops/check.h"

/// Collectives, and the other ops that place a tensor. `group` lists Device nodes.
namespace pellucid::ops {

Node device_node(const std::string& name);
/// The group of all processes.
Nodes world();

constexpr bool is_collective(Op op) { return op >= Op::AllReduce && op <= Op::Broadcast; }
Nodes group_of(const Node& collective);
/// Whether the node is a collective of the world.
bool crosses_processes(const Node& node);

/// These two combine 16-bit floats, bools and narrow integers in 32 bits.
Node all_reduce(Op combine, const Node& x, const Nodes& group);
Node reduce_scatter(Op combine, const Node& x, const Nodes& shape, const Nodes& group);
Node all_gather(const Node& x, const Nodes& shape, const Nodes& group);
Node broadcast(const Node& x, int root, const Nodes& group);

/// Processes build graphs of their own, which may differ. They agree only on the order in which their programs ask for
/// collectives. So the operand of each is After(x, turn), which also keeps two collectives of equal values apart.
std::int64_t turn_of(const Node& collective);
/// Counts this thread's turns from 0 again, so that the next graph may equal an earlier one.
void restart_turns();

/// Call{"placed_like"}(x, other): x, sharded as `other` is. They have one shape.
Node placed_like(const Node& x, const Node& other);
bool is_placed_like(const Node& node);

}  // namespace pellucid::ops
