// Background work takes effect at once, but as the access of an agent of its own, at a time that a thread learns of
// only by the wait that the hardware requires. So an access that lacks that wait is a race.

#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"

namespace pellucid::interp {
namespace {

using ir::Op;
using Kind = Fault::Kind;

constexpr int kBoxAlignment = 128;
constexpr int kOperandSwizzle = 128;
constexpr int kPanelWidth = 64;

/// The lane of a Local where lane `at` lies once it is swizzled.
std::int64_t swizzled_lane(const Declared& local, std::int64_t at, int swizzle) {
  return (swizzled(local.start + at * local.element_bytes, swizzle) - local.start) / local.element_bytes;
}

/// Checks that a thread's own access to Local memory has passed a ProxyFence.
void check_fenced(const Machine& machine, const Thread& thread, const Access& access, const Stamp& own) {
  if (own.agent >= std::ssize(machine.threads)) return;
  const int fence = machine.threads[own.agent].fence_agent;
  if (fence != kNoAgent && (*access.knows)[fence] >= own.time) return;
  machine.fault(Kind::Race, thread, machine.code.steps[access.stamp.step],
                fmt::format("no proxy_fence lies between this and the access by {}", machine.describe(own)));
}

Value read_in_background(Machine& machine, const Thread& thread, const Access& access, const Declared& local,
                         std::int64_t at) {
  const Value value = machine.read(thread, access, local, *thread.block, at);
  check_fenced(machine, thread, access, thread.block->local.last_write(local.start + at * local.element_bytes));
  return value;
}

void overwrite_in_background(Machine& machine, const Thread& thread, const Access& access, const Declared& local,
                             Block& block, std::int64_t at, const Value& value) {
  block.local.for_each_since_write(local.start + at * local.element_bytes,
                                   [&](const Stamp& read) { check_fenced(machine, thread, access, read); });
  machine.write(thread, access, local, block, at, value);
}

/// One box of a BulkLoad or BulkStore.
struct Box {
  const Declared& local;
  const Declared& buffer;
  const BoundView& view;
  const ir::ViewInfo& info;
  std::int64_t first;

  Box(const Machine& machine, const Thread& thread, const Step& step)
      : local(machine.array(step.sources[0])),
        buffer(machine.code.arrays[machine.code.views[step.sources[1].array].array]),
        view(machine.code.views[step.sources[1].array]),
        info(view.node.as<ir::ViewInfo>()),
        first(thread.integer(step.sources[0]) * local.lanes) {
    const CopyEngine& engine = machine.target.copy_engine;
    const int size = buffer.element_bytes;
    const int row_bytes = info.box_columns * size;
    if (!engine || std::ssize(view.extents) > engine.max_rank || view.strides.back() != 1 ||
        std::max(info.box_rows, info.box_columns) > engine.max_box || std::min(info.box_rows, info.box_columns) < 1 ||
        row_bytes % engine.alignment != 0 || (info.swizzle != 0 && row_bytes != info.swizzle)) {
      machine.fault(Kind::Illegal, thread, step, "the target has no copy engine that takes this view and box");
    }
    // The last coordinate must also start a box's row at a multiple of the alignment.
    bool aligned = view.offset * size % engine.alignment == 0 && (local.start + first * size) % kBoxAlignment == 0 &&
                   thread.integer(step.sources.back()) * size % engine.alignment == 0;
    for (std::size_t axis = 0; axis + 1 < view.strides.size(); ++axis) {
      aligned = aligned && view.strides[axis] * size % engine.alignment == 0;
    }
    if (!aligned) {
      machine.fault(Kind::Misaligned, thread, step,
                    fmt::format("a view's start, strides and last coordinate are multiples of {} bytes, and a box's "
                                "Local address of {}",
                                engine.alignment, kBoxAlignment));
    }
  }

  [[nodiscard]] std::int64_t lane(int row, int column) const {
    return swizzled_lane(local, first + std::int64_t{row} * info.box_columns + column, info.swizzle);
  }
};

struct Coordinate {
  int row;
  int column;
};

/// The element of an accumulator, or of an operand in registers, that a thread of a matrix group holds in a slot.
Coordinate fragment(int thread, int slot) {
  return {16 * (thread / 32) + thread % 32 / 4 + 8 * (slot / 2 % 2), 8 * (slot / 4) + 2 * (thread % 4) + slot % 2};
}

/// One MmaIssue, once all of its threads have reached it.
class Issue {
 public:
  Issue(Machine& machine, const Step& step, std::span<Thread> group)
      : machine_(machine), step_(step), info_(step.node.as<ir::MmaInfo>()), group_(group), knows_(group[0].clock) {
    const Thread& first = group[0];
    for (const Thread& thread : group) {
      knows_.meet(thread.clock);
      for (const Source& source : step.sources) {
        if (thread.integer(source) == first.integer(source)) continue;
        machine.fault(Kind::Illegal, thread, step, "the threads of a matrix group disagree on a source");
      }
    }
    const int agent = first.block->first_matrix_agent + first.number / kMatrixGroup;
    access_ = {{machine.cluster, agent, first.groups_committed + 1, machine.position(step)}, agent, &knows_};
  }

  void run() {
    const bool accumulates = group_[0].integer(step_.sources[3]) != 0;
    std::vector<Value> a(static_cast<std::size_t>(info_.m) * info_.k);
    if (machine_.array(step_.sources[1]).op == Op::Register) {
      for_each_register(1, info_.k, true, [&](RegisterLane& lane, int at) {
        if (lane.written_by != 0) machine_.fault(Kind::Race, group_[0], step_, "its operand is still being computed");
        a[at] = lane.value;
        lane.read_by = access_.stamp.time;
      });
    } else {
      a = local_operand(1, info_.m, info_.a_transposed, info_.a_panel);
    }
    const std::vector<Value> b = local_operand(2, info_.n, info_.b_transposed, info_.b_panel);
    std::vector<Value> total(static_cast<std::size_t>(info_.m) * info_.n);
    if (accumulates) for_each_register(0, info_.n, true, [&](RegisterLane& lane, int at) { total[at] = lane.value; });
    multiply(machine_, info_, step_.node[1].dtype(), step_.node[0].dtype(), a, b, total);
    for_each_register(0, info_.n, false, [&](RegisterLane& lane, int at) {
      lane.value = total[at];
      lane.written = true;
      lane.written_by = access_.stamp.time;
    });
  }

 private:
  /// Visits the registers of an [m, columns] matrix, with each one's row-major position.
  template <class Visit>
  void for_each_register(int source, int columns, bool reads, const Visit& visit) {
    const Declared& array = machine_.array(step_.sources[source]);
    const std::int64_t first = group_[0].integer(step_.sources[source]) * array.lanes;
    for (int number = 0; number < kMatrixGroup; ++number) {
      Thread& thread = group_[number];
      for (int slot = 0; slot < columns / 2; ++slot) {
        RegisterLane& lane = machine_.register_lane(thread, step_, array, first + slot);
        if (reads && !lane.written) {
          machine_.fault(Kind::Unwritten, thread, step_, fmt::format("lane {} of a register", first + slot));
        }
        if (!lane.fenced) {
          machine_.fault(Kind::Race, thread, step_, "no mma_fence lists its register since the thread last used it");
        }
        const Coordinate at = fragment(number, slot);
        visit(lane, at.row * columns + at.column);
      }
    }
  }

  /// An operand in Local memory as [extent, k].
  std::vector<Value> local_operand(int source, int extent, bool transposed, int panel) {
    const Thread& thread = group_[0];
    const Declared& local = machine_.array(step_.sources[source]);
    const std::int64_t first = thread.integer(step_.sources[source]) * local.lanes;
    const std::int64_t byte = local.start + first * local.element_bytes;
    if (byte % 16 != 0 || byte % (8 * kOperandSwizzle) >= kOperandSwizzle) {
      machine_.fault(Kind::Misaligned, thread, step_,
                     fmt::format("an operand at byte {} is not in the first row of a swizzle pattern", byte));
    }
    std::vector<Value> values;
    values.reserve(static_cast<std::size_t>(extent) * info_.k);
    for (std::int64_t i = 0; i < extent; ++i) {
      for (std::int64_t k = 0; k < info_.k; ++k) {
        const std::int64_t row = transposed ? k : i;
        const std::int64_t column = transposed ? i : k;
        const std::int64_t at = first + row * kPanelWidth + column % kPanelWidth + column / kPanelWidth * panel;
        values.push_back(
            read_in_background(machine_, thread, access_, local, swizzled_lane(local, at, kOperandSwizzle)));
      }
    }
    return values;
  }

  Machine& machine_;
  const Step& step_;
  const ir::MmaInfo& info_;
  std::span<Thread> group_;
  Clock knows_;  ///< What every thread of the group knows.
  Access access_;
};

std::span<RegisterLane> lanes_of(const Machine& machine, Thread& thread, const Source& source) {
  const Declared& array = machine.array(source);
  return std::span(thread.registers).subspan(array.start, array.size);
}

}  // namespace

void bulk_load(Machine& machine, Thread& thread, const Step& step) {
  const Box box(machine, thread, step);
  const std::int64_t receivers = step.node.number();
  if (receivers > 1 && receivers != std::ssize(machine.blocks)) {
    machine.fault(Kind::Illegal, thread, step, fmt::format("the cluster does not have {} blocks", receivers));
  }
  for (Block& block : receivers > 1 ? std::span(machine.blocks) : std::span(thread.block, 1)) {
    Signal& signal = machine.signal(thread, step, step.sources[2], block);
    Access access = machine.access(thread, step);
    const std::int64_t signal_byte = machine.array(step.sources[2]).start + 8 * thread.integer(step.sources[2]);
    check_fenced(machine, thread, access, block.local.last_write(signal_byte));
    access.stamp.agent = signal.agent;
    access.stamp.time = signal.phase + 1;
    Machine::for_each_in_box(box.view, thread, std::span(step.sources).subspan(3), box.info.box_rows,
                             box.info.box_columns, [&](int row, int column, std::optional<std::int64_t> at) {
                               const Value value = at ? machine.read(thread, access, box.buffer, block, *at) : Value{};
                               overwrite_in_background(machine, thread, access, box.local, block, box.lane(row, column),
                                                       value);
                             });
    block.must_outlive[signal.agent] = access.stamp;
    signal.missing_bytes -= std::int64_t{box.info.box_rows} * box.info.box_columns * box.buffer.element_bytes;
    Machine::settle(signal);
  }
}

void bulk_store(Machine& machine, Thread& thread, const Step& step) {
  const Box box(machine, thread, step);
  if (thread.copy_agent == kNoAgent) thread.copy_agent = machine.agents++;
  Access reading = machine.access(thread, step);
  reading.stamp.agent = thread.copy_agent;
  reading.stamp.time = ++thread.copies;
  // A BulkWait says only that the source has been read, so nothing in this launch follows the write.
  Access writing = reading;
  writing.stamp.time = UINT32_MAX;
  Machine::for_each_in_box(box.view, thread, std::span(step.sources).subspan(2), box.info.box_rows,
                           box.info.box_columns, [&](int row, int column, std::optional<std::int64_t> at) {
                             if (!at) return;
                             const Value value =
                                 read_in_background(machine, thread, reading, box.local, box.lane(row, column));
                             machine.write(thread, writing, box.buffer, *thread.block, *at, value);
                           });
  thread.block->must_outlive[thread.copy_agent] = reading.stamp;
}

void bulk_wait(Machine&, Thread& thread, const Step& step) {
  if (thread.copies > step.node.number()) thread.clock.advance(thread.copy_agent, thread.copies - step.node.number());
}

void async_copy(Machine& machine, Thread& thread, const Step& step) {
  const Declared& local = machine.array(step.sources[0]);
  const Declared& buffer = machine.array(step.sources[1]);
  const std::int64_t to = thread.integer(step.sources[0]) * local.lanes;
  const std::int64_t from = thread.integer(step.sources[1]);
  const bool reads = thread.integer(step.sources[2]) != 0;
  const std::int64_t bytes = step.node.number();
  if (!machine.target.async_copies) machine.fault(Kind::Illegal, thread, step, "the target has no background copies");
  if ((local.start + to * local.element_bytes) % bytes != 0 || (reads && from * buffer.element_bytes % bytes != 0))
    machine.fault(Kind::Misaligned, thread, step, fmt::format("both addresses are multiples of {} bytes", bytes));
  if (thread.async_agent == kNoAgent) thread.async_agent = machine.agents++;
  Access access = machine.access(thread, step);
  access.stamp.agent = thread.async_agent;
  access.stamp.time = thread.async_groups + 1;
  for (int i = 0; i < bytes / buffer.element_bytes; ++i) {
    const Value value = reads ? machine.read(thread, access, buffer, *thread.block, from + i) : Value{};
    machine.write(thread, access, local, *thread.block, to + i, value);
  }
}

void async_commit(Machine&, Thread& thread, const Step&) { ++thread.async_groups; }

void async_wait(Machine&, Thread& thread, const Step& step) {
  if (thread.async_agent != kNoAgent && thread.async_groups > step.node.number())
    thread.clock.advance(thread.async_agent, thread.async_groups - step.node.number());
}

void mma_fence(Machine& machine, Thread& thread, const Step& step) {
  for (const Source& source : step.sources) {
    for (RegisterLane& lane : lanes_of(machine, thread, source)) lane.fenced = true;
  }
}

void mma_issue(Machine& machine, Thread& thread, const Step& step) {
  const auto& info = step.node.as<ir::MmaInfo>();
  if (info.instruction != "wgmma" || info.m != 64 || info.k != 16 || info.n % 8 != 0 || info.n < 8 || info.n > 256) {
    machine.fault(Kind::Illegal, thread, step, "a wgmma has m 64, k 16, and for n a multiple of 8 up to 256");
  }
  Meeting& meeting = thread.block->matrix_groups[thread.number / kMatrixGroup];
  if (!machine.gather(meeting, thread, step, kMatrixGroup, true)) return;
  Issue(machine, step, {&thread - thread.number % kMatrixGroup, kMatrixGroup}).run();
  Machine::dismiss(meeting);
}

void mma_commit(Machine&, Thread& thread, const Step&) { ++thread.groups_committed; }

void mma_wait(Machine& machine, Thread& thread, const Step& step) {
  const std::int64_t finished = std::int64_t{thread.groups_committed} - step.node.number();
  thread.groups_finished = std::max<std::int64_t>(thread.groups_finished, finished);
  thread.clock.advance(thread.block->first_matrix_agent + thread.number / kMatrixGroup, thread.groups_finished);
  for (const Source& source : step.sources) {
    for (RegisterLane& lane : lanes_of(machine, thread, source)) {
      if (lane.written_by <= thread.groups_finished) lane.written_by = 0;
    }
  }
}

}  // namespace pellucid::interp
