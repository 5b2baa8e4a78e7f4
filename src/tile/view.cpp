#include "tile/view.h"

#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {

using namespace ir;

Node StridedView::origin(const Places& places, const Node& row, const Node& column) const {
  Nodes coordinates;
  for (const Node& range : batch) coordinates.push_back(std::ranges::find(places, range, &Place::range)->coordinate);
  coordinates.push_back(transposed ? column : row);
  coordinates.push_back(transposed ? row : column);
  return tuple(coordinates);
}

std::optional<StridedView> find_view(const Node& access, const Nodes& batch, const Node& row, const Node& column,
                                     const CopyEngine& engine) {
  const Node& plain = access.is(Op::Cast) ? access[0] : access;
  const bool ungated = (plain.is(Op::Load) && plain.size() == 1) || (plain.is(Op::Store) && plain.size() == 2);
  if (!engine || !ungated || reads_memory(plain[0])) return std::nullopt;
  const Node& buffer = plain[0][0];
  const Node& offset = plain[0][1];
  const int unit = engine.alignment / size_of(buffer.dtype());

  StridedView found{.transposed = !is_contiguous(plain, column)};
  std::ranges::copy_if(batch, std::back_inserter(found.batch),
                       [&](const Node& range) { return depends_on(offset, range); });
  Nodes axes = found.batch;
  axes.push_back(found.transposed ? column : row);
  axes.push_back(found.transposed ? row : column);
  if (static_cast<int>(axes.size()) > engine.max_rank) return std::nullopt;

  Nodes strides;
  Node start = offset;
  for (const Node& axis : axes) {
    Node stride = stride_of(offset, axis);
    if (!stride || stride.ranges() != 0 || stride.min() < 0) return std::nullopt;
    start = start - stride * axis;
    const bool last = &axis == &axes.back();
    if (!last && is_constant(axis[0], 1)) stride = index(unit);  // No second row is ever read.
    if (last ? !is_constant(stride, 1) : is_constant(stride, 0) || known_divisor(stride) % unit != 0)
      return std::nullopt;
    if (axis[0].is(Op::Const) && axis[0].number() > INT32_MAX) return std::nullopt;
    strides.push_back(stride);
  }
  start = simplify(start);
  if (start.ranges() != 0 || known_divisor(start) % unit != 0) return std::nullopt;
  found.view = Node(Op::View, buffer.type(), {buffer, start, tuple(extents_of(axes)), tuple(strides)}, ViewInfo{});
  return found;
}

Node swizzled_tile(Builder& builder, DType dtype, int rows, int columns, const CopyEngine& engine, const Node& ring) {
  return builder.shared(dtype, rows, columns, panels(rows, columns, engine.swizzle / size_of(dtype), engine.swizzle),
                        ring);
}

void write_results(Builder& builder, const Node& group, const Places& batch, const Place& row, const Place& column,
                   const Layout& layout, const Node& result, const MapBody& value, const CopyEngine& engine) {
  Nodes batch_ranges;
  for (const Place& at : batch) batch_ranges.push_back(at.range);
  const auto at = [&](const Node& expression, const Node& r, const Node& c) {
    return place(expression, batch + Places{row.moved(r), column.moved(c)}, {{result, value(r, c)}});
  };

  Nodes direct;
  std::vector<std::pair<Node, StridedView>> copied;
  int widest = 1;
  for (const Node& output : group.sources()) {
    const std::optional<StridedView> view = find_view(output, batch_ranges, row.range, column.range, engine);
    const int bytes = size_of(output[1].dtype());
    // The engine writes whole units, so a row that ends inside one would spill into its neighbour.
    if (view && !view->transposed && bytes >= 2 && known_divisor(column.range[0]) * bytes % engine.alignment == 0) {
      copied.emplace_back(output[1], *view);
      widest = std::max(widest, bytes);
    } else {
      direct.push_back(output);
    }
  }
  if (copied.empty()) {
    builder.map(layout, [&](const Node& r, const Node& c) { return at(group, r, c); });
    return;
  }

  // A strip of columns at a time, so that its copy runs while the next strip is computed.
  const int width = std::min(engine.swizzle / widest, layout.extent(1));
  const Layout strip = layout.sliced(1, width);
  for (int first = 0; first < layout.extent(1); first += width) {
    Nodes tiles;
    builder.map(strip, [&](const Node& r, const Node& c) {
      Nodes stores = at(statement(Op::Group, direct), r, c + first).sources();
      for (const auto& [stored, view] : copied) {
        tiles.push_back(builder.registers(stored.dtype(), strip));
        stores.push_back(write(tiles.back(), r, c, at(stored, r, c + first)));
      }
      return statement(Op::Group, stores);
    });
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const StridedView& view = copied[i].second;
      builder.emit(Op::CopyOut, {tiles[i], view.view, view.origin(batch, row.coordinate, column.coordinate + first)});
    }
  }
}

}  // namespace pellucid::tile
