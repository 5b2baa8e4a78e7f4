#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "pellucid/target/target.h"

/// What a target's matrix units do with a product, as pure functions of its rows. Rows of thread scope are the scalar
/// path, and play no part here.
namespace pellucid {

/// How the operands and the result of a product are stored.
struct MatrixTypes {
  DType a = DType::Float32;
  DType b = DType::Float32;
  DType destination = DType::Float32;

  bool operator==(const MatrixTypes&) const = default;
};

/// The type in which a matrix unit sums the product, or nothing if the scalar path has to.
std::optional<DType> resolve_accumulator(const Target& target, const MatrixTypes& types, const Numerics& policy);

/// Why resolve_accumulator() gives nothing, as the end of a sentence.
std::string_view why_scalar(const Target& target, const MatrixTypes& types);

enum class Emission : std::uint8_t {
  Statement,     ///< The product is done when its instruction is.
  KeptFragment,  ///< The accumulator stays with the unit across a loop, so the instruction may run in the background.
};

/// The instruction for a product. Its row has the name, the fragments' types and the lowest architecture.
struct MatrixArm {
  MatrixRow row;
  bool converts_result = false;  ///< The destination is not stored in the accumulator's type.

  bool operator==(const MatrixArm&) const = default;
};

std::optional<MatrixArm> matrix_arm(const Target& target, const MatrixTypes& types, const Numerics& policy,
                                    Emission emission);

struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;

  bool operator==(const MatrixShape&) const = default;
};

/// What plans for a target's matrix units are made from.
struct MatrixDescriptor {
  int subgroup = 1;
  std::vector<MatrixShape> shapes;  ///< The smallest tile of each arm. A plan's tiles are multiples of one of them.
  std::vector<MatrixTypes> types;   ///< Every triple that has an arm.
};

MatrixDescriptor matrix_descriptor(const Target& target, const Numerics& policy);

enum class MatrixOperand : std::uint8_t { A, B };

/// Where an operand lies when its product starts.
struct OperandPlace {
  enum class Memory : std::uint8_t { Global, Shared, Registers };

  Memory memory = Memory::Shared;
  bool transposed = false;  ///< Its elements lie side by side along m or n, rather than along k.
  int swizzle = 0;          ///< As in a Layout.
  bool aligned = true;      ///< Each of its rows starts at a multiple of 16 bytes.
};

struct OperandFacts {
  enum class Route : std::uint8_t {
    Declined,     ///< It has to be copied somewhere else first.
    InPlace,      ///< The instruction reads it where it lies.
    Whole,        ///< A FragmentLoad for each fragment.
    SpecialLoad,  ///< A LoadMatrices, which is ldmatrix, for each `fragments_per_load` fragments.
    ByElement,    ///< Each thread loads each of its elements.
  };

  Route route = Route::Declined;
  bool transposing = false;  ///< The load, or the instruction, is told to transpose.
  int fragments_per_load = 1;
  int loads = 0;  ///< The load instructions of one step of the row's k.
};

/// How the fragments of an operand reach a row's instruction, when its threads multiply `extent` rows of a, or columns
/// of b. A fragment is loaded once a step, however many products use it.
OperandFacts operand_facts(const Target& target, const MatrixRow& row, MatrixOperand operand, const OperandPlace& place,
                           int extent);

/// Which thread and register hold each element of a fragment of a subgroup-scope row that is not opaque: those of PTX's
/// mma.sync with m 16, n 8 and 32 bytes of k. Axis 0 is m for a and n for b, and axis 1 is k.
Layout fragment_layout(MatrixOperand operand, DType dtype);

/// The same for an accumulator of [m, n]. For an opaque row, where its elements lie once they are unpacked.
Layout fragment_layout(const MatrixRow& row);

/// A tile of [rows, columns] that a grid of subgroups holds as accumulators, each of them a block of whole fragments.
Layout subgroups_layout(const MatrixRow& row, int rows, int columns, int row_subgroups, int column_subgroups);

/// The row of the scalar path, whose threads multiply and add in that type by themselves, or null.
const MatrixRow* scalar_row(const Target& target, DType accumulator);

/// The best row with that name and those types, or null.
const MatrixRow* find_row(const Target& target, std::string_view name, DType a, DType b, DType accumulator);

}  // namespace pellucid
