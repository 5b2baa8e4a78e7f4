#include "schedule/constants.h"

#include <algorithm>

#include "ops/collectives.h"
#include "ops/movement.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/arrange.h"
#include "schedule/movement.h"
#include "schedule/packing.h"
#include "schedule/recognize.h"
#include "schedule/survey.h"
#include "tile/blocked_plan.h"
#include "tile/contraction.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

std::span<const Node> tensors_in(const Node& node) {
  if (ops::is_collective(node.op())) return std::span(node.sources()).first(1);
  return is_stored(node) ? node.sources() : operands_of(node);
}

/// For each node that is the same in every call, about how many bytes of constant Params it is computed from.
NodeMap<double> find_constants(const Node& outputs, const std::vector<int>& slots) {
  const std::unordered_set<int> given(slots.begin(), slots.end());
  NodeMap<double> bytes;
  for (const Node& node : toposort(outputs)) {
    const bool pure = node.op() <= Op::Call || node.is(Op::Reduce) || node.is(Op::Scan) || node.is(Op::Sort);
    if (!pure || node.is(Op::Symbol) || node.is(Op::After) || node.is(Op::Custom)) continue;
    if (!std::ranges::all_of(node.sources(), [&](const Node& source) { return bytes.contains(source); })) continue;
    if (node.is(Op::Param)) {
      if (given.contains(static_cast<int>(node.number()))) bytes.emplace(node, typical_bytes(node));
      continue;
    }
    double total = 0;
    for (const Node& operand : tensors_in(node)) total += bytes.at(operand);
    bytes.emplace(node, total);
  }
  return bytes;
}

/// A product whose columns come from a constant.
struct Weighted {
  int side = 0;  ///< Which factor that is.
  Node weight;   ///< That factor before it is broadcast.
  Ints stack;    ///< The axes of the product, by their part in it. Those of the rows are with the stack's.
  Ints columns;
  Ints depth;
};

std::optional<Weighted> find_weight(const Node& node, const NodeMap<double>& constants, const Target& target) {
  if (!node.is(Op::Reduce) || node.as<ReduceInfo>().op != Op::Add || !node[0].is(Op::Mul) || constants.contains(node))
    return std::nullopt;
  const Node& terms = node[0];
  if (!terms[0].is(Op::Expand) || !terms[1].is(Op::Expand)) return std::nullopt;
  Weighted found{.side = constants.contains(terms[0][0]) ? 0 : 1};
  found.weight = terms[found.side][0];
  const Node& other = terms[1 - found.side][0];
  if (!constants.contains(found.weight) || constants.at(found.weight) == 0 || typical_bytes(found.weight) == 0)
    return std::nullopt;
  const Node& base = under_views(found.weight);
  if (is_stored(base.is(Op::Cast) ? under_views(base[0]) : base)) return std::nullopt;

  const Ints& summed = node.as<ReduceInfo>().axes;
  Nodes rows;
  Nodes columns;
  bool ends_in_columns = false;
  for (int axis = 0; axis < node.rank(); ++axis) {
    const Node& extent = terms.shape()[axis];
    const bool own = !is_constant(found.weight.shape()[axis], 1);
    if (std::ranges::count(summed, axis) != 0) {
      if (found.weight.shape()[axis] != extent) return std::nullopt;
      found.depth.push_back(axis);
      continue;
    }
    const bool column = own && is_constant(other.shape()[axis], 1);
    (column ? found.columns : found.stack).push_back(axis);
    if (column) columns.push_back(extent);
    if (!own) rows.push_back(extent);
    if (!is_constant(extent, 1)) ends_in_columns = column;
  }
  const bool gains = ends_in_columns && columns.size() == 1 &&
                     tile::worth_tiling(node.dtype(), product(rows), columns[0]) &&
                     tile::panel_width(columns[0].number(), node.dtype(), target) != 0;
  return gains ? std::optional(found) : std::nullopt;
}

Node with_packed_weight(const Node& reduce, const Weighted& found, const Target& target) {
  Ints order;
  Nodes matrices;
  for (const Ints& axes : {found.stack, found.columns, found.depth}) {
    Nodes extents;
    for (const std::int64_t axis : axes) extents.push_back(found.weight.shape()[axis]);
    order.insert(order.end(), axes.begin(), axes.end());
    matrices.push_back(product(extents));
  }
  // A weight that was widened is packed in its own type.
  const Node& base = under_views(found.weight);
  const bool narrow = base.is(Op::Cast) && is_half(base[0].dtype());
  const Node ordered = ops::permute(narrow ? cast(found.weight, base[0].dtype()) : found.weight, order);
  const Node copy = ops::reshape(packed(ops::reshape(ordered, matrices), reduce.dtype(), target), ordered.shape());
  Nodes factors = reduce[0].sources();
  factors[found.side] = expand(cast(ops::permute(copy, ops::inverse(order)), reduce.dtype()), reduce[0].shape());
  return reduce.with_sources({reduce[0].with_sources(factors), reduce[1]});
}

/// Rewrites a graph, and keeps what `origin` says of its nodes.
Node rewrite_with_origins(const Node& outputs, NodeMap<Node>& origin,
                          const std::function<Node(const Node& node, Nodes sources)>& visit) {
  NodeMap<Node> next;
  Node result = transform(outputs, [&](const Node& node, Nodes sources) {
    Node rewritten = visit(node, std::move(sources));
    const auto earlier = origin.find(node);
    if (earlier != origin.end() || rewritten != node)
      next.emplace(rewritten, earlier != origin.end() ? earlier->second : node);
    return rewritten;
  });
  origin = std::move(next);
  return result;
}

/// A weight that is also read as it is, such as a tied embedding, stays as it is, so that it is not held twice.
Node pack_weights(const Node& outputs, const NodeMap<double>& constants, NodeMap<Node>& origin, const Target& target) {
  NodeMap<Weighted> products;
  NodeSet weights;
  for (const Node& node : toposort(outputs)) {
    if (const auto found = find_weight(node, constants, target)) {
      products.emplace(node, *found);
      weights.insert(node[0][found->side]);
    }
  }
  const Nodes elsewhere = toposort(outputs, [&](const Node& node) { return !weights.contains(node); });
  const NodeSet read_elsewhere(elsewhere.begin(), elsewhere.end());
  return rewrite_with_origins(outputs, origin, [&](const Node& node, Nodes sources) {
    const Node rebuilt = node.with_sources(std::move(sources));
    const auto found = products.find(node);
    if (found == products.end()) return rebuilt;
    const bool shared = std::ranges::any_of(find_all(found->second.weight, Op::Param), [&](const Node& param) {
      return read_elsewhere.contains(param) && 2 * typical_bytes(param) > constants.at(found->second.weight);
    });
    return shared ? rebuilt : with_packed_weight(rebuilt, found->second, target);
  });
}

/// The last constants worth keeping on each way to an output that is not constant.
Nodes choose_kept(const Node& outputs, const NodeMap<double>& constants) {
  NodeSet needed;
  for (const Node& output : outputs.sources()) {
    if (!constants.contains(output)) needed.insert(output);
  }
  Nodes kept;
  const Nodes order = toposort(outputs);
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!needed.contains(*node)) continue;
    const auto found = constants.find(*node);
    if (found != constants.end() && found->second > 0 && !node->is(Op::Param) && !is_free(*node) &&
        (is_stored(*node) || typical_bytes(*node) <= found->second)) {
      kept.push_back(*node);
      continue;
    }
    for (const Node& operand : tensors_in(*node)) needed.insert(operand);
  }
  std::ranges::reverse(kept);
  return kept;
}

}  // namespace

Separated separate_constants(const Node& outputs, const std::vector<int>& constant_slots, int first_free,
                             const Target& target) {
  Arranged arranged = arrange(recognize(outputs), target);
  Separated result{.origin = std::move(arranged.origin)};
  const Node graph =
      pack_weights(arranged.outputs, find_constants(arranged.outputs, constant_slots), result.origin, target);
  NodeMap<Node> params;
  for (const Node& node : choose_kept(graph, find_constants(graph, constant_slots))) {
    params.emplace(node, param(first_free + static_cast<int>(params.size()), node.dtype(), node.shape()));
    result.constants.push_back(is_stored(node) ? node[0] : node);
  }
  result.outputs = rewrite_with_origins(graph, result.origin, [&](const Node& node, Nodes sources) {
    const auto found = params.find(node);
    return found != params.end() ? found->second : node.with_sources(std::move(sources));
  });
  return result;
}

}  // namespace pellucid::schedule
