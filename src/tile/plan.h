#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pellucid/base/decision.h"
#include "pellucid/ir/node.h"

namespace pellucid::tile {

/// Which of a family's programs is built.
enum class Form : std::uint8_t {
  AlongColumns,  ///< Map and reduce: vectors run along the reduced or the last axis.
  AlongRows,     ///< Map and reduce: vectors run across the results.
  Transposing,   ///< Map: squares are turned over in registers.
  Resident,      ///< Contraction: the block's accumulators stay in registers.
  Blocked,       ///< Contraction: a register tile sweeps a block that stays in cache.
  MatrixUnit,    ///< Streaming: both products on the matrix unit.
  QueryLanes,    ///< Streaming: a lane for each query.
  SingleQuery,   ///< Streaming: a block for each query.
  Scan,
  Sort,
  Scatter,
};

/// Everything that is chosen about one kernel. A family reads the fields that apply to it.
struct Plan {
  Form form = Form::AlongColumns;
  std::string instruction;  ///< The matrix row, if any.

  int rows = 1;  ///< What one block covers, and how much of the reduced axis it takes at a step.
  int columns = 1;
  int depth = 1;

  int vector = 1;  ///< How one step is spread: neighbouring elements, then threads, then a thread's registers.
  int row_threads = 1;
  int column_threads = 1;
  int row_slots = 1;
  int column_slots = 1;

  int stages = 1;
  int cluster = 1;
  int band = 1;  ///< Rows of blocks that are walked column by column, so that running blocks share operands.

  [[nodiscard]] int threads() const { return row_threads * column_threads; }
};

std::string describe(const Plan& plan);

/// A kernel at the tile stage.
struct Tiled {
  ir::Node grid;
  Plan plan;
  ir::Nodes workspaces;  ///< Params after the kernel's own, for memory that it needs only while it runs.
  std::vector<Decision> decisions;
};

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// The least power of two that is at least `wanted`, kept within [low, high].
int power_of_two(std::int64_t wanted, int low, int high);

}  // namespace pellucid::tile
