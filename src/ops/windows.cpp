#include "ops/windows.h"

#include "ops/movement.h"

namespace pellucid::ops {

using ir::index;
using ir::simplify;

Node frame(const Node& x, int axis, const Node& before, const Node& length, const Node& fill) {
  std::vector<std::pair<Node, Node>> widths(x.rank(), {index(0), index(0)});
  widths[axis] = {simplify(ir::maximum(before, 0)),
                  simplify(ir::maximum(simplify(length - before - x.shape()[axis]), 0))};
  return slice_axis(pad(x, widths, fill), axis, ir::maximum(simplify(0 - before), 0), length);
}

Node unfold(const Node& x, int axis, const Sweep& sweep, const Node& fill) {
  const auto split = [&](const Node& from, const Node& outer, const Node& inner) {
    return reshape(from, split_extent(from.shape(), axis, outer, inner));
  };
  const Node length = sweep.length();
  const Node line = frame(x, axis, sweep.before, length, fill);
  if (sweep.dilation == 1 && sweep.kernel == index(sweep.stride)) {
    return move_axis(split(line, sweep.windows, sweep.kernel), axis, axis + 1);
  }
  Node rows = unsqueeze(line, axis);
  if (!is_one(sweep.kernel)) {
    // In rows that are `dilation` longer than the repeating line, each starts that much later in it.
    const Node pitch = simplify(length + sweep.dilation);
    const Node copies = simplify(sweep.kernel + 2);
    const Node repeated = reshape(broadcast_to("unfold", rows, with_extent(rows.shape(), axis, copies)),
                                  with_extent(x.shape(), axis, ir::product({copies, length})));
    rows = split(slice_axis(repeated, axis, index(0), ir::product({sweep.kernel, pitch})), sweep.kernel, pitch);
  }
  Ints steps(rows.rank(), 1);
  steps[axis + 1] = sweep.stride;
  return slice(rows, Nodes(rows.rank(), index(0)), with_extent(rows.shape(), axis + 1, sweep.windows), steps);
}

Node with_stored_padding(const Node& x, int first, Sweeps& sweeps) {
  Nodes shape = x.shape();
  Nodes starts(x.rank(), index(0));
  int axis = first;
  for (Sweep& sweep : sweeps) {
    starts[axis] = simplify(ir::maximum(sweep.before, 0));
    sweep.before = simplify(sweep.before - starts[axis]);
    shape[axis] = simplify(ir::maximum(simplify(starts[axis] + shape[axis]), simplify(sweep.length() - sweep.before)));
    ++axis;
  }
  return update(broadcast_to("pad", ir::constant(x.dtype(), 0), shape), x, starts, Ints(x.rank(), 1));
}

Nodes spatial(const Node& x) { return {x.shape().begin() + kFirstSpatial, x.shape().end()}; }

Nodes joined(Nodes first, const Nodes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Nodes counts_of(const Sweeps& sweeps) {
  Nodes counts;
  for (const Sweep& sweep : sweeps) counts.push_back(sweep.windows);
  return counts;
}

}  // namespace pellucid::ops
