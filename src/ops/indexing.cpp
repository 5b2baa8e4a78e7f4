#include "ops/indexing.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;
using ir::le;
using ir::lt;
using ir::simplify;
using Kind = IndexItem::Kind;

/// What an index selects: a strided box of the tensor, and from that box the elements that the arrays name.
struct Selection {
  Nodes starts;
  Nodes extents;
  Ints steps;
  Nodes view;  ///< The shape of the box, without the axes of positions and with the new axes.

  Nodes arrays;
  Ints array_axes;    ///< The axes of the view that they index.
  int placement = 0;  ///< The axis of the result at which their common shape begins.
};

/// A position that may count from the end, counted from the front. The sign of one that is known only at run time is
/// taken from its bounds, so that the difference of two stays simple, and is then assumed. It must be below `limit`.
Node from_front(const Node& position, const Node& extent, const Node& limit) {
  const bool from_end = position.min() < 0 && position.max() <= 0;
  Node front = simplify(from_end ? position + extent : position);
  require(
      le(0, front) & lt(front, from_end ? extent : limit),
      [&] {
        return fmt::format("index {} is out of range for an axis of extent {}", describe(position), describe(extent));
      },
      Assumption::Error::Index);
  return front;
}

void add_range(Selection& selection, const IndexItem& item, const Node& extent) {
  if (item.step == 0) fail<ValueError>("the step of a slice cannot be 0");
  // No axis is this long, and staying below it keeps the arithmetic from overflowing.
  constexpr std::int64_t kFar = std::int64_t{1} << 61;
  const std::int64_t step = std::clamp(item.step, -kFar, kFar);
  const Node lowest = index(step > 0 ? 0 : -1);
  const Node highest = step > 0 ? extent : extent - 1;
  bool clamped = true;
  const auto end_of = [&](const Node& given, const Node& otherwise) {
    if (!given) return otherwise;
    const auto value = ir::integer_of(given);
    clamped = clamped && value;
    if (!value) return from_front(given, extent, highest + 1);
    const std::int64_t near = std::clamp(*value, -kFar, kFar);
    return near < 0 ? ir::maximum(extent + near, lowest) : ir::minimum(near, highest);
  };
  const Node start = simplify(end_of(item.first, step > 0 ? lowest : highest));
  const Node stop = end_of(item.stop, step > 0 ? highest : lowest);
  Node distance = simplify(step > 0 ? stop - start : start - stop);
  if (!clamped && distance.max() >= 0) {
    require(
        le(0, distance),
        [&] {
          return fmt::format("the slice from {} to {} runs backwards", describe(start), describe(simplify(stop)));
        },
        Assumption::Error::Index);
  } else if (item.first && item.stop) {
    distance = ir::maximum(distance, 0);
  }
  const Node count = simplify(ir::ceil_div(distance, std::abs(step)));
  selection.starts.push_back(count.max() == 0 ? index(0) : start);
  selection.extents.push_back(count);
  selection.steps.push_back(count.max() <= 1 ? 1 : step);
  selection.view.push_back(count);
}

/// The items with their ellipsis, or the missing axes at the end, spelled out. An ellipsis stays, since even one that
/// stands for nothing separates the arrays around it.
std::vector<IndexItem> spelled_out(const Node& x, std::vector<IndexItem> items) {
  const auto count = [&](Kind kind) { return std::ranges::count(items, kind, &IndexItem::kind); };
  if (count(Kind::Ellipsis) > 1) fail<IndexError>("an index may have only one ellipsis");
  const std::int64_t used = count(Kind::Position) + count(Kind::Range) + count(Kind::Array);
  if (used > x.rank()) fail<IndexError>("{} indices are too many for the shape {}", used, describe(x.shape()));
  items.insert(std::ranges::find(items, Kind::Ellipsis, &IndexItem::kind), x.rank() - used, IndexItem{});
  return items;
}

Selection select(const Node& x, const std::vector<IndexItem>& items) {
  Selection selection;
  int runs = 0;  // Of neighbouring arrays and positions.
  bool in_run = false;
  for (const IndexItem& item : spelled_out(x, items)) {
    const bool picks = item.kind == Kind::Position || item.kind == Kind::Array;
    if (picks && !in_run) selection.placement = ++runs == 1 ? static_cast<int>(selection.view.size()) : 0;
    in_run = picks;
    if (item.kind == Kind::NewAxis) selection.view.push_back(index(1));
    if (item.kind == Kind::NewAxis || item.kind == Kind::Ellipsis) continue;
    const Node& extent = x.shape()[selection.starts.size()];
    if (item.kind == Kind::Position) {
      selection.starts.push_back(from_front(item.first, extent, extent));
      selection.extents.push_back(index(1));
      selection.steps.push_back(1);
    } else if (item.kind == Kind::Array) {
      check_indices("index", item.first);
      selection.arrays.push_back(item.first);
      selection.array_axes.push_back(std::ssize(selection.view));
      add_range(selection, {}, extent);
    } else {
      add_range(selection, item, extent);
    }
  }
  check_shape("index", selection.view);
  return selection;
}

/// The view as a table with one row for each combination of the arrays' positions.
struct Table {
  Ints order;  ///< Brings the arrays' axes to the front.
  Nodes permuted;
  Nodes shape;
  Node rows;  ///< The row that each element of the arrays' common shape names.
};

Node rows_of(const Selection& selection, const Node& count) {
  if (selection.arrays.size() == 1) return selection.arrays.front();
  std::vector<Nodes> shapes;
  for (const Node& array : selection.arrays) shapes.push_back(array.shape());
  const Nodes shape = broadcast_shapes("index", shapes);
  Node row;
  Node inside;
  for (std::size_t i = 0; i < selection.arrays.size(); ++i) {
    const Node extent = convert(selection.view[selection.array_axes[i]], DType::Int64);
    const Node& array = selection.arrays[i];
    Node at = broadcast_to("index", convert(array, DType::Int64), shape);
    if (is_signed(array.dtype())) at = ir::where(lt(at, 0), at + extent, at);
    const Node within = le(0, at) & lt(at, extent);
    row = row ? row * extent + at : at;
    inside = inside ? inside & within : within;
  }
  // A position past its own axis must not land in another row, so it is sent past the whole table.
  return ir::where(inside, row, convert(count, DType::Int64));
}

Table table_of(const Selection& selection) {
  Table table{.order = selection.array_axes};
  for (std::int64_t axis = 0; axis < std::ssize(selection.view); ++axis) {
    if (std::ranges::count(selection.array_axes, axis) == 0) table.order.push_back(axis);
  }
  for (const std::int64_t axis : table.order) table.permuted.push_back(selection.view[axis]);
  const auto rest = table.permuted.begin() + std::ssize(selection.arrays);
  table.shape = {ir::product({table.permuted.begin(), rest})};
  table.shape.insert(table.shape.end(), rest, table.permuted.end());
  table.rows = rows_of(selection, table.shape.front());
  return table;
}

/// Moves the first `count` axes of `rank` to `placement`.
Ints placing_order(int rank, int count, int placement) {
  Ints order = normal_axes("index", {}, rank);
  std::rotate(order.begin(), order.begin() + count, order.begin() + count + placement);
  return order;
}

Node view_of(const Node& x, const Selection& selection) {
  return reshape(slice(x, selection.starts, selection.extents, selection.steps), selection.view);
}

Node picked(const Node& view, const Selection& selection, const Table& table) {
  const Node rows = take("index", reshape(permute(view, table.order), table.shape), table.rows, 0);
  return permute(rows, placing_order(rows.rank(), table.rows.rank(), selection.placement));
}

Node fitted(const Node& value, const Nodes& shape) {
  Nodes own = value.shape();
  while (own.size() > shape.size() && is_one(own.front())) own.erase(own.begin());
  return broadcast_to("assignment", reshape(value, own), shape);
}

}  // namespace

Node get_item(const Node& x, const std::vector<IndexItem>& items) {
  const Selection selection = select(x, items);
  const Node view = view_of(x, selection);
  return selection.arrays.empty() ? view : picked(view, selection, table_of(selection));
}

Node set_item(const Node& x, const std::vector<IndexItem>& items, const Node& value, Op combine) {
  const Selection selection = select(x, items);
  const auto written = [&](const Node& view) {
    return update(x, reshape(view, selection.extents), selection.starts, selection.steps);
  };
  if (selection.arrays.empty()) return written(fitted(value, selection.view));

  const Node view = view_of(x, selection);
  const Table table = table_of(selection);
  const Node placed = fitted(value, picked(view, selection, table).shape());
  const Node rows = flatten(table.rows);
  const Node values = permute(placed, inverse(placing_order(placed.rank(), table.rows.rank(), selection.placement)));
  const Node scattered(Op::Scatter, x.dtype(),
                       {reshape(permute(view, table.order), table.shape), rows,
                        reshape(values, with_extent(table.shape, 0, rows.shape()[0]))},
                       ir::ReduceInfo{combine, {}});
  return written(permute(reshape(scattered, table.permuted), inverse(table.order)));
}

}  // namespace pellucid::ops
