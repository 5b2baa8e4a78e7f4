#include "tile/view.h"

#include <algorithm>

#include "ir/windows.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/plan.h"

namespace pellucid::tile {

using namespace ir;

Node StridedView::origin(const Places& places, const Node& row, const Node& column) const {
  if (const std::optional<WindowSweeps> sweeps = sweeps_of(view)) {
    const Nodes at = unflatten(column, Nodes{index((*sweeps)[0].taps), index((*sweeps)[1].taps),
                                             depth / ((*sweeps)[0].taps * (*sweeps)[1].taps)});
    return tuple({at[0], at[1], row, at[2]});
  }
  Nodes coordinates;
  for (const Node& range : batch) coordinates.push_back(std::ranges::find(places, range, &Place::range)->coordinate);
  coordinates.push_back(transposed ? column : row);
  coordinates.push_back(transposed ? row : column);
  return tuple(coordinates);
}

std::optional<StridedView> find_view(const Node& access, const Nodes& batch, const Node& row, const Node& column,
                                     const CopyEngine& engine) {
  if (access.is(Op::View)) return StridedView{.view = access, .depth = column[0]};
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
  const int panel = engine.swizzle / size_of(dtype);
  const int whole = static_cast<int>(round_up(columns, panel));
  return builder.shared(dtype, rows, columns, panels(rows, whole, panel, engine.swizzle), ring);
}

}  // namespace pellucid::tile
