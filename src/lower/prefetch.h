#pragma once

#include "lower/storage.h"

namespace pellucid::lower {

/// Pipelines the rings that a block's own threads fill.
///
/// A loop that fills a ring of several stages fetches that many steps less one ahead, and has one barrier a step. In
/// the result such a ring's Tile has its stage as a second source, a Produce starts a fetch, and the Release after it
/// ends that fetch. A tile that the Produce fills but that is not the ring's has one copy, and costs a second barrier a
/// step. Any other ring becomes barriers.
Node run_ahead(const Node& grid, const Target& target);

/// The stores of a Produce, each split into a part that only starts its loads and a part that waits for them.
struct Fetch {
  Nodes copies;  ///< AsyncCopies.
  Nodes start;   ///< Loads into registers.
  Nodes end;     ///< Stores from those registers.
};

/// Takes the lowered body of a Produce.
Fetch split_fetch(const Node& body, Storage& storage, const Target& target);

}  // namespace pellucid::lower
