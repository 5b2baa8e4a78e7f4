// A subgroup's matrices. The last thread to reach an instruction carries it out for all, and each element of a matrix
// in memory is the access of one of them, so that what only a barrier would order is a race.

#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"

namespace pellucid::interp {
namespace {

using ir::FragmentInfo;
using ir::Op;
using Kind = Fault::Kind;

constexpr int kWarp = 32;
constexpr int kRowBytes = 16;

class Subgroup {
 public:
  Subgroup(Machine& machine, Thread& member, const Step& step)
      : machine_(machine),
        step_(step),
        threads_(&member - member.number % machine.target.subgroup, machine.target.subgroup) {}

  void check_same_sources(std::size_t count) const {
    for (const Thread& thread : threads_) {
      for (std::size_t i = 0; i < count; ++i) {
        const Source& source = step_.sources[i];
        if (step_.node[i].is(Op::Fragment) || thread.integer(source) == threads_[0].integer(source)) continue;
        fault(Kind::Illegal, "the threads of a subgroup disagree on a source");
      }
    }
  }

  void fill() const {
    fragment(0).assign(machine_.array(step_.sources[0]).size, threads_[0].lane(step_.sources[1], 0));
  }

  void load() const {
    std::vector<Value>& values = fragment(0);
    values.clear();
    for_each_element(0, 1, [&](const Thread& thread, const Declared& array, std::int64_t at) {
      values.push_back(moved(machine_.read(thread, machine_.access(thread, step_), array, *thread.block, at)));
    });
  }

  void store() const {
    auto value = written(1).begin();
    for_each_element(1, 0, [&](const Thread& thread, const Declared& array, std::int64_t at) {
      machine_.write(thread, machine_.access(thread, step_), array, *thread.block, at, moved(*value++));
    });
  }

  void multiply_add() const {
    const auto& info = step_.node.as<ir::MmaInfo>();
    const DType dtype = step_.node[0].dtype();
    const bool opaque = step_.node[0].is(Op::Fragment);
    if (!opaque && (std::ssize(threads_) != kWarp || info.m != 16 || info.n != 8 ||
                    info.k * size_of(step_.node[1].dtype()) != 2 * kRowBytes)) {
      fault(Kind::Illegal, "a product on registers takes 32 threads, and has m 16, n 8 and 32 bytes of k");
    }
    const auto matrix = [&](int source, int rows, int columns) {
      std::vector<Value> values(static_cast<std::size_t>(rows) * columns);
      if (opaque) {
        const std::vector<Value>& held = written(source);
        for (int i = 0; i < rows * columns; ++i)
          values[i] = held.at(source == 2 ? i % columns * rows + i / columns : i);
      } else {
        for_each_register(source, rows, columns, [&](const RegisterLane& lane, int at) {
          if (!lane.written) fault(Kind::Unwritten, "a register of a fragment");
          values[at] = lane.value;
        });
      }
      for (Value& value : values) value = compute_tracked({Op::Cast, dtype, step_.node[source].dtype()}, {&value, 1});
      return values;
    };
    std::vector<Value> total = matrix(0, info.m, info.n);
    multiply(machine_, info, step_.node[1].dtype(), dtype, matrix(1, info.m, info.k), matrix(2, info.n, info.k), total);
    if (opaque) {
      fragment(0) = std::move(total);
    } else {
      for_each_register(0, info.m, info.n, [&](RegisterLane& lane, int at) { lane.value = total[at]; });
    }
  }

  void load_matrices() const {
    const Declared& registers = machine_.array(step_.sources[0]);
    const Declared& local = machine_.array(step_.sources[1]);
    const Ints& how = step_.node.as<Ints>();
    const int word = 4 / local.element_bytes;
    if (std::ssize(threads_) != kWarp) fault(Kind::Illegal, "it takes 32 threads");
    for (Thread& thread : threads_) {
      const int lane = thread.number % kWarp;
      for (int slot = 0; slot < how[0] * word; ++slot) {
        int row = lane / 4;
        int column = lane % 4 * word + slot % word;
        if (how[1] != 0) std::swap(row, column);
        const std::int64_t start = threads_[slot / word * 8 + row].integer(step_.sources[1]) * local.lanes;
        check_aligned(local, start, kRowBytes);
        machine_.register_lane(thread, step_, registers, thread.integer(step_.sources[0]) * registers.lanes + slot) = {
            .value = machine_.read(thread, machine_.access(thread, step_), local, *thread.block, start + column),
            .written = true};
      }
    }
  }

 private:
  [[noreturn]] void fault(Kind kind, std::string_view detail) const {
    machine_.fault(kind, threads_[0], step_, detail);
  }

  /// An element of a load's or a store's second source, as one of its first.
  [[nodiscard]] Value moved(const Value& value) const {
    const DType to = step_.node[0].dtype();
    const DType from = step_.node[1].dtype();
    return to == from ? value : compute_tracked({Op::Cast, to, from}, {&value, 1});
  }

  [[nodiscard]] std::vector<Value>& fragment(int source) const {
    return threads_[0].block->fragments[{threads_[0].number, step_.sources[source].array}];
  }

  [[nodiscard]] const std::vector<Value>& written(int source) const {
    if (fragment(source).empty()) fault(Kind::Unwritten, "a fragment");
    return fragment(source);
  }

  void check_aligned(const Declared& array, std::int64_t at, int bytes) const {
    const std::int64_t byte = (array.op == Op::Local ? array.start : 0) + at * array.element_bytes;
    if (byte % bytes != 0) fault(Kind::Misaligned, fmt::format("a row of {} bytes or more at byte {}", bytes, byte));
  }

  /// Visits a matrix in memory row by row, with the thread that takes each element.
  template <class Visit>
  void for_each_element(int fragment, int address, const Visit& visit) const {
    const auto& info = step_.node[fragment].as<FragmentInfo>();
    const Declared& array = machine_.array(step_.sources[address]);
    const std::int64_t first = threads_[0].integer(step_.sources[address]) * array.lanes;
    const std::int64_t pitch = threads_[0].integer(step_.sources[2]);
    const bool transposed = step_.node.number() != 0;
    const int alignment = std::min(kRowBytes, (transposed ? info.rows : info.columns) * array.element_bytes);
    check_aligned(array, first, alignment);
    check_aligned(array, first + pitch, alignment);
    for (int row = 0; row < info.rows; ++row) {
      for (int column = 0; column < info.columns; ++column) {
        visit(threads_[(5 * row + 3 * column) % threads_.size()], array,
              first + (transposed ? column * pitch + row : row * pitch + column));
      }
    }
  }

  /// Visits the registers of an accumulator [m, n], an a [m, k] or a b [n, k], with each one's row-major position.
  template <class Visit>
  void for_each_register(int source, int rows, int columns, const Visit& visit) const {
    const Declared& array = machine_.array(step_.sources[source]);
    const int run = source == 0 ? 2 : 4 / array.element_bytes;
    for (Thread& thread : threads_) {
      const int lane = thread.number % kWarp;
      for (int slot = 0; slot < rows * columns / kWarp; ++slot) {
        const int row = lane / 4 + slot / run % (rows / 8) * 8;
        const int column = slot / run / (rows / 8) * 4 * run + lane % 4 * run + slot % run;
        visit(machine_.register_lane(thread, step_, array, thread.integer(step_.sources[source]) * array.lanes + slot),
              row * columns + column);
      }
    }
  }

  Machine& machine_;
  const Step& step_;
  std::span<Thread> threads_;
};

}  // namespace

void fragment_instruction(Machine& machine, Thread& thread, const Step& step) {
  const int width = machine.target.subgroup;
  if ((thread.number / width + 1) * width > machine.block_threads)
    machine.fault(Kind::Illegal, thread, step, "a matrix takes a whole subgroup, and the block's last is short");
  Meeting& meeting = thread.block->subgroups[thread.number / width];
  if (!machine.gather(meeting, thread, step, width, true)) return;
  const Subgroup subgroup(machine, thread, step);
  subgroup.check_same_sources(step.node.is(Op::LoadMatrices) ? 1 : step.sources.size());
  switch (step.node.op()) {
    case Op::FragmentFill: subgroup.fill(); break;
    case Op::FragmentLoad: subgroup.load(); break;
    case Op::FragmentStore: subgroup.store(); break;
    case Op::FragmentMma: subgroup.multiply_add(); break;
    default: subgroup.load_matrices();
  }
  Machine::dismiss(meeting);
}

}  // namespace pellucid::interp
