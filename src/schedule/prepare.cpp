#include "schedule/prepare.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/attention.h"
#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "schedule/packing.h"
#include "schedule/relayout.h"
#include "schedule/split.h"
#include "schedule/survey.h"
#include "symbolic/coordinates.h"
#include "tile/contraction.h"
#include "tile/streaming.h"
#include "tile/view.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// The most parts that one kernel selects among.
constexpr std::size_t kMaxParts = 16;

Nodes ranges_over(const Nodes& shape) {
  Nodes ranges;
  for (const Node& extent : shape) ranges.push_back(range(static_cast<int>(ranges.size()), extent));
  return ranges;
}

class Preparer {
 public:
  /// Stores the tensors in `relayouts` as that says. If it `searches`, adds those that it finds.
  Preparer(const Target& target, NodeMap<Relayout>& relayouts, bool searches)
      : target_(target), relayouts_(relayouts), searches_(searches) {}

  Prepared run(const Node& outputs) {
    result_.outputs = transform(outputs, [&](const Node& node, Nodes sources) {
      Node rewritten = rewrite(node.with_sources(std::move(sources)));
      if (rewritten != node) result_.origin.emplace(rewritten, node);
      if (!searches_ && relayouts_.contains(node)) {
        rewritten = relaid(rewritten, relayouts_.at(node));
        result_.origin.emplace(rewritten, node);
      }
      note_axes(rewritten);
      return rewritten;
    });
    result_.launches_cost = target_.max_threads > 1;
    result_.rounds_products = bool{target_.copy_engine};
    result_.max_buffers = target_.max_buffers;
    return std::move(result_);
  }

 private:
  void note_axes(const Node& root) {
    for (const Node& node : toposort(root, [&](const Node& node) { return !varying_.contains(node); })) {
      if (!varying_.contains(node)) varying_.emplace(node, varying_axes(node, varying_));
    }
  }

  Node rewrite(const Node& node) {
    if (node.is(Op::Device))
      fail<ValueError>("compile: a graph lies on one device, and cannot place a tensor on {}", node.as<std::string>());
    if (is_stored(node)) result_.stored.insert(node[0]);
    if (is_laid_out(node)) laid_out_.insert(node[0]);
    if (node.is(Op::Call)) return ops::streamed_kind(node) ? attention(node) : node[0];
    if (node.is(Op::Concat)) return concat(node);
    if (node.is(Op::Permute)) return permute_shares(node, result_);
    if (!node.is(Op::Reduce)) return node;
    if (node.shape() == node[0].shape()) return node[0];
    if (laid_out_.contains(node[0])) return node;
    return is_contraction(node, varying_) ? contraction(node) : split_reduction(node, target_, result_);
  }

  Node concat(const Node& node) {
    Nodes parts(node.sources().begin() + 1, node.sources().end());
    const auto join = [&](std::span<const Node> group) {
      Nodes shape = node.shape();
      Node& extent = shape[node.number()] = index(0);
      for (const Node& part : group) extent = simplify(extent + part.shape()[node.number()]);
      Nodes sources{tuple(shape)};
      sources.insert(sources.end(), group.begin(), group.end());
      return node.with_sources(sources);
    };
    while (parts.size() > kMaxParts) {
      Nodes groups;
      for (std::size_t i = 0; i < parts.size(); i += kMaxParts) {
        groups.push_back(join(std::span(parts).subspan(i, std::min(kMaxParts, parts.size() - i))));
        result_.stored.insert(groups.back());
      }
      parts = std::move(groups);
    }
    return parts.size() + 1 == node.size() ? node : join(parts);
  }

  /// The tensor below a chain of views, and a load of its element that `x` has at `coordinates`.
  [[nodiscard]] std::pair<Node, Node> trace(Node x, Nodes coordinates) const {
    for (; is_view(x) && !result_.stored.contains(x); x = Node(x[0])) coordinates = source_coordinates(x, coordinates);
    return {x, load(address(param(0, x.dtype(), {product(x.shape())}), simplify(flatten(coordinates, x.shape()))))};
  }

  /// Stores `x` with `last` as its innermost axes and aligned rows, and returns a view of that copy with x's shape.
  /// An axis along which it only repeats is stored once, unless that is `whole`.
  Node copy_aligned(const Node& x, const Ints& last, const std::string& user, int whole = -1) {
    Nodes compact = x.shape();
    Ints order;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (std::ranges::find(last, axis) != last.end()) continue;
      if ((varying_.at(x) >> axis & 1) == 0 && axis != whole) compact[axis] = simplify(minimum(compact[axis], 1));
      order.push_back(axis);
    }
    const auto outer = static_cast<int>(order.size());
    order.insert(order.end(), last.begin(), last.end());
    const Node ordered = permute(crop(x, compact), order);
    Nodes rows(ordered.shape().begin(), ordered.shape().begin() + outer);
    rows.push_back(product({ordered.shape().begin() + outer, ordered.shape().end()}));
    const int unit = target_.copy_engine.alignment / size_of(x.dtype());
    const Node copy = pad(reshape(ordered, rows), outer, ceil_div(rows.back(), unit) * unit, constant(x.dtype(), 0));
    result_.stored.insert(copy);
    result_.decisions.push_back(
        {.site = "operand",
         .op = user,
         .chose = "an aligned copy",
         .instead_of = "reading in place",
         .because = "the copy engine needs constant strides, one of them 1 and the others aligned",
         .required = target_.copy_engine.alignment,
         .slow_path = copy.is(Op::Concat)});
    return expand(permute(reshape(crop(copy, rows), ordered.shape()), ops::inverse(order)), x.shape());
  }

  /// The same values as `factor` before they were widened, or null.
  [[nodiscard]] static Node narrow_form(const Node& factor) {
    const Node& base = under_views(factor);
    if (!base.is(Op::Cast) || size_of(base[0].dtype()) >= size_of(base.dtype())) return {};
    return viewed_like(factor, base[0]);
  }

  struct Reach {
    Nodes bases;
    std::array<bool, 2> reachable{};
  };

  /// Whether the copy engine could read each operand of a product from the tensor below its views.
  [[nodiscard]] std::optional<Reach> reach(const Node& node, const Nodes& operands) const {
    const Ints& axes = node.as<ReduceInfo>().axes;
    Nodes coordinates = ranges_over(node[0].shape());
    Nodes kept;
    Nodes reduced;
    for (Node& coordinate : coordinates) {
      if (is_constant(coordinate[0], 1)) {
        coordinate = index(0);
      } else {
        (std::ranges::find(axes, coordinate.number()) == axes.end() ? kept : reduced).push_back(coordinate);
      }
    }
    const auto [a, a_load] = trace(operands[0], coordinates);
    const auto [b, b_load] = trace(operands[1], coordinates);
    reduced.insert(reduced.begin(), cast(a_load, node.dtype()) * cast(b_load, node.dtype()));
    const auto found = tile::find_contraction(Node(Op::Reduce, node.type(), reduced, ReduceInfo{}), kept);
    if (!found) return std::nullopt;
    const auto reachable = [&](const Node& value, const Node& outer) {
      return tile::find_view(value, found->batch, outer, found->k, target_.copy_engine).has_value();
    };
    return Reach{{a, b}, {reachable(found->a, found->m), reachable(found->b, found->n)}};
  }

  /// Looks for a way to store `base` from which the copy engine reaches that operand, for the next run to take.
  void find_relayout(const Node& node, Nodes operands, std::size_t side, const Node& base) {
    const Node given = result_.origin.contains(base) ? result_.origin.at(base) : base;
    const Node operand = operands[side];
    if (!searches_ || relayouts_.contains(given) || result_.stored.contains(base)) return;
    for (const Relayout& relayout :
         relayouts_for(operand, base, target_.copy_engine.alignment / size_of(base.dtype()))) {
      const bool fresh = result_.stored.insert(relayout.stored(base)).second;
      operands[side] = substitute(operand, {{base, relayout.restored(base)}});
      const std::optional<Reach> found = reach(node, operands);
      if (fresh) result_.stored.erase(relayout.stored(base));
      if (!found || !found->reachable.at(side)) continue;
      relayouts_.emplace(given, relayout);
      return;
    }
  }

  Node relaid(const Node& node, const Relayout& relayout) {
    result_.stored.insert(relayout.stored(node));
    result_.decisions.push_back(
        {.site = "operand",
         .op = "matmul",
         .chose = relayout.unit > 1 ? "storing it with padded rows" : "storing it in another order",
         .instead_of = "an aligned copy",
         .because = "the copy engine can read it so"});
    return relayout.restored(node);
  }

  /// Narrow integers less their zero point are stored narrow, which also tells the product how few bits they have.
  void keep_narrow(const Node& factor) {
    const Node& difference = under_views(factor);
    if (!is_integer(factor.dtype()) || !difference.is(Op::Sub)) return;
    const Node narrow = narrow_form(difference[0]);
    if (!narrow || under_views(narrow).rank() == 0) return;
    result_.stored.insert(under_views(narrow));
    result_.inlined.insert(difference);
  }

  Node contraction(const Node& node) {
    for (const Node& factor : node[0].sources()) keep_narrow(factor);
    Nodes operands{narrow_form(node[0][0]), narrow_form(node[0][1])};
    const bool narrow = operands[0] && operands[1];
    const MatrixRow* row =
        narrow ? resolve_matrix(target_.matrix, operands[0].dtype(), operands[1].dtype(), node.dtype()) : nullptr;
    if (row == nullptr || row->scope == MatrixScope::Thread) return split(node, node[0].sources());
    const std::optional<Reach> found = reach(node, operands);
    if (!found) return node;
    for (const std::size_t side : {0, 1}) {
      note_axes(operands[side]);
      // A subgroup's operands are staged by the block's own threads, which reach any stored tensor.
      if (row->scope == MatrixScope::Subgroup || found->reachable.at(side)) {
        result_.stored.insert(found->bases[side]);
      } else {
        find_relayout(node, operands, side, found->bases[side]);
        operands[side] = copy_aligned(operands[side], node.as<ReduceInfo>().axes, "matmul");
      }
    }
    return split(node.with_sources({cast(operands[0], node.dtype()) * cast(operands[1], node.dtype()), node[1]}),
                 operands);
  }

  Node split(const Node& node, const Nodes& factors) {
    for (const Node& factor : factors) note_axes(factor);
    return split_product(node, factors, {varying_.at(factors[0]), varying_.at(factors[1])}, target_, result_);
  }

  Node attention(const Node& call) {
    const int rank = call.rank();
    const tile::AttentionShape shape = tile::attention_shape(call);
    if (const std::optional<Decision> refusal = tile::refuse_streaming(shape)) {
      result_.decisions.push_back(*refusal);
      return call[0];
    }
    if (ops::streamed_kind(call) == ops::Streamed::Output) {
      if (const Node shared = split_keys(call, target_, result_); shared != call) return shared;
    }
    // Each query's shift is needed for every key, so it is loaded as it is.
    if (is_gradient(*ops::streamed_kind(call))) result_.stored.insert(under_views(call[ops::kShiftSource]));
    const bool by_engine = tile::streaming_row(shape, target_) != nullptr;
    if (!by_engine && !tile::subgroup_streaming_row(shape, target_)) return call;
    Nodes sources = call.sources();
    for (Node& operand : std::span(sources).subspan(1)) {
      // The operands of its products are those of the narrow type.
      if (operand.dtype() != shape.dtype) continue;
      const Nodes ranges = ranges_over(operand.shape());
      const auto [base, value] = trace(operand, ranges);
      const auto view = tile::find_view(value, {ranges.begin(), ranges.end() - 2}, ranges[rank - 2], ranges.back(),
                                        target_.copy_engine);
      if (!by_engine || (view && !view->transposed)) {
        result_.stored.insert(base);
      } else {
        operand = copy_aligned(operand, {rank - 1}, "attention", rank - 2);
      }
    }
    return call.with_sources(sources);
  }

  const Target& target_;
  NodeMap<Relayout>& relayouts_;
  bool searches_;
  Prepared result_;
  NodeMap<AxisSet> varying_;
  NodeSet laid_out_;
};

}  // namespace

Prepared prepare(const Node& outputs, const Target& target) {
  NodeMap<Relayout> relayouts;
  Prepared first = Preparer(target, relayouts, true).run(outputs);
  return relayouts.empty() ? first : Preparer(target, relayouts, false).run(outputs);
}

}  // namespace pellucid::schedule
