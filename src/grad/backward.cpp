#include "grad/backward.h"

#include <algorithm>
#include <atomic>

#include "grad/checkpoint.h"
#include "grad/rules.h"
#include "ops/attention.h"
#include "ops/calls.h"
#include "ops/convolution.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/neural.h"
#include "ops/reduce.h"
#include "pellucid/ir/graph.h"

namespace pellucid::gradient {
namespace {

bool has_own_rule(const Node& call) {
  const auto& name = call.as<std::string>();
  return name == "attention" || name == "known_attention" || name == "convolution" || name == "custom" ||
         name == "max_pool" || name == "stop_gradient" || has_function_rule(name);
}

/// The positions [first, last) of the sources that a node's gradient may flow to.
std::pair<std::size_t, std::size_t> flows_to(const Node& node) {
  if (!node.is(Op::Call)) return {0, node.is(Op::After) ? 1 : node.size()};
  return has_own_rule(node) ? std::pair{std::size_t{1}, node.size()} : std::pair{std::size_t{0}, std::size_t{1}};
}

class Backward {
 public:
  Backward(const Nodes& variables, const CustomRule& custom_rule) : custom_rule_(custom_rule) {
    for (const Node& variable : variables) totals_.emplace(variable[1], Node());
  }

  void run(const Node& output) {
    const Nodes order = ir::toposort(output);
    propagate(order, output, ops::like(output, 1));
  }

  [[nodiscard]] Node total(const Node& variable) const {
    const Node& sum = totals_.at(variable[1]);
    return sum ? sum : filled_like(variable, 0);
  }

 private:
  /// Takes a gradient of `root` back through the nodes of `order`.
  void propagate(const Nodes& order, const Node& root, const Node& gradient) {
    for (const Node& node : order) {
      const bool carries = is_float(node.dtype()) || node.is(Op::Custom);
      if (is_wanted(node) || (carries && has_active_source(node))) seeds_.emplace(node, Node());
    }
    if (!seeds_.contains(root)) return;
    contribute(root, gradient);
    for (auto node = order.rbegin(); node != order.rend(); ++node) {
      const auto found = seeds_.find(*node);
      if (found == seeds_.end() || !found->second) continue;
      const Node seed = std::exchange(found->second, {});
      if (is_wanted(*node)) {
        add(totals_.at((*node)[1]), seed);
      } else if (ops::is_call(*node, "checkpoint")) {
        recompute(*node, seed);
      } else {
        visit(*node, seed);
      }
    }
  }

  /// Recurses as deep as checkpoints nest.
  void recompute(const Node& call, const Node& seed) {
    const Recomputation again = recomputed(call, seed);
    propagate(again.order, again.result, seed);
    // The pass goes on only once the weights have their gradients, so that what was recomputed can be freed.
    Nodes weights;
    for (const Node& node : again.shared) {
      if (const auto found = seeds_.find(node); found != seeds_.end() && found->second)
        weights.push_back(found->second);
    }
    for (const Node& input : std::span(call.sources()).subspan(1)) {
      if (const auto found = seeds_.find(input); found != seeds_.end() && found->second)
        found->second = after(found->second, weights);
    }
  }

  // By its number, since evaluating a part of the graph meanwhile may have rebuilt the node.
  [[nodiscard]] bool is_wanted(const Node& node) const {
    return ops::is_call(node, "variable") && totals_.contains(node[1]);
  }

  [[nodiscard]] bool has_active_source(const Node& node) const {
    const auto [first, last] = flows_to(node);
    return std::ranges::any_of(std::span(node.sources()).subspan(first, last - first),
                               [&](const Node& source) { return seeds_.contains(source); });
  }

  static void add(Node& sum, const Node& term) {
    const Node joined = sum ? sum_of_paddings(sum, term) : term;
    sum = joined ? joined : ops::convert(ops::widen(sum) + ops::widen(term), term.dtype());
  }

  void contribute(Node node, Node gradient) {
    if (!gradient) return;
    if (node.rank() == 0 && gradient.rank() != 0) gradient = ops::accumulate("grad", Op::Add, gradient, {}, {});
    // Two products may share an operand. Each term is summed on its own, which keeps it a contraction.
    for (; node.is(Op::Expand); node = Node(node[0])) gradient = array_gradient(node, 0, gradient);
    add(seeds_.at(node), gradient);
  }

  /// For the nodes whose rules give all gradients at once. Empty for any other node.
  [[nodiscard]] Nodes joint_gradients(const Node& node, const Node& seed) const {
    if (node.is(Op::Concat)) return concat_gradients(node, seed);
    if (ops::is_call(node, "attention") || ops::is_call(node, "known_attention"))
      return ops::attention_gradients(node, seed);
    if (ops::is_call(node, "custom")) return custom_rule_(node, seed);
    if (ops::is_call(node, "max_pool")) return {{}, ops::max_pool_gradient(node, seed)};
    if (!ops::is_call(node, "convolution")) return {};
    const auto [x, weight] = ops::convolution_gradients(node, seed);
    return {{}, x, weight};
  }

  static Node gradient_of(const Node& node, std::size_t source, const Node& seed) {
    if (node.is(Op::Call)) return source == 0 ? seed : function_gradient(node, source, seed);
    return ir::is_arithmetic(node.op()) ? arithmetic_gradient(node, source, seed) : array_gradient(node, source, seed);
  }

  void visit(const Node& node, const Node& seed) {
    const Nodes joint = joint_gradients(node, seed);
    const auto [first, last] = flows_to(node);
    for (std::size_t i = first; i < last; ++i) {
      if (seeds_.contains(node[i])) contribute(node[i], joint.empty() ? gradient_of(node, i, seed) : joint.at(i));
    }
  }

  const CustomRule& custom_rule_;
  ir::NodeMap<Node> seeds_;   ///< Of each float that depends on a variable: the sum so far, or null.
  ir::NodeMap<Node> totals_;  ///< By the variable's number.
};

}  // namespace

Node variable(const Node& x) {
  static std::atomic<std::int64_t> count{0};
  return ops::named("variable", x, {ir::index(count++)});
}

bool has_variable(const Node& root) {
  const auto passes = [](const Node& node) { return !ops::is_call(node, "stop_gradient"); };
  return std::ranges::any_of(ir::toposort(root, passes),
                             [](const Node& node) { return ops::is_call(node, "variable"); });
}

Node custom(const Node& definition, std::int64_t index, const Nodes& arguments) {
  Nodes sources{ir::index(index)};
  sources.insert(sources.end(), arguments.begin(), arguments.end());
  return ops::named("custom", definition, std::move(sources));
}

Nodes gradients(const Node& output, const Nodes& variables, const CustomRule& custom_rule) {
  Backward backward(variables, custom_rule);
  backward.run(output);
  Nodes result;
  for (const Node& each : variables) result.push_back(backward.total(each));
  return result;
}

}  // namespace pellucid::gradient
