#include "schedule/parts.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

constexpr int kDeepestNesting = 4;

Node elements_from(const Nodes& shape, int axis) { return product({shape.begin() + axis, shape.end()}); }

/// The parts stay whole if their axis still starts where one of the new shape does.
bool reshape_parts(Parts& parts, const Nodes& from, Nodes to) {
  const int old_axis = parts.axis;
  parts.axis = static_cast<int>(to.size()) - 1;
  while (parts.axis >= 0 && elements_from(to, parts.axis) != elements_from(from, old_axis)) --parts.axis;
  if (parts.axis < 0) return false;
  for (Node& part : parts.views) {
    to[parts.axis] = exact_quotient(elements_from(part.shape(), old_axis), elements_from(to, parts.axis + 1));
    if (!to[parts.axis] || !to[parts.axis].is(Op::Const)) return false;
    part = reshape(part, to);
  }
  return true;
}

bool view_parts(Parts& parts, const Node& view) {
  if (view.is(Op::Reshape)) return reshape_parts(parts, view[0].shape(), view.shape());
  if (view.is(Op::Permute)) {
    const Ints& order = view.as<Ints>();
    parts.axis = static_cast<int>(std::ranges::find(order, parts.axis) - order.begin());
    for (Node& part : parts.views) part = permute(part, order);
    return true;
  }
  const bool keeps_axis = view.shape()[parts.axis] == view[0].shape()[parts.axis];
  if (view.is(Op::After) || !keeps_axis || (view.is(Op::Slice) && view.as<Ints>()[parts.axis] != 1)) return false;
  Nodes sources = view.sources();
  for (Node& part : parts.views) {
    Nodes shape = view.shape();
    shape[parts.axis] = part.shape()[parts.axis];
    sources.front() = part;
    sources.back() = tuple(shape);
    part = view.with_sources(sources);
  }
  return true;
}

std::optional<Parts> find_parts(const Node& x, int nesting) {
  const Node& join = under_views(x);
  if (!join.is(Op::Concat) || nesting == kDeepestNesting) return std::nullopt;
  Parts parts{.axis = static_cast<int>(join.number()), .joins = {join}};
  for (const Node& part : std::span(join.sources()).subspan(1)) {
    if (!part.shape()[parts.axis].is(Op::Const) || product(part.shape()).max() == 0) return std::nullopt;
    std::optional<Parts> inner = find_parts(part, nesting + 1);
    if (!inner || inner->axis != parts.axis) inner = Parts{.views = {part}};
    parts.views.insert(parts.views.end(), inner->views.begin(), inner->views.end());
    parts.joins.insert(parts.joins.end(), inner->joins.begin(), inner->joins.end());
  }
  Nodes views;
  for (Node view = x; view != join; view = Node(view[0])) views.push_back(view);
  const bool whole = parts.views.size() > 1 && std::all_of(views.rbegin(), views.rend(),
                                                           [&](const Node& view) { return view_parts(parts, view); });
  return whole ? std::optional(parts) : std::nullopt;
}

}  // namespace

std::optional<Parts> parts_of(const Node& x) { return find_parts(x, 0); }

}  // namespace pellucid::schedule
