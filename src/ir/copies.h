#pragma once

#include "pellucid/ir/build.h"

namespace pellucid::ir {

/// The argument of a CopyIn.
struct CopyInfo {
  int sharers = 1;
  int first_column = 0;
  int columns = 0;
};

inline CopyInfo info_of_copy(const Node& copy) {
  const auto* part = std::get_if<Ints>(&copy.argument());
  if (part == nullptr) return {static_cast<int>(copy.number()), 0, copy[0].as<TileInfo>().columns};
  return {static_cast<int>(part->at(0)), static_cast<int>(part->at(1)), static_cast<int>(part->at(2))};
}

}  // namespace pellucid::ir
