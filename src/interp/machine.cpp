#include "interp/machine.h"

#include <algorithm>

#include "base/fail.h"
#include "ir/windows.h"
#include "pellucid/ir/text.h"
#include "pellucid/target/tables.h"

namespace pellucid::interp {
namespace {

using ir::Op;

std::string array_name(const Declared& array) {
  if (array.op == Op::Param) return fmt::format("buffer {}", array.start);
  if (array.op == Op::Tile) return fmt::format("tile {}", array.node.as<ir::TileInfo>().id);
  return fmt::format("{} {}", name_of(array.op), array.node.as<ir::StorageInfo>().id);
}

std::string step_name(const Step& step) {
  if (step.instruction < 0) return summary(step.node);
  return fmt::format("instruction {}, {}", step.instruction, summary(step.node));
}

std::string fault_message(Fault::Kind kind, const Fault::Place& place, std::string_view detail) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"out of bounds", "misaligned access", "read of unwritten memory", "data race", "deadlock", "illegal operation"});
  std::string message(kNames.at(static_cast<std::size_t>(kind)));
  if (place.block >= 0) message += fmt::format(" in block {}", place.block);
  if (place.thread >= 0) message += fmt::format(", thread {}", place.thread);
  return fmt::format("{}: {}", message, detail);
}

void check_bounds(const Machine& machine, const Thread& thread, const Step& step, const Declared& array,
                  std::int64_t at) {
  if (at >= 0 && at < array.size) return;
  machine.fault(Fault::Kind::OutOfBounds, thread, step,
                fmt::format("element {} of {}, which has {}", at, array_name(array), array.size));
}

std::int64_t byte_of(const Declared& array, std::int64_t at) {
  return (array.op == Op::Local ? array.start : 0) + at * array.element_bytes;
}

[[noreturn]] void report(const Machine& machine, const Thread& thread, const Step& step, const Declared& array,
                         std::int64_t at, const Conflict& conflict) {
  const std::string element = fmt::format("element {} of {}", at, array_name(array));
  if (!conflict.other) machine.fault(Fault::Kind::Unwritten, thread, step, element);
  machine.fault(
      Fault::Kind::Race, thread, step,
      fmt::format("nothing orders this access to {} with that by {}", element, machine.describe(*conflict.other)));
}

}  // namespace

Fault::Fault(Kind kind, Place place, std::string_view detail)
    : InternalError(fault_message(kind, place, detail)), kind_(kind), place_(std::move(place)) {}

void Machine::fault(Fault::Kind kind, const Thread& thread, const Step& step, std::string_view detail) const {
  const Fault::Place place{step.node, code.stage == Stage::Kernel ? -1 : thread.block->number,
                           code.stage == Stage::Program ? thread.number : -1};
  const std::size_t line = std::min(detail.find('\n'), detail.size());
  throw Fault(kind, place, fmt::format("{}\n  at {}{}", detail.substr(0, line), step_name(step), detail.substr(line)));
}

std::string Machine::describe(const Stamp& stamp) const {
  const std::string at = step_name(code.steps.at(stamp.step));
  if (code.stage != Stage::Program) {
    return stamp.cluster == cluster ? fmt::format("another coordinate of the map, at {}", at)
                                    : fmt::format("block {}, at {}", stamp.cluster, at);
  }
  const std::int64_t first_block = stamp.cluster * std::ssize(blocks);
  if (stamp.agent >= std::ssize(threads)) {
    return fmt::format("the background work of the cluster of block {}, started at {}", first_block, at);
  }
  return fmt::format("thread {} of block {}, at {}", stamp.agent % block_threads,
                     first_block + stamp.agent / block_threads, at);
}

Region& Machine::region(const Declared& array, Block& block) {
  if (array.op == Op::Local) return block.local;
  return array.op == Op::Param ? buffers[array.start] : block.tiles[array.start];
}

Value Machine::read(const Thread& thread, const Access& access, const Declared& array, Block& block, std::int64_t at) {
  const Step& step = code.steps[access.stamp.step];
  check_bounds(*this, thread, step, array, at);
  Value value;
  if (const auto conflict = region(array, block).read(array.node.dtype(), byte_of(array, at), access, value)) {
    report(*this, thread, step, array, at, *conflict);
  }
  return value;
}

void Machine::write(const Thread& thread, const Access& access, const Declared& array, Block& block, std::int64_t at,
                    const Value& value) {
  const Step& step = code.steps[access.stamp.step];
  check_bounds(*this, thread, step, array, at);
  if (const auto conflict = region(array, block).write(array.node.dtype(), byte_of(array, at), access, value)) {
    report(*this, thread, step, array, at, *conflict);
  }
}

RegisterLane& Machine::register_lane(Thread& thread, const Step& step, const Declared& array, std::int64_t at) const {
  check_bounds(*this, thread, step, array, at);
  return thread.registers[array.start + at];
}

void Machine::for_each_in_box(const BoundView& view, const Thread& thread, std::span<const Source> origin, int rows,
                              int columns, const std::function<void(int, int, std::optional<std::int64_t>)>& visit) {
  const std::size_t rank = view.extents.size();
  if (rank < 2 || origin.size() != rank || view.strides.size() != rank) {
    fail<ValueError>("{} takes one coordinate for each of its two or more axes", summary(view.node));
  }
  const std::optional<ir::WindowSweeps> sweeps = ir::sweeps_of(view.node);
  Ints start(rank);
  for (int row = 0; row < rows; ++row) {
    for (std::size_t axis = 0; axis < rank; ++axis) start[axis] = thread.integer(origin[axis]);
    start[rank - 2] += row;
    if (sweeps) {
      const auto& [height, width] = *sweeps;
      const std::int64_t line = start[2] / width.windows;
      start = {line / height.windows, height.element(line % height.windows, start[0]),
               width.element(start[2] % width.windows, start[1]), start[3]};
    }
    for (int column = 0; column < columns; ++column) {
      std::optional<std::int64_t> at = view.offset;
      for (std::size_t axis = 0; axis < rank && at; ++axis) {
        const std::int64_t x = start[axis] + (axis == rank - 1 ? column : 0);
        at = x >= 0 && x < view.extents[axis] ? std::optional(*at + x * view.strides[axis]) : std::nullopt;
      }
      visit(row, column, at);
    }
  }
}

bool has_fixed_order(const Target& target, const ir::MmaInfo& info) {
  const auto row = std::ranges::find_if(target.matrix, [&](const MatrixRow& each) {
    return each.name == info.instruction && is_float(each.accumulator);
  });
  return row != target.matrix.end() && row->fixed_order;
}

void multiply(const Machine& machine, const ir::MmaInfo& info, DType operand, DType dtype, std::vector<Value> a,
              std::vector<Value> b, std::span<Value> accumulator) {
  if (const MatrixRow* row = find_row(machine.target, info.instruction, operand, operand, dtype);
      row != nullptr && row->tf32) {
    std::ranges::transform(a, a.begin(), as_tf32);
    std::ranges::transform(b, b.begin(), as_tf32);
  }
  const bool in_order = !is_float(dtype) || has_fixed_order(machine.target, info);
  const Operation fma{Op::Fma, dtype, dtype};
  const int depth = info.k;
  for (std::size_t i = 0; i < accumulator.size(); ++i) {
    const Value* x = a.data() + i / info.n * depth;
    const Value* y = b.data() + i % info.n * depth;
    Value& total = accumulator[i];
    if (in_order) {
      for (int k = 0; k < depth; ++k) {
        const Value sources[] = {x[k], y[k], total};
        total = machine.tracks_radii ? compute_tracked(fma, sources) : compute_strict(fma, sources);
      }
    } else if (machine.tracks_radii) {
      Sum sum;
      sum.add(total);
      for (int k = 0; k < depth; ++k) sum.add_product(x[k], y[k]);
      total = rounded(dtype, sum.result(dtype, depth + 1));
    } else {
      double sum = total.real();
      for (int k = 0; k < depth; ++k) sum += x[k].real() * y[k].real();
      total = {ir::Scalar::of(round_to(dtype, sum))};
    }
  }
}

}  // namespace pellucid::interp
