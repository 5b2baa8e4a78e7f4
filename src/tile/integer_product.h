#pragma once

#include "tile/contraction.h"

namespace pellucid::tile {

struct IntegerProduct {
  Contraction product;  ///< Summed in int32. For a row that takes pairs, each term of a and b is a pair.
  const MatrixRow* row = nullptr;
};

/// A product of integers of at most 32 bits in the form that the target's best row of thread scope takes. The row is
/// null if there is none.
IntegerProduct for_integer_row(Contraction product, const Target& target);

}  // namespace pellucid::tile
