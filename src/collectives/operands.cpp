#include "collectives/operands.h"

#include <algorithm>

#include "ops/calls.h"
#include "ops/collectives.h"
#include "ops/movement.h"
#include "ops/rebuild.h"
#include "ops/reduce.h"
#include "symbolic/coordinates.h"

namespace pellucid::collectives {

std::span<const Node> operands_of(const Node& node) {
  const std::span<const Node> sources = node.sources();
  switch (node.op()) {
    case Op::Const:
    case Op::Symbol:
    case Op::Param:
    case Op::Buffer:
    case Op::Iota: return {};
    case Op::After:
    case Op::Scatter: return sources;
    case Op::Concat:
    case Op::Custom: return sources.subspan(1);
    case Op::Gather:
    case Op::Update: return sources.first(2);
    case Op::Call:
      if (ops::streamed_kind(node)) return sources.subspan(1);
      return ops::is_call(node, "convolution") ? sources.subspan(1, 2) : sources.first(1);
    default: return ir::is_arithmetic(node.op()) ? sources : sources.first(1);
  }
}

Node with_operands(const Node& node, const Nodes& operands, const Nodes& shape) {
  const std::span<const Node> before = operands_of(node);
  if (shape == node.shape() && std::ranges::equal(operands, before)) return node;
  switch (node.op()) {
    case Op::After: return node.with_sources(operands);
    case Op::Reshape: return ops::reshape(operands[0], shape);
    case Op::Expand: return ops::broadcast_to("expand", operands[0], shape);
    case Op::Slice: return ops::slice(operands[0], node[1].sources(), shape, node.as<Ints>());
    case Op::Reduce: return ops::reduce(node.as<ir::ReduceInfo>().op, operands[0], node.as<ir::ReduceInfo>().axes);
    case Op::Call:
      if (ops::streamed_kind(node)) return ops::rebuilt_attention(node, operands);
      if (ops::is_call(node, "convolution")) return ops::rebuilt_convolution(node, operands[0], operands[1]);
      return node.with_sources(operands);
    default: break;
  }
  Nodes sources = node.sources();
  std::ranges::copy(operands, sources.begin() + (before.data() - node.sources().data()));
  if (node.is(Op::Concat)) sources[0] = ir::tuple(shape);
  if (node.is(Op::AllGather) || node.is(Op::ReduceScatter)) sources[1] = ir::tuple(shape);
  return node.with_sources(std::move(sources));
}

Nodes tensors_of(const Node& outputs) {
  Nodes order = ir::toposort(outputs);
  ir::NodeSet needed(outputs.sources().begin(), outputs.sources().end());
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!needed.contains(*node)) continue;
    for (const Node& operand : operands_of(*node)) needed.insert(operand);
    if (ops::is_placed_like(*node)) needed.insert((*node)[1]);
  }
  std::erase_if(order, [&](const Node& node) { return !needed.contains(node); });
  return order;
}

bool is_view(const Node& node) { return ir::is_movement(node.op()) && !node.is(Op::Concat) && !node.is(Op::Gather); }

double bytes_of(const Node& tensor) {
  double bytes = tensor.dtype() < DType::Index ? size_of(tensor.dtype()) : sizeof(std::int64_t);
  for (const Node& extent : tensor.shape()) bytes *= static_cast<double>(ir::typical(extent));
  return bytes;
}

}  // namespace pellucid::collectives
