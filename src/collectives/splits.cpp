#include "collectives/splits.h"

#include <algorithm>

#include "ops/calls.h"
#include "ops/collectives.h"
#include "ops/convolution.h"
#include "ops/movement.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::collectives {
namespace {

using Splits = std::vector<Split>;

constexpr Split kWhole;

/// Whether the window of a Slice or an Update is all of an axis.
bool covers(const Node& node, const Node& starts, const Node& window, int axis) {
  return window.shape()[axis] == node[0].shape()[axis] && ir::is_constant(starts[axis], 0) &&
         node.as<Ints>()[axis] == 1;
}

/// The first two axes of a convolution are those of a matrix product. Its groups tie the channels together.
std::optional<Splits> for_convolution(const Node& call, Split result) {
  const ops::Correlation what = ops::correlation_of(call);
  const Split first{0, result.rounds};
  const Split second{1, result.rounds};
  if (result.axis == 0 && !what.gives_weight) return Splits{first, kWhole};
  if (result.axis > 1 || what.groups != 1) return std::nullopt;
  if (!what.gives_weight) return Splits{kWhole, first};
  return result.axis == 0 ? Splits{kWhole, second} : Splits{second, kWhole};
}

std::optional<Splits> operands_for(const Node& node, Split result, int members) {
  const int axis = result.axis;
  Splits same;
  for (const Node& operand : operands_of(node)) same.push_back(operand.rank() == 0 ? kWhole : result);
  const auto same_if = [&](bool passes) { return passes ? std::optional(same) : std::nullopt; };
  switch (node.op()) {
    case Op::Reshape: {
      const std::optional<Split> source = reshaped(node.shape(), result, node[0].shape(), members);
      return source ? std::optional(Splits{*source}) : std::nullopt;
    }
    case Op::Expand: return ops::is_one(node[0].shape()[axis]) ? Splits{kWhole} : same;
    case Op::Permute: return Splits{Split{static_cast<int>(node.as<Ints>()[axis]), result.rounds}};
    case Op::Slice: return same_if(covers(node, node[1], node, axis));
    case Op::Update: return same_if(covers(node, node[2], node[1], axis));
    case Op::Concat: return same_if(axis != node.number());
    case Op::Gather: return axis == node.number() ? Splits{kWhole, result} : same;
    case Op::Scatter: return axis == 0 ? std::nullopt : std::optional(Splits{result, kWhole, result});
    case Op::Scan:
    case Op::Sort: return same_if(axis != node.rank() - 1);
    case Op::AllGather:
    case Op::ReduceScatter: return same_if(axis != 0);
    case Op::Call:
      if (ops::is_call(node, "convolution")) return for_convolution(node, result);
      return same_if(!ops::streamed_kind(node) || axis < node.rank() - 2);
    case Op::After:
    case Op::Reduce:
    case Op::AllReduce:
    case Op::Broadcast: return same;
    default: return same_if(ir::is_arithmetic(node.op()));
  }
}

bool is_zeros(const Node& x) {
  const Node* at = &x;
  while (is_view(*at)) at = &(*at)[0];
  return ir::is_constant(*at, 0);
}

/// For an op that reduces along the operand's split axis.
std::optional<Way> partial_way(const Node& node, std::size_t operand, Split given) {
  if (node.is(Op::Reduce)) return Way{kWhole, {given}, node.as<ir::ReduceInfo>().op};
  if (node.is(Op::Scatter) && node.as<ir::ReduceInfo>().op == Op::Add && operand != 0 && is_zeros(node[0]))
    return Way{kWhole, {kWhole, given, given}, Op::Add};
  if (!ops::is_call(node, "convolution")) return std::nullopt;
  const ops::Correlation what = ops::correlation_of(node);
  const bool summed = what.gives_weight ? given.axis == 0 : given.axis == 1 && what.groups == 1;
  return summed ? std::optional(Way{kWhole, {given, given}, Op::Add}) : std::nullopt;
}

/// Extents that only a call shows to be equal may differ in what is known to divide them.
bool divides_operands(const Node& node, const Splits& splits, int members) {
  return std::ranges::equal(operands_of(node), splits,
                            [&](const Node& operand, Split split) { return divides(operand.shape(), split, members); });
}

}  // namespace

std::optional<Way> way_to(const Node& node, Split result, int members) {
  if (result.is_whole()) return Way{result, Splits(operands_of(node).size()), {}};
  if (!divides(node.shape(), result, members)) return std::nullopt;
  std::optional<Splits> operands = operands_for(node, result, members);
  if (operands && node.is(Op::After)) std::fill(operands->begin() + 1, operands->end(), kWhole);
  if (!operands || !divides_operands(node, *operands, members)) return std::nullopt;
  return Way{result, std::move(*operands), {}};
}

std::optional<Way> way_from(const Node& node, std::size_t operand, Split given, int members) {
  if (node.is(Op::Reshape)) {
    const std::optional<Split> result = reshaped(node[0].shape(), given, node.shape(), members);
    return result ? std::optional(Way{*result, {given}, {}}) : std::nullopt;
  }
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (auto way = way_to(node, {axis, given.rounds}, members); way && way->operands[operand] == given) return way;
  }
  std::optional<Way> partial = partial_way(node, operand, given);
  return partial && divides_operands(node, partial->operands, members) ? partial : std::nullopt;
}

bool divides(const Nodes& shape, Split split, int members) {
  if (split.is_whole()) return true;
  const std::int64_t divisor = ir::known_divisor(shape[split.axis]);
  return divisor != 0 && divisor % (split.rounds * members) == 0;
}

std::optional<Split> reshaped(const Nodes& from, Split split, const Nodes& to, int members) {
  const Node rounds = rounds_of(from, split);
  for (int axis = 0; axis < std::ssize(to); ++axis) {
    const Node outer = rounds_of(to, {axis});
    const Node quotient = ir::is_constant(outer, 0) ? Node() : ir::exact_quotient(rounds, outer);
    const Split found{axis, quotient ? ir::integer_of(quotient).value_or(0) : 0};
    if (found.rounds > 0 && divides(to, found, members)) return found;
  }
  return std::nullopt;
}

Nodes piece_shape(const Nodes& shape, Split split, int members) {
  return split.is_whole() ? shape : ops::with_extent(shape, split.axis, ir::simplify(shape[split.axis] / members));
}

Node rounds_of(const Nodes& shape, Split split) {
  if (split.is_whole()) return ir::index(0);
  Nodes factors(shape.begin(), shape.begin() + split.axis);
  factors.push_back(ir::index(split.rounds));
  return ir::product(factors);
}

}  // namespace pellucid::collectives
