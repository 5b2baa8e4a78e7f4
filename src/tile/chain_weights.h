#pragma once

#include "tile/chain.h"
#include "tile/results.h"

/// The weights of a chain, in the accumulator layout of a matrix unit.
namespace pellucid::tile {

/// What the weights load for a row alone, and the words that they load for a position alone.
struct SideLoads {
  Nodes of_rows;
  Nodes of_positions;
};

SideLoads side_loads(const Chain& chain);

/// Reads loads of a row alone into registers, for the threads that hold that row of `square`.
Results hold_rows(Builder& builder, const Chain& chain, const Nodes& loads, const Layout& square, const Places& batch,
                  const Node& first_row);

/// Sets each mix's register tile of weights, whose corner is `first_row` and the position `start`. `known` has the
/// dots, and the loads that were made earlier.
void weigh(Builder& builder, const Chain& chain, const Nodes& weights, const Results& known, const Places& batch,
           const Node& first_row, const Node& start);

/// Reads a register tile, for a list of Results.
MapBody reader_of(const Node& tile);

}  // namespace pellucid::tile
