#pragma once

#include <functional>
#include <string>

#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::tile {

using ir::Node;
using ir::Nodes;

/// Range ids from here on are free for the families and for lowering: a kernel's own lie below.
inline constexpr int kSpareRanges = 2 * ir::kMaxRank + 4;
inline constexpr int kLoopRanges = kSpareRanges + 4;
inline constexpr int kMapRanges = ir::kMaxRanges - 4;

/// How a coordinate that may lie past its range's extent is made safe.
enum class Edge : std::uint8_t {
  Inside,   ///< It never does.
  Gated,    ///< Loads give zero there, and stores are left out.
  Clamped,  ///< Loads read the last element again, and stores are left out.
};

/// Gives one of the kernel's ranges a coordinate.
struct Place {
  Node range;
  Node coordinate;
  Edge edge = Edge::Gated;

  [[nodiscard]] Place moved(const ir::Operand& by) const {
    return {range, ir::binary(ir::Op::Add, coordinate, by), edge};
  }
  [[nodiscard]] Node valid() const { return edge == Edge::Inside ? ir::boolean(true) : ir::lt(coordinate, range[0]); }
};
using Places = std::vector<Place>;

Places operator+(Places a, const Places& b);

/// The Params that an expression stores to.
ir::NodeSet buffers_stored_by(const Node& expression);

/// Each range at the coordinate in the same position.
Places inside(const Nodes& ranges, const Nodes& coordinates);

/// An expression or Group of the kernel stage at those coordinates, with `values` in place of its stand-ins.
Node place(const Node& expression, const Places& places, const ir::NodeMap<Node>& values = {});

Node read(const Node& tile, const ir::Operand& row, const ir::Operand& column);
Node write(const Node& tile, const ir::Operand& row, const ir::Operand& column, const Node& value,
           const Node& gate = {});
inline const Layout& layout_of(const Node& tile) { return tile.as<ir::TileInfo>().layout; }

/// The block at `position` of those that cut an extent into pieces of `size`: its start, and its length, never 0.
struct Span {
  Span(const Node& extent, int size, const Node& position);

  Node start;
  Node length;
};

/// The same elements in the same threads, with vectors along the axis of the second digit.
Layout turned(Layout layout);

/// A Map over a layout's coordinates. The body gives a Store or a Group of them.
using MapBody = std::function<Node(const Node& row, const Node& column)>;
Node make_map(const Layout& layout, const MapBody& body);

/// Collects the statements of a tile-stage program in order.
class Builder {
 public:
  using Body = std::function<void()>;

  /// Starts a grid of that many blocks along each axis, the last varying fastest.
  explicit Builder(const Nodes& blocks);

  /// This block's position along each axis of the grid.
  [[nodiscard]] const Nodes& block() const { return block_; }
  /// Puts each of `ranges` at this block's position along the first axes of the grid.
  [[nodiscard]] Places places(const Nodes& ranges) const { return inside(ranges, block_); }

  Node registers(DType dtype, const Layout& layout);
  Node fragments(DType dtype, const Layout& layout);
  Node shared(DType dtype, int rows, int columns, const Layout& layout, const Node& ring = {});
  Node ring(int depth);

  void emit(ir::Op op, Nodes sources = {}, ir::Argument argument = {});
  void barrier() { emit(ir::Op::Barrier, {}, ir::Scope::Block); }
  void map(const Layout& layout, const MapBody& body);
  /// Sets each element of a register tile.
  void assign(const Node& tile, const MapBody& value);
  void fill(const Node& tile, const Node& value);
  /// A new register tile with these values.
  Node tabulate(DType dtype, const Layout& layout, const MapBody& value);
  Node fold(const Node& tile, ir::Op op, int axis);

  Node capture(const Body& body);
  void loop(const ir::Operand& extent, const std::function<void(const Node&)>& body);
  /// Deals `units` of work to the blocks along the grid's first axis, in turn.
  void share_out(const Node& units, const std::function<void(const Node&)>& body);
  void when(const Node& condition, const Body& body, const Body& otherwise = {});

  /// Covers [start, start + length) in pieces of `step`. Only the last may reach past the end, and gets `edge`.
  /// If that is Gated and `peel` is set, it gets code of its own, so that the others need no gates.
  void pieces(const ir::Operand& start, const Node& length, int step, Edge edge, bool peel,
              const std::function<void(const Node& first, Edge edge)>& body);

  Node finish(const std::string& name, int threads, int cluster = 1);

 private:
  Nodes grid_;
  Node blocks_;
  Nodes block_;
  Nodes statements_;
  int depth_ = 0;
  int next_id_ = 0;
};

}  // namespace pellucid::tile
