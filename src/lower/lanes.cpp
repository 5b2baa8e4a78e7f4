#include "lower/lanes.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "lower/runs.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "symbolic/coordinates.h"
#include "tile/builder.h"

namespace pellucid::lower {
namespace {

using namespace ir;

bool in_registers(const Node& address) {
  return address.is(Op::Element) && address[0].as<TileInfo>().space == Space::Registers;
}

/// Lane `lane` of each of `rows`, as a butterfly of shuffles that the other lanes' columns share.
Node column_of(Nodes rows, int lane) {
  const int width = static_cast<int>(rows.size());
  for (int bit = 1; bit < width; bit *= 2) {
    Ints picks;
    for (int i = 0; i < width; ++i) picks.push_back(((i & bit) != 0 ? width : 0) + ((i & ~bit) | (lane & bit)));
    for (std::size_t i = 0; i < rows.size() / 2; ++i)
      rows[i] = Node(Op::Shuffle, rows[i].type(), {rows[2 * i], rows[2 * i + 1]}, picks);
    rows.resize(rows.size() / 2);
  }
  return rows[0];
}

/// Replaces each CheckIndex by plain arithmetic, and adds one store that reports them all.
Node expand_checks(const Node& group) {
  Node error_word;
  Node failed = boolean(false);
  Nodes stores = transform(group, [&](const Node& node, Nodes sources) {
                   if (!node.is(Op::CheckIndex)) return node.with_sources(std::move(sources));
                   const Node& extent = sources[1];
                   const Node given = cast(sources[0], DType::Int64);
                   const Node count = cast(extent, DType::Int64);
                   const Node position =
                       is_signed(sources[0].dtype()) ? where(lt(given, 0), given + count, given) : given;
                   const Node valid = le(0, position) & lt(position, count);
                   error_word = sources[3];
                   failed = failed | (sources[2] & logical_not(valid));
                   // The clamp changes nothing, but lets bounds see what the select ensures.
                   return maximum(minimum(where(valid, cast(position, DType::Index), index(0)), extent - 1), 0);
                 }).sources();
  if (error_word) stores.push_back(store(error_word, constant(DType::Int32, 1), failed));
  return statement(Op::Group, stores);
}

/// Turns expressions of a `lane` range into vectors.
class Vectorizer {
 public:
  Vectorizer(const Context& context, const Node& lane)
      : context_(context), lane_(lane), width_(static_cast<int>(lane[0].number())) {}

  void lower_store(const Node& access, Nodes& stores) {
    const Node gate = gate_of(access);
    if (is_constant(gate, 0)) return;
    if (in_registers(access[0])) {
      store_registers(access, stores);
      return;
    }
    if (const std::vector<Run> runs = runs_of(access); !runs.empty()) {
      for (const Run& run : runs) lower_store(store(run.address, access[1], run.gate), stores);
      return;
    }
    const int piece = varies(access) ? piece_width(access) : 1;
    for (int first = 0; first < (varies(access) ? width_ : 1); first += piece) {
      const Node open = piece == 1 ? value(at_lane(gate, first)) : value(gate);
      if (!is_constant(open, 0))
        stores.push_back(store(address_at(access[0], first), part(value(access[1]), first, piece), open));
    }
  }

 private:
  [[nodiscard]] bool varies(const Node& node) const { return depends_on(node, lane_); }
  [[nodiscard]] Node at_lane(const Node& node, int i) const {
    return varies(node) ? context_.simplify(substitute(node, {{lane_, index(i)}})) : node;
  }

  [[nodiscard]] Node spread(const Node& x, int lanes) const {
    return x.lanes() == lanes ? x : vector_of(Nodes(lanes, x));
  }

  [[nodiscard]] Node part(const Node& whole, int first, int count) const {
    if (whole.lanes() == count) return whole;
    Nodes lanes;
    for (int i = first; i < first + count; ++i) lanes.push_back(lane_of(whole, i));
    return vector_of(lanes);
  }

  Node value(const Node& root) {
    const auto is_open = [&](const Node& node) { return is_arithmetic(node.op()) && !done_.contains(node); };
    for (const Node& node : toposort(root, is_open)) {
      if (!done_.contains(node)) done_.emplace(node, compute(node));
    }
    return done_.at(root);
  }

  Node compute(const Node& node) {
    if (node.is(Op::Load)) return in_registers(node[0]) ? load_registers(node[0]) : load_memory(node);
    Nodes lanes;
    if (node == lane_) {
      for (int i = 0; i < width_; ++i) lanes.push_back(index(i));
      return vector_of(lanes);
    }
    if (!is_arithmetic(node.op())) return node;
    Nodes sources = node.sources();
    for (Node& source : sources) source = done_.at(source);
    if (std::ranges::all_of(sources, [](const Node& source) { return source.lanes() == 1; }))
      return node.with_sources(sources);
    if (!context_.target.vector_arithmetic) {
      for (int i = 0; i < width_; ++i) {
        Nodes scalars = sources;
        for (Node& scalar : scalars) scalar = lane_of(scalar, i);
        lanes.push_back(node.with_sources(scalars));
      }
      return vector_of(lanes);
    }
    if (Node mask = edge_mask(node)) return mask;
    const bool whole_select = node.is(Op::Where) && sources[0].lanes() == 1;
    for (Node& source : std::span(sources).subspan(whole_select ? 1 : 0)) source = spread(source, width_);
    return {node.op(), {node.dtype(), width_}, sources, node.argument()};
  }

  /// Compares the lanes with one small number, however wide the index around them is.
  Node edge_mask(const Node& node) {
    if (!node.is(Op::Lt) || node[0].dtype() != DType::Index) return {};
    const Node gap = context_.simplify(node[1] - node[0]);
    const Node slope = stride_of(gap, lane_);
    if (!slope || !(is_constant(slope, 1) || is_constant(slope, -1))) return {};
    const Node start = at_lane(gap, 0);
    const Node edge = spread(value(maximum(minimum(is_constant(slope, 1) ? -start : start, width_), -1)), width_);
    return is_constant(slope, 1) ? lt(edge, value(lane_)) : lt(value(lane_), edge);
  }

  /// How many lanes one access covers.
  [[nodiscard]] int piece_width(const Node& access) const {
    const Node& offset = access[0][1];
    const Node stride = stride_of(offset, lane_);
    if (!stride || !is_constant(stride, 1)) return 1;
    if (context_.target.vector_arithmetic) return width_;
    if (varies(gate_of(access))) return 1;
    const int widest = std::min(width_, context_.target.vector_bytes / size_of(access[0].dtype()));
    return static_cast<int>(std::gcd(std::int64_t{widest}, known_divisor(at_lane(offset, 0))));
  }

  [[nodiscard]] std::vector<Run> runs_of(const Node& access) const {
    const bool scattered = context_.target.vector_arithmetic && varies(access[0]) && piece_width(access) == 1;
    return scattered ? contiguous_runs(access, lane_, context_.simplify) : std::vector<Run>();
  }

  Node address_at(const Node& address, int first) {
    const Node real = context_.simplify(context_.storage.swizzle(at_lane(address, first)));
    return real.with_sources({real[0], value(real[1])});
  }

  Node load_memory(const Node& access) {
    if (const std::vector<Run> runs = runs_of(access); !runs.empty()) {
      Node merged = access.size() > 1 ? access[1] : constant(access.dtype(), 0);
      for (const Run& run : runs) {
        if (!is_constant(run.gate, 0)) merged = access.with_sources({run.address, merged, run.gate});
      }
      return value(merged);
    }
    const bool varying = varies(access);
    const int piece = varying ? piece_width(access) : 1;
    Nodes lanes;
    for (int first = 0; first < (varying ? width_ : 1); first += piece) {
      Nodes sources{address_at(access[0], first)};
      const Node gate = piece == 1 ? value(at_lane(gate_of(access), first)) : value(gate_of(access));
      if (!is_constant(gate, 1)) sources.insert(sources.end(), {part(value(access[1]), first, piece), gate});
      const Node loaded(Op::Load, {access.dtype(), piece}, sources);
      for (int i = 0; i < piece; ++i) lanes.push_back(lane_of(loaded, i));
    }
    return vector_of(lanes);
  }

  /// The register, and the lane of it, that holds an element in lane `i`.
  std::pair<Node, int> find_register(const Node& element, int i) {
    Ints coordinates;
    for (const Node& coordinate : {element[1], element[2]}) {
      const Linear sum = Linear::of(coordinate);
      if (sum.terms.size() > (varies(coordinate) ? 1U : 0U))
        fail<InternalError>("a register tile is indexed by a value that is not constant");
      coordinates.push_back(sum.constant + sum.factor_of(lane_) * i);
    }
    const Node buffer = context_.storage.of(element[0]);
    const int slot = element[0].as<TileInfo>().layout.slot_of(coordinates);
    return {address(buffer, slot / buffer.lanes()), slot % buffer.lanes()};
  }

  Node load_registers(const Node& element) {
    Nodes units;
    Nodes lanes;
    bool one_column = varies(element);
    for (int i = 0; i < (varies(element) ? width_ : 1); ++i) {
      const auto [place, lane] = find_register(element, i);
      units.push_back(load(place));
      lanes.push_back(lane_of(units.back(), lane));
      one_column = one_column && place.lanes() == width_ && lane == find_register(element, 0).second;
    }
    if (one_column && context_.target.vector_arithmetic) return column_of(units, find_register(element, 0).second);
    return vector_of(lanes);
  }

  void store_registers(const Node& access, Nodes& stores) {
    const Node& element = access[0];
    for (int first = 0; first < (varies(element) ? width_ : 1);) {
      const auto [place, lane] = find_register(element, first);
      const int count = place.lanes();
      if (lane != 0 || access.size() > 2 || first + count > width_ ||
          find_register(element, first + count - 1).first != place) {
        fail<InternalError>("a register tile is written in a layout other than its own");
      }
      stores.push_back(store(place, part(value(access[1]), first, count)));
      first += count;
    }
  }

  const Context& context_;
  Node lane_;
  int width_;
  NodeMap<Node> done_;
};

}  // namespace

Node lane_of(const Node& value, int i) {
  if (value.lanes() == 1) return value;
  return value.is(Op::Vector) ? value[i] : Node(Op::Extract, value.dtype(), {value}, std::int64_t{i});
}

Node vector_of(const Nodes& lanes) {
  const int count = static_cast<int>(lanes.size());
  if (count == 1) return lanes[0];
  bool whole = lanes[0].is(Op::Extract) && lanes[0][0].lanes() == count;
  for (int i = 0; i < count && whole; ++i)
    whole = lanes[i].is(Op::Extract) && lanes[i][0] == lanes[0][0] && lanes[i].number() == i;
  return whole ? lanes[0][0] : Node(Op::Vector, {lanes[0].dtype(), count}, lanes);
}

Node lower_map(const Node& map, const Context& context) {
  const auto& layout = map.as<Layout>();
  const auto thread_part = [&](int axis) { return context.simplify(thread_coordinate(layout, axis, context.thread)); };
  const Node first_copy = eq(thread_part(Digit::kReplicated), 0);
  const NodeSet overwritten = tile::buffers_stored_by(map[0]);
  // From here on the map's ranges stand for a slot's part of the coordinates, which is all that a register needs.
  const auto visit = [&](const Node& node, Nodes sources) {
    if (node == map[1] || node == map[2]) return thread_part(node == map[1] ? 0 : 1) + node;
    if (node.is(Op::Element))
      return in_registers(node) ? node : context.storage.element(node[0], sources[1], sources[2]);
    // Of the threads that hold copies of an element, one touches the memory that the map changes.
    const auto gate = [&] { return sources.size() > 2 ? sources[2] & first_copy : first_copy; };
    if (node.is(Op::Store) && !in_registers(node[0])) return store(sources[0], sources[1], gate());
    if (node.is(Op::Load) && overwritten.contains(node[0][0])) return load(sources[0], gate());
    return node.with_sources(std::move(sources));
  };
  const Node body = transform(expand_checks(map[0]), visit);

  const int width = layout.vector_width();
  const Node lane = range(kMaxRanges - 1, index(width));
  Vectorizer vectorizer(context, lane);
  Nodes stores;
  for (int slot = 0; slot < layout.slot_count(); slot += width) {
    NodeMap<Node> coordinates;
    for (const int axis : {0, 1}) {
      const Node start = index(layout.coordinate(axis, slot, 0));
      coordinates.emplace(map[1 + axis], width > 1 && axis == layout.vector_axis() ? lane + start : start);
    }
    const Node group = context.simplify(substitute(body, coordinates));
    for (const Node& access : group.sources()) vectorizer.lower_store(access, stores);
  }
  return statement(Op::Group, stores);
}

}  // namespace pellucid::lower
