#include "lower/runs.h"

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"

namespace pellucid::lower {
namespace {

using namespace ir;

/// Shorter rows take more gated accesses than their lanes take single ones.
constexpr std::int64_t kShortestRow = 4;

bool has_unit_stride(const Node& expression, const Node& range) {
  const Node stride = stride_of(expression, range);
  return stride && is_constant(stride, 1);
}

/// The division of something that counts along the lanes by the smallest constant, or null.
Node innermost_division(const Node& offset, const Node& lane) {
  Node found;
  for (const Node& node : toposort(offset, [](const Node& node) { return is_arithmetic(node.op()); })) {
    const bool divides =
        (node.is(Op::Mod) || node.is(Op::FloorDiv)) && node.dtype() == DType::Index && node[1].is(Op::Const);
    if (divides && has_unit_stride(node[0], lane) && (!found || node[1].min() < found[1].min())) found = node;
  }
  return found;
}

}  // namespace

std::vector<Run> contiguous_runs(const Node& access, const Node& lane, Rewriter& simplify) {
  const Node division = innermost_division(access[0][1], lane);
  if (!division || division[1].min() < kShortestRow) return {};
  const Node& width = division[1];
  const Node first = simplify(division[0] - lane);
  // The row and the column stand in for the lane while the divisions are simplified away.
  const Node column = range(static_cast<int>(lane.number()) - 1, width);
  const std::int64_t count = (lane.max() + width.max() - 1) / width.max() + 1;
  const Node row = symbol("row of a run", (first / width).min(), (first / width).max() + count - 1);
  const Node in_row = simplify(substitute(tuple({access[0], gate_of(access)}), {{lane, row * width + column - first}}));
  if (!has_unit_stride(in_row[0][1], column)) return {};

  // A row that no lane touches is gated off, but an address that reads memory, as a gather's does, would still read.
  const bool reads = !find_all(in_row, Op::Load).empty();
  std::vector<Run> runs;
  for (std::int64_t i = 0; i < count; ++i) {
    const Node position = first % width + lane - width * i;
    const Node number = reads ? minimum(first / width + i, (first + lane.max()) / width) : first / width + i;
    const Node run = substitute(in_row, {{row, number}, {column, position}});
    runs.push_back({simplify(run[0]), simplify(run[1] & le(0, position) & lt(position, width))});
  }
  return runs;
}

}  // namespace pellucid::lower
