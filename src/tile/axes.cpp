#include "tile/axes.h"

#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/plan.h"

namespace pellucid::tile {
namespace {

using namespace ir;

std::pair<Node, NodeMap<Node>> joined(const Nodes& ranges) {
  const Node whole = range(static_cast<int>(ranges.front().number()), product(extents_of(ranges)));
  const Nodes parts = unflatten(whole, extents_of(ranges));
  NodeMap<Node> renaming;
  for (std::size_t i = 0; i < ranges.size(); ++i) renaming.emplace(ranges[i], parts[i]);
  return {whole, renaming};
}

bool divides(const Node& expression, RangeSet ranges) {
  return std::ranges::any_of(toposort(expression), [&](const Node& node) {
    return (node.is(Op::FloorDiv) || node.is(Op::Mod)) && node.dtype() == DType::Index && (node.ranges() & ranges) != 0;
  });
}

}  // namespace

Nodes coalesce(const Nodes& ranges, Node& judged, Node& other) {
  Nodes result;
  for (const Node& next : ranges) {
    if (!result.empty()) {
      const auto [whole, renaming] = joined({result.back(), next});
      if (const Node candidate = simplify(substitute(judged, renaming)); !divides(candidate, bit_of(whole))) {
        judged = candidate;
        other = simplify(substitute(other, renaming));
        result.back() = whole;
        continue;
      }
    }
    result.push_back(next);
  }
  return result;
}

Node join(const Nodes& ranges, int spare, Node& expression, Node& other) {
  if (ranges.size() < 2) return ranges.empty() ? range(kSpareRanges + spare, index(1)) : ranges[0];
  const auto [whole, renaming] = joined(ranges);
  expression = simplify(substitute(expression, renaming));
  other = simplify(substitute(other, renaming));
  return whole;
}

Node stand_in(int number, DType dtype) {
  const Bounds any = bounds_of(dtype);
  return {Op::Symbol, dtype, {}, SymbolInfo{"stand-in " + std::to_string(number), any.min, any.max}};
}

bool is_stand_in(const Node& node) {
  return node.is(Op::Symbol) && node.as<SymbolInfo>().name.starts_with("stand-in ");
}

Nodes accesses_of(const Node& expression) {
  Nodes nodes = toposort(expression);
  std::erase_if(nodes, [](const Node& node) { return !node.is(Op::Load) && !node.is(Op::Store); });
  return nodes;
}

bool is_contiguous(const Node& access, const Node& range) {
  // Inside a division, as in (k / 64) * stride + k % 64, the last digit decides.
  return std::ranges::any_of(Linear::of(access[0][1]).terms, [&](const Linear::Term& term) {
    return term.factor == 1 && (term.atom == range || (term.atom.is(Op::Mod) && term.atom[0] == range));
  });
}

bool is_matrix_load(const Node& access, const Node& row, const Node& column) {
  return access.is(Op::Load) && access.size() == 1 && depends_on(access, row) && is_contiguous(access, column) &&
         !reads_memory(access[0]) && std::ranges::none_of(find_all(access, Op::Symbol), is_stand_in);
}

double contiguous_bytes(const Node& expression, const Node& range) {
  double bytes = 0;
  for (const Node& access : accesses_of(expression)) {
    const Node& buffer = access[0][0];
    if (is_contiguous(access, range))
      bytes += static_cast<double>(typical(buffer.shape()[0])) * size_of(buffer.dtype());
  }
  return bytes;
}

int vector_width(const Node& expression, const Node& range, const Target& target) {
  if (target.vector_arithmetic) {
    // Lanes are gathered one by one, so a kernel that mostly gathers would only be that many times as long.
    const auto gathers = [&](const Node& node) { return node.is(Op::CheckIndex) && depends_on(node[0], range); };
    if (std::ranges::count_if(toposort(expression), gathers) > 2) return 1;
    const bool doubles =
        std::ranges::any_of(toposort(expression), [](const Node& node) { return node.dtype() == DType::Float64; });
    return target.vector_bytes / (doubles ? 8 : 4);
  }
  int narrowest = 8;
  std::int64_t aligned = 8;
  for (const Node& access : accesses_of(expression)) {
    if (!is_contiguous(access, range)) continue;
    narrowest = std::min(narrowest, size_of(access[0].dtype()));
    aligned = std::gcd(aligned, known_divisor(simplify(substitute(access[0][1], {{range, index(0)}}))));
  }
  return power_of_two(typical(range[0]), 1,
                      static_cast<int>(std::min<std::int64_t>(aligned, target.vector_bytes / narrowest)));
}

bool reads_memory(const Node& expression) {
  return !find_all(expression, Op::Load).empty() || !find_all(expression, Op::CheckIndex).empty();
}

Node accumulate(Op op, const Node& accumulator, const Node& value) {
  const bool fuses = op == Op::Add && value.is(Op::Mul) && is_float(value.dtype());
  return fuses ? fma(value[0], value[1], accumulator) : binary(op, accumulator, value);
}

std::string kernel_name(std::string_view kind, const Nodes& ranges) {
  std::string name(kind);
  for (const Node& extent : extents_of(ranges)) {
    if (!is_constant(extent, 1)) name += extent.is(Op::Const) ? "_" + std::to_string(extent.number()) : "_n";
  }
  return name;
}

}  // namespace pellucid::tile
