#include "schedule/movement.h"

#include <algorithm>

#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// Axes of two shapes that hold the same elements, without those of extent 1.
struct Run {
  std::vector<int> from;
  std::vector<int> to;
};

std::vector<int> real_axes(const Nodes& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < static_cast<int>(shape.size()); ++axis) {
    if (!is_constant(shape[axis], 1)) axes.push_back(axis);
  }
  return axes;
}

Nodes pick(const Nodes& items, const std::vector<int>& axes) {
  Nodes picked;
  for (const int axis : axes) picked.push_back(items[axis]);
  return picked;
}

/// Cuts a reshape wherever both shapes have covered the same count, so that most axes pass through undivided.
std::vector<Run> runs_of(const Nodes& from, const Nodes& to) {
  const std::vector<int> left = real_axes(from);
  const std::vector<int> right = real_axes(to);
  std::vector<Run> runs;
  Run run;
  for (std::size_t i = 0, j = 0; i < left.size() || j < right.size();) {
    const Node have = product(pick(from, run.from));
    const Node want = product(pick(to, run.to));
    const bool take_left = j == right.size() || (i < left.size() && exact_quotient(want, have));
    if (take_left) {
      run.from.push_back(left[i++]);
    } else {
      run.to.push_back(right[j++]);
    }
    if (product(pick(from, run.from)) == product(pick(to, run.to))) runs.push_back(std::exchange(run, {}));
  }
  if (!run.from.empty() || !run.to.empty()) runs.push_back(run);
  return runs;
}

Nodes reshaped_coordinates(const Nodes& from, const Nodes& to, const Nodes& coordinates) {
  Nodes result(to.size(), index(0));
  for (const Run& run : runs_of(from, to)) {
    const Nodes parts = unflatten(flatten(pick(coordinates, run.from), pick(from, run.from)), pick(to, run.to));
    for (std::size_t i = 0; i < parts.size(); ++i) result[run.to[i]] = parts[i];
  }
  return result;
}

bool has(AxisSet set, std::int64_t axis) { return (set >> axis & 1) != 0; }

Node moved(Op op, const Node& x, Nodes shape) {
  return shape == x.shape() ? x : Node(op, x.type(), {x, tuple(std::move(shape))});
}

}  // namespace

bool is_view(const Node& node) { return node.op() >= Op::Reshape && node.op() <= Op::Slice; }

const Node& under_views(const Node& x) {
  const Node* at = &x;
  while (is_view(*at)) at = &(*at)[0];
  return *at;
}

Node viewed_like(const Node& x, Node base) {
  Nodes views;
  for (Node view = x; is_view(view); view = Node(view[0])) views.push_back(view);
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    Nodes sources = view->sources();
    sources[0] = base;
    base = Node(view->op(), base.type(), std::move(sources), view->argument());
  }
  return base;
}

Node narrow_form(const Node& x) {
  const Node& base = under_views(x);
  if (!base.is(Op::Cast) || size_of(base[0].dtype()) >= size_of(base.dtype())) return {};
  return viewed_like(x, base[0]);
}

Node Converted::applied_to(Node x) const {
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) x = step->with_sources({x});
  return x;
}

Converted under_conversions(const Node& x, const NodeSet& ends) {
  Converted found{x};
  for (Node& at = found.source; (at.is(Op::Cast) || at.is(Op::Narrow) || at.is(Op::Reshape)) && !ends.contains(at);
       at = Node(at[0])) {
    if (!at.is(Op::Reshape)) found.steps.push_back(at);
  }
  return found;
}

bool undoes(const Node& later, const Node& earlier) {
  if (is_constant(product(later.shape()), 0)) return false;
  Nodes at;
  for (const Node& extent : later.shape()) at.push_back(range(static_cast<int>(at.size()), extent));
  const Node between = reshape(earlier, later[0].shape());
  Nodes from = source_coordinates(later, at);
  if (between != earlier) from = source_coordinates(between, from);
  return simplify(flatten(source_coordinates(earlier, from), earlier[0].shape())) ==
         simplify(flatten(at, later.shape()));
}

bool is_invertible(const Node& view) {
  return view.is(Op::Expand) ? view.shape() == view[0].shape() : !view.is(Op::Slice);
}

Nodes sliced_coordinates(const Node& starts, const Ints& steps, const Nodes& coordinates) {
  Nodes result;
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis)
    result.push_back(starts[axis] + coordinates[axis] * steps[axis]);
  return result;
}

Nodes source_coordinates(const Node& view, const Nodes& coordinates) {
  if (view.is(Op::Reshape)) return reshaped_coordinates(view.shape(), view[0].shape(), coordinates);
  if (view.is(Op::Slice)) return sliced_coordinates(view[1], view.as<Ints>(), coordinates);
  Nodes result = coordinates;
  for (std::size_t axis = 0; axis < result.size(); ++axis) {
    if (view.is(Op::Permute)) {
      result[view.as<Ints>()[axis]] = coordinates[axis];
    } else if (view[0].shape()[axis].max() <= 1) {  // Also an extent that is 1 unless the tensor is empty.
      result[axis] = index(0);
    }
  }
  return result;
}

Nodes view_coordinates(const Node& view, const Nodes& coordinates) {
  if (!view.is(Op::Permute)) return reshaped_coordinates(view[0].shape(), view.shape(), coordinates);
  Nodes result;
  for (const std::int64_t axis : view.as<Ints>()) result.push_back(coordinates[axis]);
  return result;
}

AxisSet varying_axes(const Node& view, AxisSet source) {
  AxisSet result = 0;
  if (view.is(Op::Reshape)) {
    for (const Run& run : runs_of(view[0].shape(), view.shape())) {
      if (std::ranges::none_of(run.from, [&](int axis) { return has(source, axis); })) continue;
      for (const int axis : run.to) result |= 1U << axis;
    }
    return result;
  }
  for (const int axis : real_axes(view.shape())) {
    if (has(source, view.is(Op::Permute) ? view.as<Ints>()[axis] : axis)) result |= 1U << axis;
  }
  return result;
}

Node reshape(const Node& x, Nodes shape) { return moved(Op::Reshape, x, std::move(shape)); }

Node expand(const Node& x, Nodes shape) { return moved(Op::Expand, x, std::move(shape)); }

Node permute(const Node& x, const Ints& order) {
  return std::ranges::is_sorted(order) ? x : Node(Op::Permute, x.type(), {x}, order);
}

Node crop(const Node& x, const Nodes& shape) { return ops::slice(x, Nodes(x.rank(), index(0)), shape); }

Node pad(const Node& x, int axis, const Node& extent, const Node& fill) {
  Nodes whole = x.shape();
  Nodes added = x.shape();
  whole[axis] = simplify(extent);
  added[axis] = simplify(extent - x.shape()[axis]);
  if (is_constant(added[axis], 0)) return x;
  const Node filler = expand(reshape(fill, Nodes(x.rank(), index(1))), added);
  return {Op::Concat, x.type(), {tuple(whole), x, filler}, std::int64_t{axis}};
}

}  // namespace pellucid::schedule
