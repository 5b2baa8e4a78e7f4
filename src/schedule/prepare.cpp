#include "schedule/prepare.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "ops/attention.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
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
/// A reduction of fewer elements takes less time than a second launch saves.
constexpr std::int64_t kLongReduction = 1 << 17;

Node reduce(Op op, const Node& x, const Ints& axes) {
  Nodes shape = x.shape();
  for (const std::int64_t axis : axes) shape[axis] = index(1);
  return {Op::Reduce, x.type(), {x, tuple(shape)}, ReduceInfo{op, axes}};
}

/// What a share of an axis is a multiple of: whole vectors, along the axis that they run along.
int granule(const Node& x, std::int64_t axis) { return axis + 1 == x.rank() ? 64 : 1; }

Nodes ranges_over(const Nodes& shape) {
  Nodes ranges;
  for (const Node& extent : shape) ranges.push_back(range(static_cast<int>(ranges.size()), extent));
  return ranges;
}

class Preparer {
 public:
  explicit Preparer(const Target& target) : target_(target) {}

  Prepared run(const Node& outputs) {
    result_.outputs = transform(outputs, [&](const Node& node, Nodes sources) {
      Node rewritten = rewrite(node.with_sources(std::move(sources)));
      note_axes(rewritten);
      if (rewritten != node) result_.origin.emplace(rewritten, node);
      return rewritten;
    });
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
    if (node.is(Op::Call)) return ops::streamed_kind(node) ? attention(node) : node[0];
    if (node.is(Op::Concat)) return concat(node);
    if (!node.is(Op::Reduce)) return node;
    if (node.shape() == node[0].shape()) return node[0];
    return is_contraction(node, varying_) ? contraction(node) : split(node);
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

  /// Gives each processor a share of a reduction that has few results.
  Node split(const Node& node) {
    const auto& [op, axes] = node.as<ReduceInfo>();
    const Node& x = node[0];
    const std::int64_t results = std::max<std::int64_t>(typical(product(node.shape())), 1);
    const std::int64_t length = typical(product(x.shape())) / results;
    const std::int64_t wanted = std::int64_t{16} * target_.processors;
    // The outermost axis that is long enough, so that each share is one stretch of memory.
    const auto shares = [&](std::int64_t at) { return std::min(wanted, typical(x.shape()[at]) / granule(x, at)); };
    const std::int64_t axis = *std::ranges::max_element(axes, {}, shares);
    // Results that lie side by side in memory are computed a vector at a time.
    const std::int64_t side_by_side = axes.back() + 1 == x.rank() ? 1 : std::int64_t{4} * target_.vector_bytes;
    const std::int64_t blocks = (results + side_by_side - 1) / side_by_side;

    std::int64_t parts =
        std::min({wanted / blocks, length * std::min(results, side_by_side) * 8 / kLongReduction, shares(axis)});
    if (length * std::min(results, side_by_side) < kLongReduction || parts < 4 || x.rank() == kMaxRank) return node;
    parts = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(parts)));

    const Node share = simplify(ceil_div(x.shape()[axis], parts * granule(x, axis)) * granule(x, axis));
    Nodes shape = x.shape();
    shape[axis] = share;
    shape.insert(shape.begin() + axis, index(parts));
    Ints inner = axes;
    for (std::int64_t& at : inner) at += at >= axis ? 1 : 0;
    const Node partial =
        reduce(op, reshape(pad(x, static_cast<int>(axis), share * parts, identity_of(op, x.dtype())), shape), inner);
    result_.stored.insert(partial);
    result_.decisions.push_back({.site = "split",
                                 .op = fmt::format("{} of {} elements", name_of(op), length),
                                 .chose = fmt::format("{} partial results", parts),
                                 .instead_of = "one pass",
                                 .because = "it has too few results to occupy the processors",
                                 .required = wanted,
                                 .available = blocks});
    return reshape(reduce(op, partial, {axis}), node.shape());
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
    Ints back(order.size());
    for (int axis = 0; axis < x.rank(); ++axis) back[order[axis]] = axis;
    return expand(permute(reshape(crop(copy, rows), ordered.shape()), back), x.shape());
  }

  /// The same values as `factor` before they were widened, or null.
  [[nodiscard]] static Node narrow_form(const Node& factor) {
    Nodes views;
    Node base = factor;
    for (; is_view(base); base = Node(base[0])) views.push_back(base);
    if (!base.is(Op::Cast) || !is_half(base[0].dtype())) return {};
    Node result = base[0];
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      Nodes sources = view->sources();
      sources[0] = result;
      result = Node(view->op(), result.type(), sources, view->argument());
    }
    return result;
  }

  Node contraction(const Node& node) {
    Nodes operands{narrow_form(node[0][0]), narrow_form(node[0][1])};
    if (!operands[0] || !operands[1]) return node;
    const MatrixRow* row = resolve_matrix(target_.matrix, operands[0].dtype(), operands[1].dtype(), node.dtype());
    if (row == nullptr || row->scope != MatrixScope::Group) return node;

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
    if (!found) return node;
    const auto settle = [&](Node operand, const Node& base, const Node& value, const Node& outer) {
      note_axes(operand);
      if (tile::find_view(value, found->batch, outer, found->k, target_.copy_engine)) {
        result_.stored.insert(base);
      } else {
        operand = copy_aligned(operand, axes, "matmul");
      }
      return cast(operand, node.dtype());
    };
    return node.with_sources(
        {settle(operands[0], a, found->a, found->m) * settle(operands[1], b, found->b, found->n), node[1]});
  }

  Node attention(const Node& call) {
    const int rank = call.rank();
    const tile::AttentionShape shape{.dtype = call[1].dtype(),
                                     .queries = call[1].shape()[rank - 2],
                                     .keys = call[2].shape()[rank - 2],
                                     .depth = call[1].shape().back(),
                                     .width = call[3].shape().back()};
    if (const std::optional<Decision> refusal = tile::refuse_streaming(shape)) {
      result_.decisions.push_back(*refusal);
      return call[0];
    }
    if (tile::streaming_row(shape, target_) == nullptr) return call;
    Nodes sources = call.sources();
    for (Node& operand : std::span(sources).subspan(1)) {
      // The operands of its products are those of the narrow type.
      if (operand.dtype() != shape.dtype) continue;
      const Nodes ranges = ranges_over(operand.shape());
      const auto [base, value] = trace(operand, ranges);
      const auto view = tile::find_view(value, {ranges.begin(), ranges.end() - 2}, ranges[rank - 2], ranges.back(),
                                        target_.copy_engine);
      if (view && !view->transposed) {
        result_.stored.insert(base);
      } else {
        operand = copy_aligned(operand, {rank - 1}, "attention", rank - 2);
      }
    }
    return call.with_sources(sources);
  }

  const Target& target_;
  Prepared result_;
  NodeMap<AxisSet> varying_;
};

}  // namespace

Prepared prepare(const Node& outputs, const Target& target) { return Preparer(target).run(outputs); }

}  // namespace pellucid::schedule
