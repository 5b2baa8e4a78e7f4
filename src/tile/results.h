#pragma once

#include "pellucid/target/target.h"
#include "tile/feed.h"
#include "tile/view.h"

namespace pellucid::tile {

/// Stand-ins, each with its value at a row and a column of a register tile.
using Results = std::vector<std::pair<Node, MapBody>>;

/// Runs the stores of a group for a register tile's worth of results, whose corner is that of `row` and `column`.
/// Stores go through the copy engine where it can take them.
class Epilogue {
 public:
  /// The work comes in pieces, whose columns divide `piece_columns` if that is given.
  Epilogue(Builder& builder, Node group, Places batch, Place row, Place column, const Layout& layout,
           const CopyEngine& engine, int piece_columns = 0);

  /// Starts the loads of as many pieces as fit in that many spare registers, so that they arrive while the unit
  /// multiplies. From then on, each piece that is done makes room for the loads of later ones. False if there are none.
  bool load_early(int registers);

  /// Takes each piece's loads from a feed of pieces that wide, which outlives it.
  void load_from(const Feed& feed) { feed_ = &feed; }

  [[nodiscard]] int pieces() const { return pieces_; }
  /// Writes the pieces before `end` that are not yet written.
  void write_up_to(int end, const Results& results);
  void write(const Results& results) { write_up_to(pieces_, results); }

 private:
  [[nodiscard]] Node at(const Node& expression, const Node& r, const Node& c, const ir::NodeMap<Node>& values) const;
  void load_ahead();
  void write_piece(const Results& results);

  Builder& builder_;
  Node group_;
  Places batch_;
  Place row_;
  Place column_;
  Layout strip_;  ///< What one copy takes.
  Layout piece_;
  int pieces_ = 1;
  int written_ = 0;
  Nodes direct_;
  std::vector<std::pair<Node, StridedView>> copied_;
  Nodes strips_;  ///< The tiles of those, for the strip in progress.
  Nodes loads_;   ///< Those that differ in each row and column.
  const Feed* feed_ = nullptr;
  std::vector<LoadedTiles> loaded_;  ///< For each piece that has been loaded ahead.
  int load_bytes_ = 0;               ///< A thread's, for one piece, if they are loaded ahead.
  int spare_bytes_ = 0;
};

/// An epilogue with one result, which is written at once.
void write_results(Builder& builder, const Node& group, const Places& batch, const Place& row, const Place& column,
                   const Layout& layout, const Node& result, const MapBody& value, const CopyEngine& engine);

}  // namespace pellucid::tile
