#include "schedule/carried_sums.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/attention.h"
#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "schedule/packing.h"
#include "schedule/survey.h"
#include "symbolic/coordinates.h"
#include "tile/segments.h"
#include "tile/split.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// The terms of a reduction, or one factor of them, with a row for each step of the sum.
struct Matrix {
  Node values;  ///< As they are stored.
  Node offset;  ///< In the tensor below their views, over a range for the rows and one for the columns.

  [[nodiscard]] Node key() const { return tuple({under_views(values), offset}); }
  [[nodiscard]] std::int64_t extent(int axis) const { return values.shape()[axis].number(); }
  [[nodiscard]] Node along(int axis) const { return range(axis, values.shape()[axis]); }
};

/// Nothing unless `x` is widened, and has fixed extents. Of the axes that are not summed, it keeps those in `kept`.
std::optional<Matrix> matrix_of(const Node& x, const Ints& summed, AxisSet kept) {
  const Node narrow = narrow_form(x);
  if (!narrow || !product(x.shape()).is(Op::Const) || product(x.shape()).number() == 0) return std::nullopt;
  Nodes compact = x.shape();
  Ints order = summed;
  std::array<Nodes, 2> extents;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool is_summed = std::ranges::count(summed, axis) != 0;
    if (!is_summed) order.push_back(axis);
    if (!is_summed && (kept >> axis & 1) == 0) compact[axis] = index(1);
    extents.at(is_summed ? 0 : 1).push_back(compact[axis]);
  }
  Matrix matrix{reshape(permute(crop(narrow, compact), order), {product(extents[0]), product(extents[1])})};
  Nodes at{matrix.along(0), matrix.along(1)};
  Node view = matrix.values;
  for (; is_view(view); view = Node(view[0])) {
    if (view.is(Op::After)) return std::nullopt;
    at = source_coordinates(view, at);
  }
  matrix.offset = simplify(flatten(at, view.shape()));
  return matrix;
}

/// A product of `wide` and `summed` that takes on a sum of `summed`.
struct Carrier {
  Node product;
  Node sum;
  Matrix wide;
  Matrix summed;
  bool wide_first = false;  ///< Its axis comes first in the product.
  bool adds_rows = false;   ///< The ones add rows to the result, and not columns.
};

/// The narrowest matrix that the copy engine reads.
std::int64_t ones_for(DType dtype, const Target& target) { return target.copy_engine.alignment / size_of(dtype); }

class Search {
 public:
  Search(const Node& outputs, const Target& target) : target_(target) {
    const Nodes all = toposort(outputs);
    for (const Node& node : all) note(node);
    for (const Node& node : all) {
      for (int side = 0; side < 2 && !sums_.empty() && is_contraction(node, varying_); ++side) {
        if (try_to_carry(node, side)) break;
      }
    }
  }

  std::vector<Carrier> take() { return std::move(found_); }

 private:
  struct Facts {
    std::size_t position = 0;
    bool after_rows = false;  ///< A kernel of rows computes it, and could take in its sums as tallies.
  };

  void note(const Node& node) {
    varying_.emplace(node, varying_axes(node, varying_));
    Facts facts{.position = facts_.size()};
    const auto after_rows = [&](const Node& source) { return facts_.at(source).after_rows; };
    if (node.is(Op::Reduce)) {
      facts.after_rows = !is_contraction(node, varying_);
    } else if (node.is(Op::Call)) {
      facts.after_rows = !ops::streamed_kind(node) && after_rows(node[0]);
    } else {
      facts.after_rows = std::ranges::any_of(operands_of(node), after_rows);
    }
    facts_.emplace(node, facts);

    if (!node.is(Op::Reduce) || node.as<ReduceInfo>().op != Op::Add || after_rows(node[0])) return;
    if (const std::optional<Matrix> terms = matrix_of(node[0], node.as<ReduceInfo>().axes, ~AxisSet{0}))
      sums_.emplace(terms->key(), node);
  }

  bool try_to_carry(const Node& product, int side) {
    const Ints& axes = product.as<ReduceInfo>().axes;
    std::array<AxisSet, 2> kept{varying_.at(product[0][side]), varying_.at(product[0][1 - side])};
    for (const std::int64_t axis : axes) kept = {kept[0] & ~(1U << axis), kept[1] & ~(1U << axis)};
    const std::optional<Matrix> summed = matrix_of(product[0][side], axes, kept[0]);
    const auto sum = summed ? sums_.find(summed->key()) : sums_.end();
    if (sum == sums_.end() || sum->second.dtype() != product.dtype()) return false;
    const std::optional<Matrix> wide = matrix_of(product[0][1 - side], axes, kept[1]);
    // The axes of the two sides must not mingle, and the sum must not be needed for the other side.
    const auto [low, high] = std::minmax(kept[0], kept[1]);
    if (!wide || low >= (high & -high) || wide->extent(1) % tile::kSegmentWidth != 0 ||
        ir::product(product.shape()).max() != wide->extent(1) * summed->extent(1) ||
        facts_.at(under_views(wide->values)).position > facts_.at(sum->second).position) {
      return false;
    }
    const Node step = stride_of(wide->offset, wide->along(0));
    Carrier carrier{product, sum->second, *wide, *summed, kept[1] < kept[0]};
    if ((step && is_constant(step, 1)) || !choose_side(carrier)) return false;
    found_.push_back(carrier);
    sums_.erase(summed->key());
    return true;
  }

  /// Gives the ones the cheaper side. False if they pay on neither.
  bool choose_side(Carrier& carrier) const {
    const DType stored = carrier.summed.values.dtype();
    const MatrixRow* row = resolve_matrix(target_.matrix, carrier.wide.values.dtype(), stored, carrier.product.dtype());
    if (row == nullptr || row->scope != MatrixScope::Group) return false;
    const auto cycles = [&](bool rows, std::int64_t more) {
      tile::ProductSize size{1, carrier.wide.extent(1) + more, carrier.summed.extent(1), carrier.summed.extent(0)};
      if (!rows) size = {1, size.n, size.m, size.k, true};
      return tile::cheapest_share(size, *row, target_).cycles;
    };
    const std::int64_t ones = ones_for(carrier.wide.values.dtype(), target_);
    carrier.adds_rows = cycles(true, ones) <= cycles(false, ones);
    // The ones need a launch, and the product loses its epilogue.
    const double added =
        tile::cycles_of_pass(0, target_) + tile::cycles_of_pass(typical_bytes(carrier.product), target_);
    return cycles(carrier.adds_rows, ones) - cycles(true, 0) + added <
           tile::cycles_of_pass(typical_bytes(carrier.summed.values), target_);
  }

  const Target& target_;
  NodeMap<AxisSet> varying_;
  NodeMap<Facts> facts_;
  NodeMap<Node> sums_;  ///< By the key of their terms.
  std::vector<Carrier> found_;
};

/// The product over operands that have been rewritten.
Node widened_product(const Carrier& carrier, const NodeMap<Node>& rewritten, const Target& target) {
  const auto operand = [&](const Matrix& x) { return viewed_like(x.values, rewritten.at(under_views(x.values))); };
  const Node wide = operand(carrier.wide);
  const Node& depth = wide.shape()[0];
  const Node more = index(ones_for(wide.dtype(), target));
  const Node ones = stored(expand(reshape(constant(wide.dtype(), 1), {index(1), index(1)}), {depth, more}));
  const Node whole = tuple({depth, simplify(wide.shape()[1] + more)});
  Nodes factors{Node(Op::Concat, wide.type(), {whole, wide, ones}, std::int64_t{1}), operand(carrier.summed)};
  if (!carrier.adds_rows) std::swap(factors[0], factors[1]);
  const Nodes shape{depth, factors[0].shape()[1], factors[1].shape()[1]};
  const auto spread = [&](const Node& x, const Nodes& own) {
    return expand(reshape(cast(x, carrier.product.dtype()), own), shape);
  };
  const Node terms = spread(factors[0], {depth, shape[1], index(1)}) * spread(factors[1], {depth, index(1), shape[2]});
  return {Op::Reduce, terms.type(), {terms, tuple({index(1), shape[1], shape[2]})}, ReduceInfo{Op::Add, {0}}};
}

}  // namespace

Arranged carry_sums(Arranged graph, const Target& target) {
  if (!target.copy_engine) return graph;
  const std::vector<Carrier> carriers = Search(graph.outputs, target).take();
  if (carriers.empty()) return graph;
  NodeMap<const Carrier*> replaced;
  for (const Carrier& carrier : carriers) {
    replaced.emplace(carrier.product, &carrier);
    replaced.emplace(carrier.sum, &carrier);
  }

  Arranged result{.decisions = std::move(graph.decisions)};
  const auto given = [&](const Node& node) { return graph.origin.contains(node) ? graph.origin.at(node) : node; };
  NodeMap<Node> rewritten;
  result.outputs = transform(graph.outputs, [&](const Node& node, Nodes sources) {
    Node now = node.with_sources(std::move(sources));
    if (const auto found = replaced.find(node); found != replaced.end()) {
      const Carrier& carrier = *found->second;
      const Node both = widened_product(carrier, rewritten, target);
      result.origin.emplace(both, given(carrier.product));
      const Node width = carrier.wide.values.shape()[1];
      const int axis = carrier.adds_rows ? 1 : 2;
      const Ints order = carrier.wide_first == carrier.adds_rows ? Ints{} : Ints{0, 2, 1};
      now = node == carrier.sum ? ops::slice_axis(both, axis, width, index(1))
                                : permute(ops::slice_axis(both, axis, index(0), width), order);
      now = reshape(now, node.shape());
    }
    if (now != given(node)) result.origin.emplace(now, given(node));
    return rewritten.emplace(node, now).first->second;
  });
  result.decisions.push_back({.site = "fusion",
                              .op = fmt::format("{} sums of operands of products", carriers.size()),
                              .chose = "a column of ones in each other operand",
                              .instead_of = "a kernel for each sum",
                              .because = "the wider product takes less time than reading the operand again"});
  return result;
}

}  // namespace pellucid::schedule
