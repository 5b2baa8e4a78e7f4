#include "ir/facts.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "pellucid/ir/build.h"

namespace pellucid::ir {
namespace {

__extension__ using Wide = __int128;

struct Interval {
  Wide min;
  Wide max;
};

Interval hull(std::initializer_list<Wide> values) { return {std::min(values), std::max(values)}; }

Wide floor_div(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

std::optional<Interval> binary_interval(Op op, const Interval& a, const Interval& b, int bits) {
  const bool natural = a.min >= 0 && b.min >= 0;
  const bool counts = natural && b.max < bits;
  const auto all_ones = [&] { return (Wide{1} << std::bit_width(static_cast<std::uint64_t>(a.max | b.max))) - 1; };
  const auto truth = [](bool always, bool never) { return Interval{always ? 1 : 0, never ? 0 : 1}; };
  switch (op) {
    case Op::Add: return Interval{a.min + b.min, a.max + b.max};
    case Op::Sub: return Interval{a.min - b.max, a.max - b.min};
    case Op::Mul: return hull({a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max});
    case Op::Max: return Interval{std::max(a.min, b.min), std::max(a.max, b.max)};
    case Op::Min: return Interval{std::min(a.min, b.min), std::min(a.max, b.max)};
    case Op::FloorDiv:
      if (b.min > 0)
        return hull(
            {floor_div(a.min, b.min), floor_div(a.min, b.max), floor_div(a.max, b.min), floor_div(a.max, b.max)});
      return b.min == 0 ? std::optional(hull({a.min, a.max, 0})) : std::nullopt;
    case Op::Mod:
      if (b.min < 0) return std::nullopt;
      return Interval{0, std::max<Wide>(0, natural ? std::min(a.max, b.max - 1) : b.max - 1)};
    case Op::And:
      if (a.min < 0 && b.min < 0) return std::nullopt;
      return Interval{0, natural ? std::min(a.max, b.max) : (a.min >= 0 ? a.max : b.max)};
    case Op::Or: return natural ? std::optional(Interval{std::max(a.min, b.min), all_ones()}) : std::nullopt;
    case Op::Xor: return natural ? std::optional(Interval{0, all_ones()}) : std::nullopt;
    case Op::Shl: return counts ? std::optional(Interval{a.min << b.min, a.max << b.max}) : std::nullopt;
    case Op::Shr: return counts ? std::optional(Interval{a.min >> b.max, a.max >> b.min}) : std::nullopt;
    case Op::Lt: return truth(a.max < b.min, a.min >= b.max);
    case Op::Le: return truth(a.max <= b.min, a.min > b.max);
    case Op::Eq: return truth(a.min == a.max && b.min == b.max && a.min == b.min, a.max < b.min || b.max < a.min);
    default: return std::nullopt;
  }
}

std::optional<Interval> interval_of(const Node& node) {
  // A uint64 that may have its top bit set has no bounds in int64.
  if (is_float(node.dtype()) || (node.dtype() == DType::UInt64 && node.min() < 0)) return std::nullopt;
  return Interval{node.min(), node.max()};
}

std::optional<Interval> hull_of(std::span<const Node> nodes) {
  std::optional<Interval> all;
  for (const Node& node : nodes) {
    const std::optional<Interval> one = interval_of(node);
    if (!one) return std::nullopt;
    all = all ? hull({all->min, all->max, one->min, one->max}) : *one;
  }
  return all;
}

std::optional<Interval> exact_interval(const Node::Data& node) {
  const std::span<const Node> sources = node.sources;
  const auto below = [](const Node& extent) { return Interval{0, std::max<Wide>(Wide{extent.max()} - 1, 0)}; };
  if (const auto* value = std::get_if<std::int64_t>(&node.argument); value != nullptr && node.op == Op::Const) {
    return Interval{*value, *value};
  }
  if (const auto* info = std::get_if<SymbolInfo>(&node.argument)) return Interval{info->min, info->max};
  if (sources.empty()) return std::nullopt;
  switch (node.op) {
    case Op::Range:
    case Op::Launch: return below(sources[0]);
    case Op::Iota: return sources[0].size() == 1 ? std::optional(below(sources[0][0])) : std::nullopt;
    case Op::CheckIndex: return sources.size() > 1 ? std::optional(below(sources[1])) : std::nullopt;
    case Op::Where: return hull_of(sources.subspan(1));
    case Op::Vector: return hull_of(sources);
    case Op::Bind:
    case Op::Extract: return interval_of(sources[0]);
    case Op::Cast: return node.type.dtype == DType::Bool ? std::nullopt : interval_of(sources[0]);
    default: break;
  }
  if (!is_arithmetic(node.op)) return std::nullopt;
  const std::optional<Interval> a = interval_of(sources.front());
  const std::optional<Interval> b = interval_of(sources.back());
  if (!a || !b) return std::nullopt;
  if (node.op == Op::Neg) return Interval{-a->max, -a->min};
  return sources.size() == 2 ? binary_interval(node.op, *a, *b, 8 * size_of(node.type.dtype)) : std::nullopt;
}

Bounds derive_bounds(const Node::Data& node) {
  const DType dtype = node.type.dtype;
  const Bounds any = bounds_of(dtype);
  if (!is_integer(dtype) && dtype != DType::Bool) return any;
  const std::optional<Interval> exact = exact_interval(node);
  if (!exact) return any;
  const bool wraps = exact->min < (is_signed(dtype) ? any.min : 0) || exact->max > any.max;
  if (wraps && dtype != DType::Index) return any;
  return {static_cast<std::int64_t>(std::clamp<Wide>(exact->min, any.min, any.max)),
          static_cast<std::int64_t>(std::clamp<Wide>(exact->max, any.min, any.max))};
}

Node derive_shape(const Node::Data& node) {
  const Nodes& sources = node.sources;
  const auto given = [&](std::size_t i) {
    return i < sources.size() && sources[i].is(Op::Tuple) ? sources[i] : Node();
  };
  const auto that_of = [&](std::size_t i) { return i < sources.size() ? sources[i].shape_node() : Node(); };
  switch (node.op) {
    case Op::Buffer:
    case Op::Param:
    case Op::Iota:
    case Op::Concat: return given(0);
    case Op::Reshape:
    case Op::Expand:
    case Op::AllGather:
    case Op::ReduceScatter:
    case Op::Reduce: return given(1);
    case Op::Slice: return given(2);
    case Op::Gather: return that_of(1);
    case Op::After:
    case Op::Update:
    case Op::Scatter:
    case Op::Call:
    case Op::Copy:
    case Op::Shard:
    case Op::AllReduce:
    case Op::Broadcast:
    case Op::Scan:
    case Op::Sort: return that_of(0);
    case Op::Output: {
      const auto* slot = std::get_if<std::int64_t>(&node.argument);
      const bool named =
          slot != nullptr && !sources.empty() && *slot >= 0 && *slot + 1 < std::ssize(sources[0].sources());
      return named ? sources[0][*slot + 1].shape_node() : Node();
    }
    case Op::Permute: {
      const auto* order = std::get_if<Ints>(&node.argument);
      if (order == nullptr || sources.empty()) return {};
      Nodes extents;
      for (const std::int64_t axis : *order) {
        if (axis >= 0 && axis < sources[0].rank()) extents.push_back(sources[0].shape()[axis]);
      }
      return tuple(std::move(extents));
    }
    default: break;
  }
  if (!is_arithmetic(node.op)) return {};
  const auto shaped = std::ranges::find_if(sources, [](const Node& source) { return source.rank() > 0; });
  return shaped == sources.end() ? Node() : shaped->shape_node();
}

RangeSet own_bit(const Argument& argument) {
  const auto* id = std::get_if<std::int64_t>(&argument);
  return id != nullptr && *id >= 0 && *id < kMaxRanges ? RangeSet{1} << *id : 0;
}

RangeSet derive_ranges(const Node::Data& node) {
  RangeSet used = node.op == Op::Range ? own_bit(node.argument) : 0;
  for (const Node& source : node.sources) used |= source.ranges();
  std::span<const Node> bound = node.sources;
  if (bound.empty()) return used;
  switch (node.op) {
    case Op::Reduce:
    case Op::Kernel:
    case Op::Map: bound = bound.subspan(1); break;
    case Op::Attend: bound = bound.last(1); break;
    case Op::For: bound = bound.first(1); break;
    default: return used;
  }
  for (const Node& range : bound) {
    if (range.is(Op::Range)) used &= ~own_bit(range.argument());
  }
  return used;
}

}  // namespace

Bounds bounds_of(DType dtype) {
  if (dtype == DType::Bool) return {0, 1};
  if (!is_integer(dtype) || size_of(dtype) == 8) return {};
  const std::int64_t count = std::int64_t{1} << 8 * size_of(dtype);
  return is_signed(dtype) ? Bounds{-count / 2, count / 2 - 1} : Bounds{0, count - 1};
}

bool is_literal(const Node& node) {
  if (!node.is(Op::Const) || node.size() != 0 || node.lanes() != 1 || node.dtype() == DType::Void) return false;
  if (const auto* real = std::get_if<double>(&node.argument())) {
    return is_float(node.dtype()) && (std::isnan(*real) || round_to(node.dtype(), *real) == *real);
  }
  const auto* whole = std::get_if<std::int64_t>(&node.argument());
  return whole != nullptr && !is_float(node.dtype()) && wrap_to(node.dtype(), *whole) == *whole;
}

void derive_facts(Node::Data& node) {
  node.bounds = derive_bounds(node);
  node.ranges = derive_ranges(node);
  if (Node shape = derive_shape(node); shape && shape.size() > 0) node.shape = std::move(shape);
}

}  // namespace pellucid::ir
