#include "schedule/operands.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/parts.h"
#include "schedule/split.h"
#include "symbolic/coordinates.h"
#include "tile/contraction.h"
#include "tile/segments.h"

namespace pellucid::schedule {

using namespace ir;

namespace {

Nodes ranges_over(const Nodes& shape) {
  Nodes ranges;
  for (const Node& extent : shape) ranges.push_back(range(static_cast<int>(ranges.size()), extent));
  return ranges;
}

}  // namespace

/// The element that `x` has at `coordinates`, as a load from the tensor below its views, which is added to `bases`.
/// With `joins`, it looks through concatenations too.
Node Operands::trace(Node x, Nodes coordinates, Nodes& bases, bool joins) const {
  for (; is_view(x) && !notes_.stored.contains(x); x = Node(x[0])) coordinates = source_coordinates(x, coordinates);
  if (!joins || !x.is(Op::Concat) || notes_.stored.contains(x)) {
    bases.push_back(x);
    const Node buffer = param(static_cast<int>(bases.size()), x.dtype(), {product(x.shape())});
    return load(address(buffer, simplify(flatten(coordinates, x.shape()))));
  }
  Node value;
  Node& position = coordinates[x.number()];
  for (const Node& part : operands_of(x)) {
    const Node own = trace(part, coordinates, bases, true);
    value = value ? where(lt(position, 0), value, own) : own;
    position = position - part.shape()[x.number()];
  }
  return simplify(value);
}

/// Stores `x` with `last` as its innermost axes and aligned rows, and returns a view of that copy with x's shape.
/// An axis along which it only repeats is stored once, unless that is `whole`.
Node Operands::copy_aligned(const Node& x, const Ints& last, const std::string& user, int whole) {
  Nodes compact = x.shape();
  Ints order;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::find(last, axis) != last.end()) continue;
    if ((axes_.of(x) >> axis & 1) == 0 && axis != whole) compact[axis] = simplify(minimum(compact[axis], 1));
    order.push_back(axis);
  }
  const auto outer = static_cast<int>(order.size());
  order.insert(order.end(), last.begin(), last.end());
  const Node ordered = permute(crop(x, compact), order);
  Nodes rows(ordered.shape().begin(), ordered.shape().begin() + outer);
  rows.push_back(product({ordered.shape().begin() + outer, ordered.shape().end()}));
  const int unit = target_.copy_engine.alignment / size_of(x.dtype());
  const Node copy = pad(reshape(ordered, rows), outer, ceil_div(rows.back(), unit) * unit, constant(x.dtype(), 0));
  notes_.stored.insert(copy);
  notes_.decisions.push_back({.site = "operand",
                              .op = user,
                              .chose = "an aligned copy",
                              .instead_of = "reading in place",
                              .because = "the copy engine needs constant strides, one of them 1 and the others aligned",
                              .required = target_.copy_engine.alignment,
                              .slow_path = copy.is(Op::Concat)});
  return expand(permute(reshape(crop(copy, rows), ordered.shape()), ops::inverse(order)), x.shape());
}

struct Operands::Reach {
  Nodes bases;
  std::optional<tile::Segments> segments;
};

/// How the copy engine could read one operand of a product from the tensors below it. Nothing if it is no product.
std::optional<Operands::Reach> Operands::reach(const Node& node, const Nodes& operands, std::size_t side,
                                               bool joins) const {
  const Ints& axes = node.as<ReduceInfo>().axes;
  Nodes coordinates = ranges_over(operands[0].shape());
  Nodes kept;
  Nodes reduced;
  for (Node& coordinate : coordinates) {
    if (is_constant(coordinate[0], 1)) {
      coordinate = index(0);
    } else {
      (std::ranges::find(axes, coordinate.number()) == axes.end() ? kept : reduced).push_back(coordinate);
    }
  }
  Reach result;
  Nodes others;
  const Node own = trace(operands[side], coordinates, result.bases, joins);
  const Node other = trace(operands[1 - side], coordinates, others);
  reduced.insert(reduced.begin(), cast(own, node.dtype()) * cast(other, node.dtype()));
  const auto found = tile::find_contraction(Node(Op::Reduce, node.type(), reduced, ReduceInfo{}), kept);
  if (!found) return std::nullopt;
  result.segments = tile::find_segments(found->a, found->batch, found->m, found->k, target_.copy_engine);
  return result;
}

/// Looks for a way to store `base` from which the copy engine reaches that operand, for the next run to take.
bool Operands::find_relayout(const Node& node, Nodes operands, std::size_t side, const Node& base) {
  const Node given = notes_.origin.contains(base) ? notes_.origin.at(base) : base;
  const Node operand = operands[side];
  if (relayouts_ == nullptr || notes_.stored.contains(base)) return false;
  if (relayouts_->contains(given)) return true;
  for (const Relayout& relayout : relayouts_for(operand, base, target_.copy_engine.alignment / size_of(base.dtype()))) {
    const bool fresh = notes_.stored.insert(relayout.stored(base)).second;
    operands[side] = substitute(operand, {{base, relayout.restored(base)}});
    const std::optional<Reach> found = reach(node, operands, side);
    if (fresh) notes_.stored.erase(relayout.stored(base));
    if (!found || !found->segments) continue;
    relayouts_->emplace(given, relayout);
    return true;
  }
  return false;
}

/// Whether a tensor lies in memory by itself whatever reads it: it is given or stored, or ends a kernel of tiles.
bool Operands::lies_apart(Node x) const {
  while (is_view(x) && !notes_.stored.contains(x)) x = Node(x[0]);
  if (x.is(Op::Param) || notes_.stored.contains(x)) return true;
  const auto is_whole = [](const Node& source) { return source.rank() > 0 && !source.is(Op::Expand); };
  while ((is_arithmetic(x.op()) || x.is(Op::Reshape) || x.is(Op::Permute)) &&
         std::ranges::any_of(operands_of(x), is_whole))
    x = Node(*std::ranges::find_if(operands_of(x), is_whole));
  return x.is(Op::Call) || is_contraction(x, axes_.known());
}

/// Leaves an operand unjoined if all of its parts but one are such tensors, and the copy engine can read each.
bool Operands::read_in_parts(const Node& node, const Nodes& operands, std::size_t side) {
  const std::optional<Parts> parts = parts_of(operands[side]);
  if (!parts || parts->views.size() > tile::kMostSegments) return false;
  const bool along_sum = std::ranges::count(node.as<ReduceInfo>().axes, parts->axis) != 0;
  const auto fits = [&](const Node& part) {
    return part.shape()[parts->axis].number() % (along_sum ? tile::kSegmentDepth : tile::kSegmentWidth) == 0;
  };
  const auto needs_kernel = [&](const Node& part) { return !lies_apart(part); };
  if (!std::all_of(parts->views.begin(), parts->views.end() - 1, fits) ||
      std::ranges::count_if(parts->views, needs_kernel) > 1) {
    return false;
  }
  const std::array varying{axes_.of(operands[0]), axes_.of(operands[1])};
  if (Prepared unused; along_sum && split_product(node, operands, varying, target_, unused) != node) return false;

  const std::optional<Reach> found = reach(node, operands, side, true);
  if (found && found->segments && found->bases.size() > 1) {
    notes_.stored.insert(found->bases.begin(), found->bases.end());
    notes_.inlined.insert(parts->joins.begin(), parts->joins.end());
    notes_.decisions.push_back({.site = "operand",
                                .op = "matmul",
                                .chose = fmt::format("reading {} parts where they lie", found->bases.size()),
                                .instead_of = "joining them first",
                                .because = "each step of the copy engine lies in one of them"});
    return true;
  }
  bool relays = false;
  for (const Node& part : parts->views) {
    Nodes own(2, crop(operands[1 - side], part.shape()));
    own[side] = part;
    const std::optional<Reach> alone = reach(node, own, side);
    if (alone && alone->segments) continue;
    relays = alone && find_relayout(node, own, side, alone->bases[0]);
    if (!relays) break;
  }
  return relays;
}

Node Operands::relaid(const Node& node, const Relayout& relayout) {
  notes_.stored.insert(relayout.stored(node));
  notes_.decisions.push_back(
      {.site = "operand",
       .op = "matmul",
       .chose = relayout.unit > 1 ? "storing it with padded rows" : "storing it in another order",
       .instead_of = "an aligned copy",
       .because = "the copy engine can read it so"});
  return relayout.restored(node);
}

bool Operands::for_product(const Node& node, Nodes& operands, bool by_engine) {
  for (const std::size_t side : {0, 1}) {
    const std::optional<Reach> found = reach(node, operands, side);
    if (!found) return false;
    if (by_engine && read_in_parts(node, operands, side)) continue;
    // A subgroup's operands are staged by the block's own threads, which reach any stored tensor.
    if (!by_engine || found->segments) {
      notes_.stored.insert(found->bases[0]);
    } else {
      find_relayout(node, operands, side, found->bases[0]);
      operands[side] = copy_aligned(operands[side], node.as<ReduceInfo>().axes, "matmul");
    }
  }
  return true;
}

Node Operands::for_attention(const Node& operand, bool by_engine) {
  const int rank = operand.rank();
  const Nodes ranges = ranges_over(operand.shape());
  Nodes bases;
  const auto view = tile::find_view(trace(operand, ranges, bases), {ranges.begin(), ranges.end() - 2}, ranges[rank - 2],
                                    ranges.back(), target_.copy_engine);
  if (by_engine && (!view || view->transposed)) return copy_aligned(operand, {rank - 1}, "attention", rank - 2);
  notes_.stored.insert(bases[0]);
  return operand;
}

}  // namespace pellucid::schedule
