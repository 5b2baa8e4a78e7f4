#include <algorithm>

#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"
#include "interp/reduction.h"

namespace pellucid::interp {
namespace {

using ir::Op;
using ir::Scalar;

constexpr std::size_t kMostRememberedValues = 1 << 20;

/// The lane of its array at which an access of `lanes` lanes starts.
std::int64_t locate(const Machine& machine, const Thread& thread, const Step& step, const Source& address, int lanes) {
  const Declared& array = machine.array(address);
  const std::int64_t offset = thread.integer(address);
  if (array.op == Op::Tile) {
    const auto& tile = array.node.as<ir::TileInfo>();
    const std::int64_t column = thread.slots[address.column].integer();
    if (offset >= 0 && offset < tile.rows && column >= 0 && column < tile.columns)
      return offset * tile.columns + column;
    machine.fault(Fault::Kind::OutOfBounds, thread, step,
                  fmt::format("row {}, column {} of a tile of {}x{}", offset, column, tile.rows, tile.columns));
  }
  const std::int64_t at = offset * array.lanes;
  if (lanes > 1 && array.op != Op::Register && !machine.target.vector_arithmetic) {
    const std::int64_t byte = (array.op == Op::Local ? array.start : 0) + at * array.element_bytes;
    const int width = std::min(lanes * array.element_bytes, machine.target.vector_bytes);
    if (byte % width != 0) {
      machine.fault(Fault::Kind::Misaligned, thread, step, fmt::format("{} bytes at byte {}", width, byte));
    }
  }
  return at;
}

/// A register lane that the thread itself is about to use.
RegisterLane& touch(Machine& machine, Thread& thread, const Step& step, const Declared& array, std::int64_t at) {
  RegisterLane& lane = machine.register_lane(thread, step, array, at);
  if (lane.written_by != 0 || (step.operation.op == Op::Store && lane.read_by > thread.groups_finished)) {
    machine.fault(Fault::Kind::Race, thread, step,
                  "a matrix instruction may still use this register: no mma_wait for it has handed it back");
  }
  lane.fenced = false;
  return lane;
}

/// Whether a value cannot be known because its address or its gate is uncertain.
bool is_misdirected(const Machine& machine, const Thread& thread, const Step& step, int lane) {
  return machine.tracks_radii && (thread.lane(step.sources[0], 0).radius != 0 ||
                                  (step.sources.size() == 3 && thread.lane(step.sources[2], lane).radius != 0));
}

bool is_open(const Thread& thread, const Step& step, int lane) {
  return step.sources.size() < 3 || thread.lane(step.sources[2], lane).integer() != 0;
}

Ints key_of(const Reduction& reduction, const Thread& thread) {
  Ints key;
  for (const int slot : reduction.keys) key.push_back(thread.slots[slot].integer());
  return key;
}

/// The value of a reduction, or of a Scan or Sort at each point of its range.
std::vector<Value> reduce_terms(const Machine& machine, const ir::Node& node, const std::vector<Value>& terms) {
  const DType dtype = node.dtype();
  if (node.is(Op::Sort)) return sorted_positions(node[0].dtype(), terms);
  const auto stored = [&](const Value& value) { return is_float(dtype) ? rounded(dtype, value) : value; };
  if (node.is(Op::Attend)) return {stored(attend(node, terms))};
  Accumulator total(node.as<ir::ReduceInfo>().op, dtype, machine.tracks_radii ? Mode::Bounded : Mode::Strict);
  std::vector<Value> results;
  for (const Value& term : terms) {
    total.add(term);
    if (node.is(Op::Scan)) results.push_back(stored(total.result()));
  }
  if (node.is(Op::Reduce)) results.push_back(stored(total.result()));
  return results;
}

}  // namespace

void do_nothing(Machine&, Thread&, const Step&) {}

void jump(Machine&, Thread& thread, const Step& step) { thread.next = step.jump; }

void branch(Machine&, Thread& thread, const Step& step) {
  if (thread.integer(step.sources[0]) == 0) thread.next = step.jump;
}

// A loop may rebind a range that is in use around it, so its second source keeps the outer value.
void begin_loop(Machine&, Thread& thread, const Step& step) {
  if (thread.integer(step.sources[0]) <= 0) {
    thread.next = step.jump;
  } else {
    thread.slots[step.sources[1].slot] = std::exchange(thread.slots[step.result], {});
  }
}

void repeat_loop(Machine&, Thread& thread, const Step& step) {
  Value& counter = thread.slots[step.result];
  if (++counter.scalar.bits < thread.integer(step.sources[0])) {
    thread.next = step.jump;
  } else {
    counter = thread.slots[step.sources[1].slot];
  }
}

void launch_index(Machine&, Thread& thread, const Step& step) {
  const bool block = step.node.as<ir::LaunchAxis>() == ir::LaunchAxis::Block;
  thread.slots[step.result] = {Scalar::of(block ? thread.block->number : std::int64_t{thread.number})};
}

void arithmetic(Machine& machine, Thread& thread, const Step& step) {
  const std::size_t count = step.sources.size();
  const Source* sources = step.sources.data();
  Value* slots = thread.slots.data();
  Value values[3];
  for (int lane = 0; lane < step.lanes; ++lane) {
    for (std::size_t i = 0; i < count; ++i) values[i] = slots[sources[i].slot + (sources[i].lanes == 1 ? 0 : lane)];
    slots[step.result + lane] =
        (machine.tracks_radii ? compute_tracked : compute_strict)(step.operation, {values, count});
  }
}

void make_vector(Machine&, Thread& thread, const Step& step) {
  for (int lane = 0; lane < step.lanes; ++lane) thread.slots[step.result + lane] = thread.lane(step.sources[lane], 0);
}

void extract_lane(Machine&, Thread& thread, const Step& step) {
  thread.slots[step.result] = thread.lane(step.sources[0], static_cast<int>(step.node.number()));
}

void shuffle_lanes(Machine&, Thread& thread, const Step& step) {
  const int first = step.sources[0].lanes;
  int slot = step.result;
  for (const std::int64_t pick : step.node.as<Ints>()) {
    thread.slots[slot++] =
        thread.lane(step.sources[pick < first ? 0 : 1], static_cast<int>(pick < first ? pick : pick - first));
  }
}

void declare_register(Machine& machine, Thread& thread, const Step& step) {
  const Declared& array = machine.array(step.sources[0]);
  std::fill_n(thread.registers.begin() + array.start, array.size, RegisterLane{});
}

void load_value(Machine& machine, Thread& thread, const Step& step) {
  const Declared& array = machine.array(step.sources[0]);
  const Access access = machine.access(thread, step);
  std::optional<std::int64_t> first;
  for (int lane = 0; lane < step.lanes; ++lane) {
    Value& result = thread.slots[step.result + lane];
    if (!is_open(thread, step, lane)) {
      result = thread.lane(step.sources[1], lane);
    } else {
      if (!first) first = locate(machine, thread, step, step.sources[0], step.lanes);
      if (array.op != Op::Register) {
        result = machine.read(thread, access, array, *thread.block, *first + lane);
      } else if (const RegisterLane& held = touch(machine, thread, step, array, *first + lane); held.written) {
        result = held.value;
      } else {
        machine.fault(Fault::Kind::Unwritten, thread, step, fmt::format("lane {} of a register", *first + lane));
      }
    }
    if (is_misdirected(machine, thread, step, lane)) result.radius = kUnknown;
  }
}

void store_value(Machine& machine, Thread& thread, const Step& step) {
  const Declared& array = machine.array(step.sources[0]);
  const Access access = machine.access(thread, step);
  const int lanes = step.sources[1].lanes;
  std::optional<std::int64_t> first;
  for (int lane = 0; lane < lanes; ++lane) {
    if (!is_open(thread, step, lane)) continue;
    if (!first) first = locate(machine, thread, step, step.sources[0], lanes);
    Value value = thread.lane(step.sources[1], lane);
    if (is_misdirected(machine, thread, step, lane)) value.radius = kUnknown;
    if (array.op == Op::Register) {
      touch(machine, thread, step, array, *first + lane) = {.value = value, .written = true};
    } else {
      machine.write(thread, access, array, *thread.block, *first + lane, value);
    }
  }
}

void check_index(Machine& machine, Thread& thread, const Step& step) {
  const Value given = thread.lane(step.sources[0], 0);
  const std::int64_t index = given.integer();
  const std::int64_t extent = thread.integer(step.sources[1]);
  const bool inside = index < extent && index >= (is_signed(step.node[0].dtype()) ? -extent : 0);
  thread.slots[step.result] = {Scalar::of(inside ? (index + extent) % extent : 0), given.radius == 0 ? 0 : kUnknown};
  if (inside || thread.integer(step.sources[2]) == 0) return;
  const Source& word = step.sources[3];
  machine.write(thread, machine.access(thread, step), machine.array(word), *thread.block, thread.integer(word), {{1}});
}

void begin_reduction(Machine& machine, Thread& thread, const Step& step) {
  const Reduction& reduction = machine.code.reductions[step.jump];
  Remembered& remembered = machine.remembered[step.jump];
  std::uint64_t stores = 0;
  for (const int array : reduction.arrays) stores += machine.region(machine.code.arrays[array], *thread.block).stores();
  const auto found = remembered.results.find(key_of(reduction, thread));
  if (found != remembered.results.end() && stores == remembered.stores) {
    thread.slots[step.result] = found->second.at(step.sources.empty() ? 0 : thread.integer(step.sources[0]));
    return;
  }
  if (stores != remembered.stores || remembered.values > kMostRememberedValues) remembered = {.stores = stores};
  thread.calls.push_back({machine.position(step)});
  thread.next = reduction.entry;
}

void collect_terms(Machine&, Thread& thread, const Step& step) {
  for (const Source& source : step.sources) thread.calls.back().terms.push_back(thread.lane(source, 0));
}

void finish_reduction(Machine& machine, Thread& thread, const Step& step) {
  Remembered& remembered = machine.remembered[step.jump];
  std::vector<Value>& results = remembered.results[key_of(machine.code.reductions[step.jump], thread)];
  results = reduce_terms(machine, step.node, thread.calls.back().terms);
  remembered.values += results.size();
  const int caller = thread.calls.back().caller;
  thread.calls.pop_back();
  const Step& use = machine.code.steps[caller];
  thread.slots[use.result] = results.at(use.sources.empty() ? 0 : thread.integer(use.sources[0]));
  thread.next = caller + 1;
}

}  // namespace pellucid::interp
