#include "pellucid/target/tables.h"

#include <algorithm>

namespace pellucid {
namespace {

using Route = OperandFacts::Route;
using Memory = OperandPlace::Memory;

constexpr Numerics kEverythingAllowed{
    .tf32 = true, .fp16_accumulate = Accumulate::Narrow, .bf16_accumulate = Accumulate::Narrow};

bool allows(const Numerics& policy, const MatrixRow& row) {
  if (row.accumulator == DType::Float16) return policy.fp16_accumulate == Accumulate::Narrow;
  if (row.accumulator == DType::BFloat16) return policy.bf16_accumulate == Accumulate::Narrow;
  return !row.tf32 || policy.tf32;
}

bool reaches(const MatrixRow& row, DType destination) {
  if (destination == row.accumulator || destination == row.operand) return true;
  // A sum is never kept in fewer bits than it is stored in, and a narrow one is stored only as it is.
  return row.converts && !is_half(row.accumulator) && destination < DType::Index &&
         size_of(destination) <= size_of(row.accumulator);
}

/// The one rule by which a matrix unit's row takes a product.
bool takes(const MatrixRow& row, const MatrixTypes& types, const Numerics& policy) {
  return row.scope != MatrixScope::Thread && row.operand == types.a && row.b_operand() == types.b &&
         reaches(row, types.destination) && allows(policy, row);
}

bool serves(const Target& target, const MatrixRow& row, const MatrixTypes& types, const Numerics& policy) {
  return row.since <= target.architecture && takes(row, types, policy);
}

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

}  // namespace

std::optional<DType> resolve_accumulator(const Target& target, const MatrixTypes& types, const Numerics& policy) {
  for (const MatrixRow& row : target.matrix) {
    if (serves(target, row, types, policy)) return row.accumulator;
  }
  return std::nullopt;
}

const MatrixRow* resolve_matrix(std::span<const MatrixRow> rows, DType a, DType b, DType accumulator) {
  // Whoever names a narrow accumulator has asked for it.
  Numerics unrounded = kEverythingAllowed;
  unrounded.tf32 = false;
  const auto found = std::ranges::find_if(rows, [&](const MatrixRow& row) {
    return row.accumulator == accumulator &&
           (row.scope == MatrixScope::Thread || takes(row, {a, b, accumulator}, unrounded));
  });
  return found == rows.end() ? nullptr : &*found;
}

std::string_view why_scalar(const Target& target, const MatrixTypes& types) {
  if (resolve_accumulator(target, types, kEverythingAllowed))
    return "the matrix unit would round more than the numerics policy allows";
  const auto is_unit = [&](const MatrixRow& row) {
    return row.scope != MatrixScope::Thread && row.since <= target.architecture;
  };
  return std::ranges::any_of(target.matrix, is_unit) ? "the matrix unit has no instruction for these types"
                                                     : "the target has no matrix unit";
}

std::optional<MatrixArm> matrix_arm(const Target& target, const MatrixTypes& types, const Numerics& policy,
                                    Emission emission) {
  const std::optional<DType> accumulator = resolve_accumulator(target, types, policy);
  for (const MatrixRow& row : target.matrix) {
    const bool fits = emission == Emission::KeptFragment || row.scope == MatrixScope::Subgroup;
    if (fits && row.accumulator == accumulator && serves(target, row, types, policy))
      return MatrixArm{row, types.destination != row.accumulator};
  }
  return std::nullopt;
}

MatrixDescriptor matrix_descriptor(const Target& target, const Numerics& policy) {
  MatrixDescriptor descriptor{.subgroup = target.subgroup};
  for (const MatrixRow& row : target.matrix) {
    for (int destination = 0; destination < static_cast<int>(DType::Index); ++destination) {
      const MatrixTypes types{row.operand, row.b_operand(), static_cast<DType>(destination)};
      for (const Emission emission : {Emission::KeptFragment, Emission::Statement}) {
        const std::optional<MatrixArm> arm = matrix_arm(target, types, policy, emission);
        if (!arm) continue;
        add_once(descriptor.types, types);
        add_once(descriptor.shapes, {arm->row.m, arm->row.n, arm->row.k});
      }
    }
  }
  return descriptor;
}

OperandFacts operand_facts(const Target& target, const MatrixRow& row, MatrixOperand operand, const OperandPlace& place,
                           int extent) {
  const bool is_a = operand == MatrixOperand::A;
  const DType dtype = is_a ? row.operand : row.b_operand();
  const int fragments = extent / (is_a ? row.m : row.n);
  if (row.scope == MatrixScope::Thread) return {};
  if (place.memory == Memory::Registers) {
    // Only 16-bit pairs lie in an `a` as they do in the accumulator that they come from.
    return {.route = is_a && !row.opaque && !place.transposed && is_half(dtype) ? Route::InPlace : Route::Declined};
  }
  const bool staged = place.memory == Memory::Shared && place.aligned;
  if (row.scope == MatrixScope::Group) {
    if (!staged || place.swizzle != target.copy_engine.swizzle) return {};
    return {.route = Route::InPlace, .transposing = place.transposed};
  }
  if (row.opaque) {
    if (place.swizzle != 0 || !place.aligned) return {};
    // A fragment of b is [k, n], so it is the one that lies along k that has to be turned.
    return {.route = Route::Whole, .transposing = place.transposed == is_a, .loads = fragments};
  }
  // The special load transposes 16-bit elements only. It takes four 8x8 matrices, which are one a or two b.
  if (target.matrix_loads && staged && (!place.transposed || is_half(dtype))) {
    const int together = !is_a && fragments % 2 == 0 ? 2 : 1;
    return {Route::SpecialLoad, place.transposed, together, fragments / together};
  }
  return {.route = Route::ByElement, .loads = fragments * fragment_layout(operand, dtype).slot_count()};
}

Layout fragment_layout(MatrixOperand operand, DType dtype) {
  const int word = 4 / size_of(dtype);
  return {.slots = {{1, word, 1}, {0, operand == MatrixOperand::A ? 2 : 1, 8}, {1, 2, 4 * word}},
          .threads = {{1, 4, word}, {0, 8, 1}}};
}

Layout fragment_layout(const MatrixRow& row) {
  if (!row.opaque) return {.slots = {{1, 2, 1}, {0, 2, 8}}, .threads = {{1, 4, 2}, {0, 8, 1}}};
  const int held = row.m * row.n / row.threads;
  const int run = std::min(held, row.n);
  const int rows = row.threads / (row.n / run);
  return {.slots = {{1, run, 1}, {0, held / run, rows}}, .threads = {{1, row.n / run, run}, {0, rows, 1}}};
}

Layout subgroups_layout(const MatrixRow& row, int rows, int columns, int row_subgroups, int column_subgroups) {
  const int height = rows / row_subgroups;
  const int width = columns / column_subgroups;
  Layout layout = fragment_layout(row);
  layout.slots.insert(layout.slots.end(), {{1, width / row.n, row.n}, {0, height / row.m, row.m}});
  layout.threads.insert(layout.threads.end(), {{1, column_subgroups, width}, {0, row_subgroups, height}});
  return layout;
}

const MatrixRow* scalar_row(const Target& target, DType accumulator) {
  const auto found = std::ranges::find_if(target.matrix, [&](const MatrixRow& row) {
    return row.scope == MatrixScope::Thread && row.operand == accumulator && row.accumulator == accumulator;
  });
  return found == target.matrix.end() ? nullptr : &*found;
}

const MatrixRow* find_row(const Target& target, std::string_view name, DType a, DType b, DType accumulator) {
  const auto found = std::ranges::find_if(target.matrix, [&](const MatrixRow& row) {
    return row.name == name && row.operand == a && row.b_operand() == b && row.accumulator == accumulator;
  });
  return found == target.matrix.end() ? nullptr : &*found;
}

}  // namespace pellucid
