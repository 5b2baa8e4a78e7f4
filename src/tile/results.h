#pragma once

#include "pellucid/target/target.h"
#include "tile/view.h"

namespace pellucid::tile {

/// Stand-ins, each with its value at a row and a column of a register tile.
using Results = std::vector<std::pair<Node, MapBody>>;

/// Runs the stores of a group for a register tile's worth of results, whose corner is that of `row` and `column`.
/// Stores go through the copy engine where it can take them.
class Epilogue {
 public:
  Epilogue(Builder& builder, Node group, Places batch, Place row, Place column, Layout layout,
           const CopyEngine& engine);

  /// Starts the loads of as many strips as fit in that many spare registers, so that they arrive while the results
  /// are still being summed. From then on, each strip that is done makes room for the loads of later ones.
  void load_early(int registers);
  void write(const Results& results);

 private:
  [[nodiscard]] Node at(const Node& expression, const Node& r, const Node& c, const ir::NodeMap<Node>& values) const;
  void load_up_to(int strips);
  void write_strip(int strip, const Results& results);

  Builder& builder_;
  Node group_;
  Places batch_;
  Place row_;
  Place column_;
  Layout strip_;
  int strips_ = 1;
  Nodes direct_;
  std::vector<std::pair<Node, StridedView>> copied_;
  Nodes loads_;                ///< Those that differ in each row and column.
  std::vector<Nodes> loaded_;  ///< Their tiles, for each strip so far.
  int ahead_ = 0;
};

/// An epilogue with one result, which is written at once.
void write_results(Builder& builder, const Node& group, const Places& batch, const Place& row, const Place& column,
                   const Layout& layout, const Node& result, const MapBody& value, const CopyEngine& engine);

}  // namespace pellucid::tile
