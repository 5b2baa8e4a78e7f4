#include "schedule/recognize.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/attention.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/neural.h"
#include "ops/reduce.h"
#include "pellucid/ir/graph.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "schedule/packing.h"
#include "schedule/survey.h"
#include "tile/streaming.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

constexpr std::string_view kOp = "attention";

bool is_widening(const Node& x) { return x.is(Op::Cast) && is_half(x[0].dtype()) && x.dtype() == DType::Float32; }

/// Looks through the roundings to 16 bits that a kernel may leave out.
Node bare(Node x) {
  while (is_widening(x) && x[0].is(Op::Narrow)) x = Node(x[0][0]);
  return x;
}

Node unexpanded(const Node& x) { return x.is(Op::Expand) ? x[0] : x; }

bool reduces_rows(const Node& x, Op op) {
  return x.is(Op::Reduce) && x.as<ReduceInfo>() == ReduceInfo{op, {x.rank() - 1}};
}

/// A matrix product runs over [batch..., m, n, k].
bool is_product(const Node& x) {
  if (x.rank() < 3 || !is_float(x.dtype()) || !reduces_rows(x, Op::Add) || !x[0].is(Op::Mul)) return false;
  const auto lacks = [&](const Node& factor, int back) {
    return factor.rank() > 0 && ops::is_one(unexpanded(factor).shape()[x.rank() - back]);
  };
  return lacks(x[0][0], 2) && lacks(x[0][1], 3);
}

/// Whether the node only regroups the batch axes of a stack of matrices, or changes its float type.
bool keeps_matrices(const Node& x) {
  if (x.is(Op::Narrow) || is_widening(x)) return true;
  return x.is(Op::Reshape) && x.rank() >= 2 && x[0].rank() >= 2 &&
         std::ranges::equal(std::span(x.shape()).last(2), std::span(x[0].shape()).last(2));
}

/// What lies between a product and a softmax: where(keep, product * scale + bias, fill).
struct Scores {
  Node product;
  double scale = 1;
  Node keep;
  Node bias;
  Node fill;
};

/// `op` of tensors that broadcast to each other. Constants stay as they are.
Node broadcast_apply(Op op, Nodes operands) {
  std::vector<Nodes> shapes;
  for (const Node& x : operands) shapes.push_back(x.shape());
  const Nodes shape = ops::broadcast_shapes(kOp, shapes);
  for (Node& x : operands) x = x.is(Op::Const) ? x : ops::broadcast_to(kOp, x, shape);
  const Node result = op == Op::Where ? where(operands[0], operands[1], operands[2]) : apply(op, operands);
  return std::ranges::all_of(operands, [](const Node& x) { return x.is(Op::Const); }) ? simplify(result) : result;
}

class Recognizer {
 public:
  explicit Recognizer(const Node& outputs) {
    for (const Node& node : toposort(outputs)) {
      for (const Node& source : node.sources()) users_[source].push_back(node);
    }
  }

  /// Patterns are matched in the given graph, and their operands then looked up in `rebuilt_`.
  Node visit(const Node& node, Nodes sources) {
    note(node);
    Node result;
    if (is_product(node)) result = attention(node);
    if (node.is(Op::Mul)) result = gelu(node);
    if (node.is(Op::Div)) result = normalized(node);
    if (node.is(Op::Add)) result = scaled_and_shifted(node);
    return rebuilt_[node] = result ? result : node.with_sources(std::move(sources));
  }

 private:
  void note(const Node& node) {
    const std::span<const Node> operands = operands_of(node);
    const auto is_uniform = [&](const Node& x) { return uniform_.contains(x); };
    if (node.is(Op::Const)) uniform_.emplace(node, node);
    if (is_view(node) && is_uniform(node[0])) uniform_.emplace(node, uniform_.at(node[0]));
    if (is_arithmetic(node.op()) && std::ranges::all_of(operands, is_uniform)) {
      Nodes values;
      for (const Node& operand : operands) values.push_back(uniform_.at(operand));
      const Node value =
          simplify(Node(node.is(Op::Narrow) ? Op::Cast : node.op(), node.type(), values, node.argument()));
      if (value.is(Op::Const)) uniform_.emplace(node, value);
    }
    const bool continues = keeps_matrices(node) || (is_arithmetic(node.op()) && is_float(node.dtype()));
    if ((node.is(Op::Reshape) && is_product(node[0])) ||
        (continues && std::ranges::any_of(operands, [&](const Node& x) { return after_product_.contains(x); }))) {
      after_product_.insert(node);
    }
  }

  /// The value of a float tensor whose elements are all one constant. Otherwise NaN, which equals nothing.
  [[nodiscard]] double number(const Node& x) const {
    const auto found = uniform_.find(x);
    return found != uniform_.end() && is_float(x.dtype()) ? found->second.as<double>() : NAN;
  }

  /// Takes `x` for a tensor times or over a positive constant: moves on to the tensor, and applies that to `scale`.
  bool take_factor(Node& x, double& scale) const {
    for (const int side : {1, 0}) {
      if (!x.is(Op::Mul) && !(x.is(Op::Div) && side == 1)) continue;
      const double factor = x.is(Op::Mul) ? number(x[side]) : 1 / number(x[side]);
      if (!(factor > 0x1p-20 && factor < 0x1p20) || x[1 - side].rank() != x.rank()) continue;
      scale *= factor;
      x = Node(x[1 - side]);
      return true;
    }
    return false;
  }

  /// A factor of a product as a stack of matrices, in the type that it was widened from and without constant factors.
  Node operand(const Node& product, int side, double* scale) const {
    Node x = product[0][side];
    Nodes shape = x.shape();
    shape.erase(shape.end() - 2 - side);
    x = unexpanded(x);
    Nodes views;
    const auto descend = [&] {
      for (; is_view(x); x = Node(x[0])) views.push_back(x);
    };
    descend();
    if (is_widening(x)) x = Node(x[0]);
    for (descend(); scale != nullptr; descend()) {
      Node inner = x.is(Op::Narrow) ? x[0] : x;
      double scaled = *scale;
      if (!take_factor(inner, scaled) || (x.is(Op::Narrow) && !(is_widening(inner) && inner[0].dtype() == x.dtype())))
        break;
      x = x.is(Op::Narrow) ? inner[0] : inner;
      *scale = scaled;
    }
    x = rebuilt_.at(x);
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      Nodes sources = view->sources();
      sources[0] = x;
      x = Node(view->op(), x.type(), sources, view->argument());
    }
    Nodes own = x.shape();
    own.erase(own.end() - 2 - side);
    return ops::broadcast_to(kOp, ops::reshape(x, own), shape);
  }

  /// The argument of a softmax along the last axis, or null.
  [[nodiscard]] Node softmax_argument(const Node& x) const {
    if (!x.is(Op::Mul) && !x.is(Op::Div)) return {};
    const Node weights = bare(x[0]);
    Node total = bare(unexpanded(x[1]));
    if (x.is(Op::Mul)) total = total.is(Op::Div) && number(total[0]) == 1 ? total[1] : x;
    if (!weights.is(Op::Exp) || !reduces_rows(total, Op::Add) || bare(total[0]) != weights) return {};
    const Node lowered = bare(weights[0]);
    if (!lowered.is(Op::Sub)) return {};
    const Node greatest = bare(unexpanded(lowered[1]));
    return reduces_rows(greatest, Op::Max) && greatest[0] == lowered[0] ? lowered[0] : Node();
  }

  /// Whether `x` is where(isnan(p), 0, p).
  [[nodiscard]] bool clears_nans(const Node& x) const {
    if (!x.is(Op::Where) || number(x[1]) != 0 || !x[0].is(Op::Xor) || !is_constant(x[0][1], 1)) return false;
    const Node& test = x[0][0];
    return test.is(Op::Eq) && test[0] == test[1] && (test[0] == x[2] || (is_widening(test[0]) && test[0][0] == x[2]));
  }

  [[nodiscard]] std::optional<Scores> scores_of(Node x) const {
    const Nodes shape = x.shape();
    const DType wide = x.dtype();
    Scores scores{.keep = boolean(true), .bias = constant(wide, 0), .fill = constant(wide, -HUGE_VAL)};
    // A mask stays as small as it was given, unless the batch axes were regrouped after it.
    const auto given = [&](const Node& term) {
      const Node own = rebuilt_.at(unexpanded(term));
      return x.shape() == shape && own.rank() > 0 ? own : ops::reshape(ops::broadcast_to(kOp, own, x.shape()), shape);
    };
    // What becomes of a value that stands in the place of `x`.
    const auto carried = [&](Node term) {
      if (scores.scale != 1) term = broadcast_apply(Op::Mul, {term, constant(wide, scores.scale)});
      return is_constant(scores.bias, 0) ? term : broadcast_apply(Op::Add, {term, scores.bias});
    };
    while (!x.is(Op::Reshape) || !is_product(x[0])) {
      if (!after_product_.contains(x) || widened(x.dtype()) != wide) return std::nullopt;
      if (keeps_matrices(x)) {
        x = Node(x[0]);
      } else if (x.is(Op::Add)) {
        const int side = after_product_.contains(x[0]) ? 0 : 1;
        scores.bias = carried(given(x[1 - side]));
        x = Node(x[side]);
      } else if (x.is(Op::Where)) {
        const int side = after_product_.contains(x[1]) ? 1 : 2;
        if (std::isnan(number(x[3 - side]))) return std::nullopt;
        const Node fill = carried(constant(wide, number(x[3 - side])));
        const Node keep = side == 1 ? given(x[0]) : logical_not(given(x[0]));
        const bool first = is_constant(scores.keep, 1);
        scores.fill =
            first || fill == scores.fill ? fill : broadcast_apply(Op::Where, {scores.keep, fill, scores.fill});
        scores.keep = first ? keep : broadcast_apply(Op::And, {keep, scores.keep});
        x = Node(x[side]);
      } else if (!take_factor(x, scores.scale)) {
        return std::nullopt;
      }
    }
    scores.product = x[0];
    const bool same_matrices = std::ranges::equal(std::span(x[0].shape()).last(3).first(2), std::span(shape).last(2));
    return same_matrices && x[0].dtype() == wide ? std::optional(scores) : std::nullopt;
  }

  /// Whether nothing but `last` needs what lies between it and `first`.
  [[nodiscard]] bool is_private(const Node& first, const Node& last) const {
    NodeSet seen{last};
    for (Nodes pending{first}; !pending.empty();) {
      const Node node = pending.back();
      pending.pop_back();
      if (node.is(Op::Tuple)) return false;
      if (seen.insert(node).second) pending.insert(pending.end(), users_.at(node).begin(), users_.at(node).end());
      if (seen.size() > 64) return false;
    }
    return true;
  }

  [[nodiscard]] Node attention(const Node& product) const {
    Node weights = unexpanded(product[0][0]);
    if (!weights.is(Op::Reshape) || weights[0].rank() < 2) return {};
    Nodes square = product[0].shape();
    square.erase(square.end() - 2);
    if (weights.shape() != ops::with_extent(product[0].shape(), product.rank() - 2, index(1))) return {};
    bool cleared = false;
    for (weights = Node(weights[0]); !softmax_argument(weights);) {
      const bool clears = clears_nans(weights);
      // The kernel rounds the weights to 16 bits, too.
      const bool rounds = weights.is(Op::Cast) && is_half(weights.dtype()) && weights[0].dtype() == DType::Float32;
      if (!clears && !rounds && !keeps_matrices(weights)) return {};
      cleared = cleared || clears;
      weights = Node(weights[clears ? 2 : 0]);
    }
    const Node argument = softmax_argument(weights);
    if (argument.rank() < 2 || !std::ranges::equal(std::span(square).last(2), std::span(argument.shape()).last(2)))
      return {};
    std::optional<Scores> scores = scores_of(argument);
    if (!scores || !is_private(scores->product, product)) return {};

    const auto batched = [&](const Node& x) {
      Nodes shape = argument.shape();
      std::ranges::copy(std::span(x.shape()).last(2), shape.end() - 2);
      return ops::reshape(x, shape);
    };
    const Node q = batched(operand(scores->product, 0, &scores->scale));
    const Node k = batched(operand(scores->product, 1, &scores->scale));
    const Node v = batched(ops::swap_axes(kOp, operand(product, 1, nullptr), -1, -2));
    if (widened(q.dtype()) != product.dtype() ||
        tile::refuse_streaming({q.dtype(), square.end()[-2], square.back(), q.shape().back(), v.shape().back()})) {
      return {};
    }
    const Node zero = constant(product.dtype(), 0);
    Node result = ops::softmax_attention(q, k, v, scores->keep, scores->bias, constant(product.dtype(), scores->scale),
                                         scores->fill);
    if (cleared) {
      // Weights that were NaN are zeros, whose product with a value that is not finite is still NaN.
      // Stored, those sums leave the choice to the attention's own epilogue.
      const Node unweighted = stored(ops::reduce(Op::Add, cast(v, product.dtype()) * zero, {v.rank() - 2}));
      result = where(eq(result, result), result, expand(unweighted, result.shape()));
    } else if (const Node& keys = square.back(); keys.min() == 0) {
      result = broadcast_apply(Op::Where, {eq(keys, 0), zero, result});
    }
    return ops::reshape(result, product.shape());
  }

  /// x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order.
  [[nodiscard]] Node gelu(const Node& node) const {
    if (!is_float(node.dtype())) return {};
    const Nodes& users = users_.at(node);
    const DType stored = users.size() == 1 && users[0].is(Op::Narrow) ? users[0].dtype() : node.dtype();
    for (const int side : {0, 1}) {
      const Node inner = bare(node[side]);
      if (!inner.is(Op::Mul)) continue;
      Nodes factors{bare(node[1 - side]), bare(inner[0]), bare(inner[1])};
      if (std::erase_if(factors, [&](const Node& x) { return number(x) == 0.5; }) != 1) continue;
      for (const int which : {0, 1}) {
        const Node& sum = factors[which];
        if (!sum.is(Op::Add) || (number(sum[0]) != 1 && number(sum[1]) != 1)) continue;
        const Node erf = bare(sum[number(sum[0]) == 1 ? 1 : 0]);
        if (!erf.is(Op::Erf)) continue;
        Node x = bare(erf[0]);
        double scale = std::numbers::sqrt2;
        const double rounding = is_half(stored) ? 0x1p-8 : stored == DType::Float32 ? 0x1p-23 : 0x1p-51;
        if (take_factor(x, scale) && std::abs(scale - 1) <= rounding && bare(x) == factors[1 - which]) {
          return ops::gelu(rebuilt_.at(x), stored);
        }
      }
    }
    return {};
  }

  /// x / sqrt(mean(x * x) + eps), which then takes one division for each row.
  Node normalized(const Node& node) {
    if (!node[1].is(Op::Expand)) return {};
    const Node root = bare(node[1][0]);
    if (!root.is(Op::Sqrt) || !bare(root[0]).is(Op::Add) || !(number(bare(root[0])[1]) >= 0)) return {};
    const Node mean = bare(bare(root[0])[0]);
    if (!mean.is(Op::Div) || !mean[0].is(Op::Reduce) || mean[0].as<ReduceInfo>().op != Op::Add) return {};
    const Node square = bare(mean[0][0]);
    if (!square.is(Op::Mul) || square[0] != node[0] || square[1] != node[0]) return {};
    norms_.insert(node);
    return rebuilt_.at(node[0]) * expand(1 / rebuilt_.at(root), node.shape());
  }

  [[nodiscard]] Node scaled_and_shifted(const Node& node) const {
    const Node scaled = bare(node[0]);
    if (!scaled.is(Op::Mul) || !norms_.contains(bare(scaled[0]))) return {};
    return fma(rebuilt_.at(bare(scaled[0])), rebuilt_.at(scaled[1]), rebuilt_.at(node[1]));
  }

  NodeMap<Nodes> users_;
  NodeMap<Node> rebuilt_;
  NodeMap<Node> uniform_;  ///< The constant that each element of a tensor is.
  NodeSet after_product_;  ///< Computed from a matrix product, element by element.
  NodeSet norms_;
};

}  // namespace

Node recognize(const Node& outputs) {
  Recognizer recognizer(outputs);
  return transform(outputs,
                   [&](const Node& node, Nodes sources) { return recognizer.visit(node, std::move(sources)); });
}

}  // namespace pellucid::schedule
