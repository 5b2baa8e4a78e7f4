#include "tile/builder.h"

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::tile {

using namespace ir;

Places operator+(Places a, const Places& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

NodeSet buffers_stored_by(const Node& expression) {
  NodeSet buffers;
  for (const Node& access : find_all(expression, Op::Store)) {
    if (access[0].is(Op::Index)) buffers.insert(access[0][0]);
  }
  return buffers;
}

Places inside(const Nodes& ranges, const Nodes& coordinates) {
  Places places;
  for (const Node& range : ranges) places.push_back({range, simplify(coordinates.at(places.size())), Edge::Inside});
  return places;
}

Node place(const Node& expression, const Places& places, const NodeMap<Node>& values) {
  NodeMap<Node> replacements = values;
  for (const auto& [range, coordinate, edge] : places) {
    replacements.emplace(range, edge == Edge::Clamped ? minimum(coordinate, range[0] - 1) : coordinate);
  }
  const NodeSet overwritten = buffers_stored_by(expression);
  const auto visit = [&](const Node& node, Nodes sources) {
    if (const auto found = replacements.find(node); found != replacements.end()) return found->second;
    if (!node.is(Op::Load) && !node.is(Op::Store) && !node.is(Op::CheckIndex))
      return node.with_sources(std::move(sources));
    Node gate = sources.size() > 2 ? sources[2] : boolean(true);
    // A lane with nothing to store must not read what another lane stores.
    const bool with_stores = !node.is(Op::CheckIndex) && (node.is(Op::Store) || overwritten.contains(node[0][0]));
    for (const Place& at : places) {
      const bool matters =
          with_stores || (at.edge == Edge::Gated && (!node.is(Op::Load) || depends_on(node[0], at.range)));
      if (matters && at.edge != Edge::Inside) gate = gate & at.valid();
    }
    if (node.is(Op::Load)) return load(sources[0], gate);
    if (node.is(Op::Store)) return store(sources[0], sources[1], gate);
    sources[2] = gate;
    return node.with_sources(std::move(sources));
  };
  return transform(expression, visit, [&](const Node& node) { return !replacements.contains(node); });
}

Node read(const Node& tile, const Operand& row, const Operand& column) {
  return load({Op::Element, tile.type(), {tile, row.beside(0), column.beside(0)}});
}

Node write(const Node& tile, const Operand& row, const Operand& column, const Node& value, const Node& gate) {
  return store(read(tile, row, column)[0], value, gate);
}

Span::Span(const Node& extent, int size, const Node& position)
    : start(simplify(position * size)),
      length(known_divisor(extent) % size == 0 ? index(size) : simplify(maximum(minimum(extent - start, size), 1))) {}

Layout turned(Layout layout) {
  std::swap(layout.slots.at(0), layout.slots.at(1));
  return layout;
}

Node make_map(const Layout& layout, const MapBody& body) {
  const Node row = range(kMapRanges, index(layout.extent(0)));
  const Node column = range(kMapRanges + 1, index(layout.extent(1)));
  const Node stores = body(row, column);
  return statement(Op::Map, {stores.is(Op::Group) ? stores : statement(Op::Group, {stores}), row, column}, layout);
}

Builder::Builder(const Nodes& blocks) : grid_(blocks), blocks_(product(blocks)) {
  // A grid without blocks runs nothing, so the divisors may be taken as positive.
  Nodes extents;
  for (const Node& extent : blocks) extents.push_back(simplify(maximum(extent, 1)));
  block_ = unflatten({Op::Launch, DType::Index, {blocks_}, LaunchAxis::Block}, extents);
  for (Node& position : block_) position = simplify(position);
}

Node Builder::registers(DType dtype, const Layout& layout) {
  return {Op::Tile, dtype, {}, TileInfo{next_id_++, Space::Registers, layout.extent(0), layout.extent(1), layout}};
}

Node Builder::fragments(DType dtype, const Layout& layout) {
  return {Op::Tile, dtype, {}, TileInfo{next_id_++, Space::Fragments, layout.extent(0), layout.extent(1), layout}};
}

Node Builder::shared(DType dtype, int rows, int columns, const Layout& layout, const Node& ring) {
  return {Op::Tile, dtype, ring ? Nodes{ring} : Nodes{}, TileInfo{next_id_++, Space::Shared, rows, columns, layout}};
}

Node Builder::ring(int depth) { return statement(Op::Ring, {}, RingInfo{next_id_++, depth}); }

void Builder::emit(Op op, Nodes sources, Argument argument) {
  statements_.push_back(statement(op, std::move(sources), std::move(argument)));
}

void Builder::map(const Layout& layout, const MapBody& body) { statements_.push_back(make_map(layout, body)); }

void Builder::assign(const Node& tile, const MapBody& value) {
  map(layout_of(tile),
      [&](const Node& row, const Node& column) { return write(tile, row, column, value(row, column)); });
}

void Builder::fill(const Node& tile, const Node& value) {
  assign(tile, [&](const Node& /*row*/, const Node& /*column*/) { return value; });
}

Node Builder::tabulate(DType dtype, const Layout& layout, const MapBody& value) {
  Node tile = registers(dtype, layout);
  assign(tile, value);
  return tile;
}

Node Builder::fold(const Node& tile, Op op, int axis) {
  if (layout_of(tile).extent(axis) == 1) return tile;
  Node result = registers(tile.dtype(), layout_of(tile).reduced(axis));
  emit(Op::Fold, {result, tile}, ReduceInfo{op, {axis}});
  return result;
}

Node Builder::capture(const Body& body) {
  Nodes outer = std::exchange(statements_, {});
  body();
  return statement(Op::Block, std::exchange(statements_, std::move(outer)));
}

void Builder::loop(const Operand& extent, const std::function<void(const Node&)>& body) {
  const Node count = simplify(extent.beside(0));
  if (count.max() <= 1) {
    when(lt(0, count), [&] { body(index(0)); });
    return;
  }
  const Node variable = range(kLoopRanges + depth_++, count);
  const Node inner = capture([&] { body(variable); });
  --depth_;
  emit(Op::For, {variable, inner});
}

void Builder::share_out(const Node& units, const std::function<void(const Node&)>& body) {
  const Node takers = simplify(maximum(grid_[0], 1));
  if (provable(le(units, grid_[0]))) {
    body(block_[0]);
    return;
  }
  // The minimum changes nothing, but tells the simplifier what the loop's extent ensures.
  loop(ceil_div(units - block_[0], takers),
       [&](const Node& round) { body(minimum(block_[0] + round * takers, units - 1)); });
}

void Builder::when(const Node& condition, const Body& body, const Body& otherwise) {
  const Node test = simplify(condition);
  if (is_constant(test, 1)) {
    body();
  } else if (!is_constant(test, 0)) {
    Nodes sources{test, capture(body)};
    if (otherwise) sources.push_back(capture(otherwise));
    emit(Op::If, std::move(sources));
  } else if (otherwise) {
    otherwise();
  }
}

void Builder::pieces(const Operand& start, const Node& length, int step, Edge edge, bool peel,
                     const std::function<void(const Node&, Edge)>& body) {
  const Node count = simplify(length);
  const bool whole = edge == Edge::Inside || known_divisor(count) % step == 0;
  if (whole || !peel || edge != Edge::Gated) {
    loop(ceil_div(count, step), [&](const Node& i) { body(simplify(start + i * step), whole ? Edge::Inside : edge); });
    return;
  }
  loop(count / step, [&](const Node& i) { body(simplify(start + i * step), Edge::Inside); });
  when(lt(0, count % step), [&] { body(simplify(start + count / step * step), edge); });
}

Node Builder::finish(const std::string& name, int threads, int cluster) {
  return statement(Op::Grid, {statement(Op::Block, std::move(statements_)), blocks_}, GridInfo{name, threads, cluster});
}

}  // namespace pellucid::tile
