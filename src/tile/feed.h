#pragma once

#include <optional>

#include "tile/contraction.h"
#include "tile/view.h"

namespace pellucid::tile {

/// The loads of an epilogue that differ in each row and column, and are wide enough to be worth loading ahead.
Nodes matrix_loads(const Node& group, const Node& row, const Node& column);

/// Loads, each with the register tile that holds a piece of it.
using LoadedTiles = std::vector<std::pair<Node, Node>>;

/// Brings those through a ring of their own, a piece of a tile at a time. Threads that load them directly ask for
/// 16 bytes of eight rows at once, and stall the matrix unit while they wait.
class Feed {
 public:
  /// The loads with their views, and what a block's shared memory has room for.
  struct Shape {
    std::vector<std::pair<Node, StridedView>> loads;
    int rows = 0;
    int columns = 0;
    int depth = 0;
  };

  /// `room` is for the ring and the copies out together. Nothing if the copy engine cannot bring every load.
  static std::optional<Shape> fit(const Contraction& product, const Node& group, int rows, int widest_piece,
                                  std::int64_t room, const CopyEngine& engine);

  Feed(Builder& builder, Shape shape);

  [[nodiscard]] int columns() const { return shape_.columns; }
  /// The piece with that corner.
  [[nodiscard]] LoadedTiles take(const Layout& piece, const Places& batch, const Node& row, const Node& column) const;

 private:
  Builder& builder_;
  Shape shape_;
  Node ring_;
  Nodes tiles_;
};

}  // namespace pellucid::tile
