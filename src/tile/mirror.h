#pragma once

#include "pellucid/symbolic/simplify.h"
#include "tile/builder.h"

namespace pellucid::tile {

/// A range of even extent as two halves, which a rotary embedding swaps.
struct Mirror {
  explicit Mirror(const Node& range)
      : whole(range),
        half(ir::range(kSpareRanges + 2, ir::index(2))),
        rest(ir::range(kSpareRanges + 3, ir::index(range[0].number() / 2))) {}

  static bool fits(const Node& range) { return range[0].is(ir::Op::Const) && range[0].number() % 2 == 0; }

  [[nodiscard]] Node straight(const Node& x) const { return at(x, half); }
  [[nodiscard]] Node swapped(const Node& x) const { return at(x, 1 - half); }

  Node whole;
  Node half;
  Node rest;

 private:
  [[nodiscard]] Node at(const Node& x, const Node& which) const {
    return simplify(ir::substitute(x, {{whole, which * rest[0] + rest}}));
  }
};

}  // namespace pellucid::tile
