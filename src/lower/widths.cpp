#include "lower/widths.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::lower {
namespace {

using namespace ir;

bool is_index(const Node& node) { return node.dtype() == DType::Index; }

bool fits_32_bits(const Node& node) { return !is_index(node) || node.bounds().within(bounds_of(DType::Int32)); }

Node retyped(const Node& value, DType dtype) {
  return value.is(Op::Const) ? constant(dtype, value.number()) : cast(value, dtype);
}

}  // namespace

bool is_described_by_host(const Node& node) { return node.is(Op::Param) || node.is(Op::View) || node.is(Op::Launch); }

Node choose_widths(const Node& body, const Target& target) {
  const auto visit = [&](const Node& node, Nodes sources) {
    const bool computes = is_index(node) || (is_arithmetic(node.op()) && is_index(node.sources().back()));
    if (!computes) return node.with_sources(std::move(sources));
    const bool narrow = (node.lanes() > 1 || target.index_bits == 32) && fits_32_bits(node) &&
                        std::ranges::all_of(node.sources(), fits_32_bits);
    const DType width = narrow ? DType::Int32 : DType::Int64;
    const DType result = is_index(node) ? width : node.dtype();
    if (node.is(Op::Symbol)) return cast(node, width);
    if (node.is(Op::Cast)) return cast(sources[0], result);
    for (std::size_t i = 0; i < sources.size() && !is_described_by_host(node); ++i) {
      if (is_index(node[i])) sources[i] = retyped(sources[i], width);
    }
    return Node(node.op(), {result, node.lanes()}, std::move(sources), node.argument());
  };
  return transform(body, visit, [](const Node& node) { return !is_described_by_host(node); });
}

}  // namespace pellucid::lower
