#include "compile/estimates.h"

#include <map>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid {
namespace {

using namespace ir;

/// How many points there are in those of a kernel's ranges that are in `used`.
Node points(const Nodes& ranges, RangeSet used) {
  Nodes extents;
  for (const Node& range : ranges) {
    if ((used & bit_of(range)) != 0) extents.push_back(range[0]);
  }
  return product(extents);
}

}  // namespace

Node count_operations(const Node& kernel) {
  const Nodes ranges = find_all(kernel, Op::Range);
  std::map<RangeSet, int> counts;
  for (const Node& node : toposort(kernel)) {
    if (is_arithmetic(node.op()) && node.dtype() != DType::Index && !node.is(Op::Cast))
      counts[node.ranges()] += node.is(Op::Fma) ? 2 : 1;
    if (node.is(Op::Reduce) || node.is(Op::Scan)) counts[node[0].ranges()] += 1;
    if (node.is(Op::Attend)) counts[node[0].ranges() | node[1].ranges()] += 2;
  }
  Node total = index(0);
  for (const auto& [used, count] : counts) total = total + points(ranges, used) * count;
  return simplify(total);
}

Node count_bytes(const Node& kernel) {
  const Nodes ranges = find_all(kernel, Op::Range);
  std::map<std::pair<Op, std::int64_t>, Node> moved;
  for (const Node& node : toposort(kernel)) {
    if (!node.is(Op::Load) && !node.is(Op::Store)) continue;
    const Node& buffer = node[0][0];
    Node& bytes = moved.try_emplace({node.op(), buffer.number()}, index(0)).first->second;
    const int size = size_of(buffer.dtype());
    bytes = minimum(bytes + points(ranges, node[0].ranges()) * size, buffer.shape()[0] * size);
  }
  Node total = index(0);
  for (const auto& [access, bytes] : moved) total = total + bytes;
  // A custom kernel is taken to touch each element once.
  for (const Node& buffer : kernel.is(Op::Custom) ? find_all(kernel, Op::Param) : Nodes{})
    total = total + buffer.shape()[0] * size_of(buffer.dtype());
  return simplify(total);
}

}  // namespace pellucid
