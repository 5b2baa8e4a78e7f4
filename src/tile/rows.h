#pragma once

#include <vector>

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

/// How the map and reduce family sees a kernel.
namespace pellucid::tile {

/// The name of a kernel whose ranges are shares of rows, the rows of one, and their columns. Beside what it does with
/// each row, it has tallies: stores, at a share's first row, of a reduction over all its rows.
inline constexpr std::string_view kTallied = "tallied";

struct Tally {
  ir::Op op = ir::Op::Add;
  Node value;
  Node address;
};

struct Reduction {
  ir::Op op = ir::Op::Add;
  int pass = 0;  ///< It needs the results of all earlier passes over the row.
  Node value;
  Node result;          ///< A stand-in.
  bool shared = false;  ///< It is the same for every row.
};

/// A kernel as a stack of matrices whose rows are reduced.
struct Rows {
  Form form = Form::AlongColumns;
  Nodes batch;
  Node row;
  Node column;
  Node group;      ///< The stores of each element.
  Node row_group;  ///< Those of each row.
  std::vector<Reduction> reductions;
  std::vector<Tally> tallies;
  bool stores_columns = true;
  bool paired = false;  ///< Each two neighbouring rows read the same elements.
  int vector = 1;

  [[nodiscard]] Node body() const {
    Nodes parts{group, row_group};
    for (const Reduction& reduction : reductions) parts.push_back(reduction.value);
    for (const Tally& tally : tallies) parts.push_back(tally.value);
    return ir::tuple(parts);
  }
};

/// Takes a kernel whose reductions all run over the same ranges, tallies aside, or that has none.
Rows rows_of(const Node& kernel, const Target& target);

/// Whether a reduction reads what the kernel overwrites. Only the threads of a real row may then compute it.
bool reads_stores(const Rows& rows, const Reduction& reduction);

/// The loads that differ in each row and column, and whose addresses need no reduction.
Nodes matrix_loads(const Rows& rows);

/// The loads of the elements' stores that are contiguous from row to row, and not along a row.
Nodes turned_loads(const Rows& rows);

}  // namespace pellucid::tile
