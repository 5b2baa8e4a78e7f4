#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/dtype.h"
#include "pellucid/target/matrix.h"
#include "pellucid/target/numerics.h"

namespace pellucid {

/// The source language that a target's programs are rendered in.
enum class Language : std::uint8_t { C, Cuda, Metal, SpirV };

/// An engine that copies boxes of strided arrays in the background.
struct CopyEngine {
  int alignment = 0;  ///< Bytes that the start and every stride must be a multiple of. 0: there is no engine.
  int max_rank = 0;
  int max_box = 0;  ///< The longest side of a box, in elements.
  int swizzle = 0;  ///< The bytes of a box's row.

  explicit operator bool() const { return alignment != 0; }
};

/// What the compiler knows of a machine. Plain data, so code for any target is generated on any machine.
struct Target {
  std::string name;  ///< Such as "x86-avx512" or "sm_90a".
  Language language = Language::C;

  int processors = 1;   ///< Blocks that run at the same time without sharing a core.
  int max_threads = 1;  ///< In a block.
  int subgroup = 1;     ///< Threads that run in step and can exchange registers.
  int max_cluster = 1;
  std::int64_t local_bytes = 0;  ///< The most Local memory that a block may have.

  int vector_bytes = 16;  ///< The widest load.
  bool vector_arithmetic =
      false;                  ///< Arithmetic works on whole vectors, which need no alignment and may be gated by lane.
  int registers = 16;         ///< Of a thread: vectors with vector arithmetic, otherwise words.
  int index_bits = 64;        ///< The narrowest scalar index that is worth using.
  bool math_library = false;  ///< The float32 exp, log, tanh and erf of the language are as fast as our own.
  bool half_conversions = false;  ///< The hardware converts between float32 and both 16-bit floats.

  std::int64_t l1_bytes = 0;
  std::int64_t l2_bytes = 0;

  CopyEngine copy_engine;
  std::vector<MatrixRow> matrix;  ///< Best first.

  int architecture = 0;  ///< As its vendor counts: 80 for sm_80, 7 for Apple7. 0 where there is no such number.
  int max_buffers = 0;   ///< The most buffers that a kernel may take, or 0 for any number.
  std::vector<DType> missing_types;   ///< Element types that its language lacks.
  bool async_copies = false;          ///< A thread can copy from global to Local memory in the background.
  bool matrix_loads = false;          ///< A subgroup can load the operands of a matrix instruction with LoadMatrices.
  std::vector<std::string> features;  ///< What its language makes optional and the machine has.

  Numerics numerics;  ///< No fact of the machine: compile() sets it from its options, for the passes to read.
};

inline bool has_feature(const Target& target, std::string_view feature) {
  return std::ranges::find(target.features, feature) != target.features.end();
}

/// The description of a typical machine of that kind. A device overwrites what it can measure, such as
/// `processors`. Throws ValueError, listing the names, for one that is not known.
Target target_named(std::string_view name);
std::vector<std::string> target_names();

}  // namespace pellucid
