#pragma once

#include "lower/storage.h"
#include "pellucid/rewrite/rewrite.h"

namespace pellucid::lower {

/// What the passes of lowering share for one kernel.
struct Context {
  const Target& target;
  Storage& storage;
  ir::Rewriter& simplify;
  Node block;
  Node thread;
};

/// Unrolls a Map into one thread's share of it: a Group of stores, as wide as the layout and the target allow.
Node lower_map(const Node& map, const Context& context);

/// Lane `i` of a vector, or a scalar itself.
Node lane_of(const Node& value, int i);

/// The vector of these lanes, or the one lane.
Node vector_of(const Nodes& lanes);

}  // namespace pellucid::lower
