#include "pellucid/target/matrix.h"

namespace pellucid {

Layout accumulator_layout(const MatrixRow& row, int groups, int columns) {
  return {.slots = {{1, 2, 1}, {0, 2, 8}, {1, columns / 8, 8}},
          .threads = {{1, 4, 2}, {0, 8, 1}, {0, row.m / 16 * groups, 16}}};
}

}  // namespace pellucid
