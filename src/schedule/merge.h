#pragma once

#include <optional>

#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"

namespace pellucid::schedule {

/// What merging needs to know of a kernel.
struct Outline {
  enum class Kind : std::uint8_t { Map, Rows, Tallied, Product, Attention, Chain, Fixed };

  Kind kind = Kind::Fixed;
  ir::Nodes kept;
  ir::Nodes ranges;  ///< Those that it keeps, then those that it only reduces.
  ir::RangeSet reduced = 0;
  bool sums_columns = false;  ///< It keeps shares and columns, and reduces the rows of each share.
};

Outline outline_of(const ir::Node& kernel);

/// The stores of two kernels over common ranges.
struct Aligned {
  ir::Node first;
  ir::Node second;
  ir::Nodes kept;
};

enum class Gain : std::uint8_t {
  Tally,   ///< The second sums columns of what the first has at hand. Nothing else can then join them.
  Launch,  ///< The two have nothing in common.
  Loads,   ///< They read the same elements.
  Stores,  ///< The second takes from registers what the first computes.
};

struct Merged {
  ir::Node kernel;
  Gain gain = Gain::Launch;
};

/// One kernel that does what `first` and then `second` do, if a family can take it. Equal Params are the same buffer.
std::optional<Merged> merge(const ir::Node& first, const ir::Node& second, const Target& target);

/// Whether a kernel is as right if `output` lies in the memory of `input`.
bool may_share(const ir::Node& kernel, const ir::Node& input, const ir::Node& output);

}  // namespace pellucid::schedule
