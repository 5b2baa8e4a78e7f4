#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "pellucid/base/dtype.h"
#include "pellucid/layout/layout.h"

namespace pellucid {

/// Which threads issue a matrix instruction together.
enum class MatrixScope : std::uint8_t {
  Thread,    ///< A block of fused multiply-adds on a thread's own registers.
  Group,     ///< Several subgroups, in the background, on operands in shared memory.
  Subgroup,  ///< One subgroup, on fragments that it has loaded.
};

/// One way to multiply matrices on a target.
struct MatrixRow {
  std::string name;
  MatrixScope scope = MatrixScope::Thread;
  DType operand = DType::Float32;
  DType accumulator = DType::Float32;
  int m = 1;
  int n = 1;  ///< The instruction takes any multiple of this, up to `max_n`.
  int max_n = 1;
  int k = 1;
  int threads = 1;
  bool fixed_order = true;  ///< The order of its additions is defined, so that there is one right answer.

  bool opaque = false;  ///< Which thread holds which element of a fragment is not known.
  bool tf32 = false;    ///< It rounds float32 operands to 10 bits of fraction, which the numerics policy must allow.
  /// A destination of any type may take its sums. Otherwise only one of the operands' or the accumulator's type.
  bool converts = true;
  int since = 0;  ///< The lowest architecture that has it, or 0 if every device that lists the row does.
  DType second_operand = DType::Void;  ///< The type of b, where it is not that of a.

  [[nodiscard]] DType b_operand() const { return second_operand == DType::Void ? operand : second_operand; }

  bool operator==(const MatrixRow&) const = default;
};

/// The best row for operands stored as `a` and `b` and summed in `accumulator`, or null. A row of thread scope
/// takes any operands, since they are converted as they are staged. It never rounds an operand: the rows that the
/// numerics policy must allow are found through <pellucid/target/tables.h>.
const MatrixRow* resolve_matrix(std::span<const MatrixRow> rows, DType a, DType b, DType accumulator);

/// Where the elements of a group-scope row's accumulator lie, for `groups` groups stacked along the rows.
Layout accumulator_layout(const MatrixRow& row, int groups, int columns);

}  // namespace pellucid
