#include "tile/segments.h"

#include <algorithm>
#include <set>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// The ends of a range, and the places between at which a comparison in the operand changes.
std::set<std::int64_t> cuts_of(const Node& operand, const Node& range) {
  std::set<std::int64_t> cuts{0, range[0].max()};
  for (const Node& node : toposort(operand)) {
    if ((!node.is(Op::Lt) && !node.is(Op::Le)) || node[0].dtype() != DType::Index) continue;
    // It holds where this is negative.
    const Linear gap = Linear::of(simplify(node[0] - node[1] - (node.is(Op::Le) ? 1 : 0)));
    if (gap.terms.size() != 1 || std::abs(gap.terms[0].factor) != 1) continue;
    const auto& [atom, slope] = gap.terms[0];
    const bool divided = atom.is(Op::FloorDiv) && atom[0] == range && atom[1].is(Op::Const);
    if (atom != range && !divided) continue;
    const std::int64_t cut = (slope == 1 ? -gap.constant : gap.constant + 1) * (divided ? atom[1].number() : 1);
    cuts.insert(std::clamp<std::int64_t>(cut, 0, range[0].max()));
  }
  return cuts;
}

std::optional<Segments> cut_along(bool sum, const Node& operand, const Nodes& batch, const Node& side, const Node& k,
                                  const CopyEngine& engine) {
  const Node& whole = sum ? k : side;
  const std::set<std::int64_t> cuts = cuts_of(operand, whole);
  if (!whole[0].is(Op::Const) || cuts.size() < 3 || cuts.size() > kMostSegments + 1) return std::nullopt;
  Segments found{.along_sum = sum};
  for (auto start = cuts.begin(), end = std::next(start); end != cuts.end(); ++start, ++end) {
    const Node part = range(static_cast<int>(whole.number()), index(*end - *start));
    const Node value = simplify(substitute(operand, {{whole, part + index(*start)}}));
    const std::optional<StridedView> view = find_view(value, batch, sum ? side : part, sum ? part : k, engine);
    if (!view || *start % (sum ? kSegmentDepth : kSegmentWidth) != 0) return std::nullopt;
    found.views.push_back(*view);
    found.starts.push_back(*start);
    if (view->transposed != found.transposed() || view->view.dtype() != found.dtype()) return std::nullopt;
  }
  return found;
}

}  // namespace

bool Segments::suit(int extent) const {
  return along_sum || std::ranges::all_of(starts, [&](std::int64_t start) { return start % extent == 0; });
}

Node Segments::copy_in(const Node& tile, const Places& batch, const Node& side, const Node& k,
                       const Argument& how) const {
  const Node& at = along_sum ? k : side;
  Nodes copies;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const Node within = i == 0 ? at : at - index(starts[i]);
    const Node origin = views[i].origin(batch, along_sum ? side : within, along_sum ? within : k);
    const Node copy = statement(Op::CopyIn, {tile, views[i].view, origin}, how);
    if (views.size() == 1) return copy;
    const Node after = i == 0 ? boolean(true) : le(0, within);
    const Node before = i + 1 == views.size() ? boolean(true) : lt(at, index(starts[i + 1]));
    const Node holds = simplify(after & before);
    if (is_constant(holds, 1)) return copy;
    if (!is_constant(holds, 0)) copies.push_back(statement(Op::If, {holds, statement(Op::Block, {copy})}));
  }
  return statement(Op::Block, copies);
}

std::optional<Segments> find_segments(const Node& operand, const Nodes& batch, const Node& side, const Node& k,
                                      const CopyEngine& engine) {
  if (const std::optional<StridedView> view = find_view(operand, batch, side, k, engine))
    return Segments{.views = {*view}, .starts = {0}};
  const std::optional<Segments> found = cut_along(true, operand, batch, side, k, engine);
  return found ? found : cut_along(false, operand, batch, side, k, engine);
}

}  // namespace pellucid::tile
