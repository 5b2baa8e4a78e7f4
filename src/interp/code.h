#pragma once

#include <vector>

#include "interp/bounded.h"
#include "pellucid/interp/interp.h"

/// A kernel, a grid or a program as a flat list of steps over numbered slots, which one machine runs.
namespace pellucid::interp {

struct Machine;
struct Step;
struct Thread;

using Handler = void (*)(Machine&, Thread&, const Step&);

/// What runs an op at one of the three later stages, or null if the op has no meaning there.
Handler handler_of(Stage stage, ir::Op op);

/// Where a step finds one of its sources.
struct Source {
  int slot = 0;  ///< The first lane of a value, or an address's offset, or an Element's row.
  int lanes = 1;
  int array = -1;  ///< The entry of `Code::arrays` that it is or points into. For a View, of `Code::views`.
  int column = 0;  ///< The slot of an Element's column.
};

struct Step {
  Handler run = nullptr;
  ir::Node node;
  Operation operation;
  int lanes = 1;
  int result = 0;
  std::vector<Source> sources;
  int jump = 0;          ///< The step that control may go to. For a reduction, its entry of `Code::reductions`.
  int instruction = -1;  ///< Its position in a program.
};

/// A Param, Local, Register, Fragment or Tile.
struct Declared {
  ir::Node node;
  ir::Op op = ir::Op::Param;
  int lanes = 1;
  int element_bytes = 1;  ///< Of one lane.
  std::int64_t size = 0;  ///< In lanes.
  /// A Param's slot, a Local's first byte, a Register's first lane in its thread, or a Tile's number in its block.
  std::int64_t start = 0;
  bool stored = false;
};

/// A View with its symbols bound.
struct BoundView {
  ir::Node node;
  int array = 0;
  std::int64_t offset = 0;
  Ints extents;
  Ints strides;
};

/// The steps that gather the terms of a Reduce, Scan, Sort or Attend.
struct Reduction {
  ir::Node node;
  int entry = 0;
  std::vector<int> keys;    ///< The slots of the ranges on which its terms depend, apart from its own.
  std::vector<int> arrays;  ///< What its terms read.
};

struct Code {
  Stage stage = Stage::Kernel;
  std::vector<Step> steps;
  int end = 0;               ///< A thread is done at this step. Reductions lie beyond it.
  std::vector<Value> slots;  ///< What a thread starts with: constants and symbols.
  std::vector<Declared> arrays;
  std::vector<BoundView> views;
  std::vector<Reduction> reductions;
  std::int64_t register_lanes = 0;
  int tiles = 0;
};

/// Takes a Kernel or a Grid. Throws ValueError for an op that its stage does not have.
Code translate(Stage stage, const ir::Node& root, const ir::Bindings& bindings);
Code translate(const ir::Program& program, const ir::Bindings& bindings);

}  // namespace pellucid::interp
