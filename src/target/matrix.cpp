#include "pellucid/target/matrix.h"

namespace pellucid {

const MatrixRow* resolve_matrix(std::span<const MatrixRow> rows, DType a, DType b, DType accumulator) {
  for (const MatrixRow& row : rows) {
    const bool takes_operands = row.scope == MatrixScope::Thread || (row.operand == a && row.b_operand() == b);
    if (row.accumulator == accumulator && takes_operands && !row.tf32) return &row;
  }
  return nullptr;
}

Layout accumulator_layout(const MatrixRow& row, int groups, int columns) {
  return {.slots = {{1, 2, 1}, {0, 2, 8}, {1, columns / 8, 8}},
          .threads = {{1, 4, 2}, {0, 8, 1}, {0, row.m / 16 * groups, 16}}};
}

}  // namespace pellucid
