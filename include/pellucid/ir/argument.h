#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>

#include "pellucid/ir/op.h"
#include "pellucid/layout/layout.h"

namespace pellucid::ir {

/// Marks a function whose result is rounded to 16 bits, so that an error of 2^-10 will do: relative, or
/// absolute for Log and Erf.
enum class Accuracy : std::uint8_t { Half };

enum class LaunchAxis : std::uint8_t { Block, Thread };

enum class Scope : std::uint8_t { Subgroup, Block, Cluster };

/// A tile of Fragments lies in a matrix unit's opaque registers. It can only be filled with a constant, be the
/// accumulator of an Mma, and be unpacked.
enum class Space : std::uint8_t { Registers, Shared, Fragments };

/// The part that a matrix plays in accumulator += a b.
enum class FragmentUse : std::uint8_t { A, B, Accumulator };

/// For an integer symbol, what the compiler may assume and every call checks.
struct SymbolInfo {
  std::string name;
  std::int64_t min = 0;
  std::int64_t max = 0;
  std::int64_t multiple_of = 1;
  bool operator==(const SymbolInfo&) const = default;
};

/// A buffer is its `id`. The runtime keeps the memory behind `storage`, which the compiler never looks at.
struct BufferInfo {
  std::uint64_t id = 0;
  std::string device;
  std::shared_ptr<void> storage;
  bool operator==(const BufferInfo& other) const { return id == other.id; }
};

struct ReduceInfo {
  Op op = Op::Add;
  Ints axes;  ///< Empty where ranges or the op itself say what is reduced.
  bool operator==(const ReduceInfo&) const = default;
};

struct GridInfo {
  std::string name;
  int threads = 1;
  int cluster = 1;  ///< Neighbouring blocks that run together and reach each other's signals.
  bool operator==(const GridInfo&) const = default;
};

struct TileInfo {
  int id = 0;
  Space space = Space::Registers;
  int rows = 1;
  int columns = 1;
  Layout layout;
  bool operator==(const TileInfo&) const = default;
};

/// What one BulkLoad or BulkStore moves of a view's last two axes. Both are 0 until lowering chooses them.
struct ViewInfo {
  int box_rows = 0;
  int box_columns = 0;
  int swizzle = 0;
  bool operator==(const ViewInfo&) const = default;
};

struct RingInfo {
  int id = 0;
  int depth = 1;
  bool operator==(const RingInfo&) const = default;
};

/// A product of a [m, k] and b [k, n]. An operand is stored with k along its rows' elements (a as [m, k], b as
/// [n, k]) unless it is transposed.
///
/// For an MmaIssue of "wgmma", m is 64 and k is 16, and 128 threads issue it together. Accumulator slot i of
/// thread t is row 16 (t / 32) + t % 32 / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (t % 4) + i % 2. An `a` in
/// registers is four pairs laid out the same way. In Local memory, element (r, c) of an operand as it is stored lies
/// at its address + r * 64 + c % 64 + c / 64 * panel elements, swizzled over 128 bytes.
struct MmaInfo {
  std::string instruction;
  int m = 0;
  int n = 0;
  int k = 0;
  bool a_transposed = false;
  bool b_transposed = false;
  int a_panel = 0;
  int b_panel = 0;
  bool operator==(const MmaInfo&) const = default;
};

/// An `a` is [m, k], a `b` is [k, n] and an accumulator is [m, n].
struct FragmentInfo {
  int id = 0;
  FragmentUse use = FragmentUse::Accumulator;
  int rows = 0;
  int columns = 0;
  bool operator==(const FragmentInfo&) const = default;
};

struct StorageInfo {
  int id = 0;
  std::int64_t size = 0;    ///< In elements of the node's type.
  std::int64_t offset = 0;  ///< For a Local, its first byte in the block's memory.
  bool operator==(const StorageInfo&) const = default;
};

using Argument = std::variant<std::monostate, std::int64_t, double, Ints, std::string, Accuracy, LaunchAxis, Scope,
                              SymbolInfo, BufferInfo, ReduceInfo, GridInfo, TileInfo, Layout, ViewInfo, RingInfo,
                              MmaInfo, StorageInfo, FragmentInfo>;

}  // namespace pellucid::ir
