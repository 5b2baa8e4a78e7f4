#include "schedule/arrange.h"

#include <algorithm>
#include <numeric>

#include "ops/calls.h"
#include "ops/convolution.h"
#include "ops/movement.h"
#include "schedule/convolution.h"
#include "schedule/movement.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// A tensor's axes from the outermost in memory to the innermost. Empty where they lie as they are numbered.
using Order = Ints;

template <class Items>
Items picked(const Items& items, const Order& order) {
  Items result;
  for (const std::int64_t axis : order) result.push_back(items[axis]);
  return result;
}

/// Axes that a reshape splits stay where they were, and those that it joins go where the outermost of them was.
Order reshaped(const Node& view, const Order& source) {
  Order order;
  const auto position = [&](std::int64_t axis) { return std::ranges::find(order, axis); };
  for (const std::int64_t from : source) {
    const AxisSet reached = varying_axes(view, 1U << from);
    for (int axis = 0; axis < view.rank(); ++axis) {
      if ((reached >> axis & 1) != 0 && position(axis) == order.end()) order.push_back(axis);
    }
  }
  if (order.empty()) return {};
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    if (position(axis) == order.end()) order.insert(std::min(position(axis + 1), order.end() - 1), axis);
  }
  return order;
}

class Arranger {
 public:
  explicit Arranger(const Target& target) : target_(target) {}

  Arranged run(const Node& outputs) {
    result_.outputs = transform(outputs, [&](const Node& node, Nodes sources) {
      Node rewritten = rewrite(node.with_sources(std::move(sources)));
      if (rewritten != node && !is_view(node)) result_.origin.emplace(under_views(rewritten), node);
      return rewritten;
    });
    return std::move(result_);
  }

 private:
  [[nodiscard]] Order order_of(const Node& node) const {
    const auto found = orders_.find(node);
    return found == orders_.end() ? Order() : found->second;
  }

  Node noted(const Node& node, const Order& order) {
    Order real = order;
    std::erase_if(real, [&](std::int64_t axis) { return is_constant(node.shape()[axis], 1); });
    if (!std::ranges::is_sorted(real)) orders_.emplace(node, order);
    return node;
  }

  /// That of the first operand which has one. A broadcast counts last, since it holds few elements.
  [[nodiscard]] Order order_among(std::span<const Node> operands) const {
    Order order;
    for (const Node& operand : operands) {
      if (!orders_.contains(operand)) continue;
      if (!operand.is(Op::Expand)) return orders_.at(operand);
      if (order.empty()) order = orders_.at(operand);
    }
    return order;
  }

  Node rewrite(const Node& node) {
    if (ops::is_call(node, "convolution")) {
      const Node lowered = lower_convolution(node, target_);
      if (ops::correlation_of(node).gives_weight) return lowered;
      Order order(node.rank());
      std::iota(order.begin(), order.end(), 0);
      std::rotate(order.begin() + 1, order.begin() + 2, order.end());
      return noted(lowered, order);
    }
    if (is_view(node)) return view(node);
    const Order order = order_for(node);
    return order.empty() ? node : noted(ops::permute(in_order(node, order), ops::inverse(order)), order);
  }

  Node view(const Node& node) {
    // Images that arrive with their channels last.
    if (node.is(Op::Permute) && node[0].is(Op::Param) && node.rank() > 3)
      return noted(node, ops::inverse(node.as<Ints>()));
    const Order source = order_of(node[0]);
    if (source.empty()) return node;
    if (node.is(Op::Permute))
      return noted(ops::permute(node[0], node.as<Ints>()), picked(ops::inverse(node.as<Ints>()), source));
    return noted(node, node.is(Op::Reshape) ? reshaped(node, source) : source);
  }

  [[nodiscard]] Order order_for(const Node& node) const {
    const std::span<const Node> sources = node.sources();
    if (node.is(Op::Concat)) return order_among(sources.subspan(1));
    if (node.is(Op::Reduce)) return order_of(node[0]);
    // A write keeps the order of the memory that it may reuse.
    if (node.is(Op::Update)) return order_of(under_views(node[0]).is(Op::Const) ? node[1] : node[0]);
    // A matrix product reads its operands in any order.
    const bool product = node.is(Op::Mul) && node[0].is(Op::Expand) && node[1].is(Op::Expand);
    return is_arithmetic(node.op()) && !product ? order_among(sources) : Order();
  }

  /// The same op over operands whose axes are permuted.
  static Node in_order(const Node& node, const Order& order) {
    const Ints place = ops::inverse(order);
    Nodes sources = node.sources();
    for (Node& source : sources) {
      if (source.is(Op::Tuple)) {
        source = tuple(picked(source.sources(), order));
      } else if (source.rank() != 0) {
        source = ops::permute(source, order);
      }
    }
    Argument argument = node.argument();
    if (node.is(Op::Concat)) argument = place[node.number()];
    if (node.is(Op::Update)) argument = picked(node.as<Ints>(), order);
    if (node.is(Op::Reduce)) {
      Ints axes = picked(place, node.as<ReduceInfo>().axes);
      std::ranges::sort(axes);
      argument = ReduceInfo{node.as<ReduceInfo>().op, axes};
    }
    return {node.op(), node.type(), std::move(sources), std::move(argument)};
  }

  const Target& target_;
  Arranged result_;
  NodeMap<Order> orders_;
};

}  // namespace

Arranged arrange(const Node& outputs, const Target& target) {
  const bool convolves = std::ranges::any_of(find_all(outputs, Op::Call),
                                             [](const Node& call) { return ops::is_call(call, "convolution"); });
  return convolves ? Arranger(target).run(outputs) : Arranged{outputs};
}

}  // namespace pellucid::schedule
