#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"
#include "interp/reduction.h"
#include "ir/copies.h"

namespace pellucid::interp {
namespace {

/// A tile as one step sees it.
class TileAccess {
 public:
  TileAccess(Machine& machine, Thread& thread, const Step& step, int source)
      : machine_(machine),
        thread_(thread),
        access_(machine.access(thread, step)),
        array_(machine.array(step.sources.at(source))),
        info_(array_.node.as<ir::TileInfo>()) {}

  [[nodiscard]] int rows() const { return info_.rows; }
  [[nodiscard]] int columns() const { return info_.columns; }
  [[nodiscard]] DType dtype() const { return array_.node.dtype(); }

  [[nodiscard]] Value read(int row, int column) const {
    return machine_.read(thread_, access_, array_, *thread_.block, row * columns() + column);
  }
  void write(int row, int column, const Value& value) const {
    machine_.write(thread_, access_, array_, *thread_.block, row * columns() + column, value);
  }

  /// Every element as a `type`, row after row, or column after column.
  [[nodiscard]] std::vector<Value> read_all(DType type, bool transposed) const {
    std::vector<Value> values(array_.size);
    for (int row = 0; row < rows(); ++row) {
      for (int column = 0; column < columns(); ++column) {
        const Value value = read(row, column);
        values[transposed ? column * rows() + row : row * columns() + column] =
            compute_tracked({ir::Op::Cast, type, dtype()}, {&value, 1});
      }
    }
    return values;
  }

 private:
  Machine& machine_;
  Thread& thread_;
  Access access_;
  const Declared& array_;
  const ir::TileInfo& info_;
};

}  // namespace

// Within a Map each coordinate is an agent of its own. Every earlier statement of the block is past.
void separate_statements(Machine&, Thread& thread, const Step&) {
  ++thread.time;
  thread.agent = 0;
}

void next_coordinate(Machine&, Thread& thread, const Step&) { ++thread.agent; }

void fold_tile(Machine& machine, Thread& thread, const Step& step) {
  const TileAccess result(machine, thread, step, 0);
  const TileAccess source(machine, thread, step, 1);
  const auto& info = step.node.as<ir::ReduceInfo>();
  const bool down = info.axes.at(0) == 0;
  const Accumulator empty(info.op, result.dtype(), machine.tracks_radii ? Mode::Bounded : Mode::Strict);
  for (int kept = 0; kept < (down ? source.columns() : source.rows()); ++kept) {
    Accumulator total = empty;
    for (int i = 0; i < (down ? source.rows() : source.columns()); ++i) {
      total.add(down ? source.read(i, kept) : source.read(kept, i));
    }
    const Value value = is_float(result.dtype()) ? rounded(result.dtype(), total.result()) : total.result();
    result.write(down ? 0 : kept, down ? kept : 0, value);
  }
}

void unpack_tile(Machine& machine, Thread& thread, const Step& step) {
  const TileAccess result(machine, thread, step, 0);
  const TileAccess source(machine, thread, step, 1);
  for (int row = 0; row < source.rows(); ++row) {
    for (int column = 0; column < source.columns(); ++column) result.write(row, column, source.read(row, column));
  }
}

void copy_in(Machine& machine, Thread& thread, const Step& step) {
  const TileAccess tile(machine, thread, step, 0);
  const BoundView& view = machine.code.views[step.sources[1].array];
  const Declared& buffer = machine.code.arrays[view.array];
  const Access access = machine.access(thread, step);
  const ir::CopyInfo part = ir::info_of_copy(step.node);
  Machine::for_each_in_box(view, thread, std::span(step.sources).subspan(2), tile.rows(), part.columns,
                           [&](int row, int column, std::optional<std::int64_t> at) {
                             tile.write(row, part.first_column + column,
                                        at ? machine.read(thread, access, buffer, *thread.block, *at) : Value{});
                           });
}

void copy_out(Machine& machine, Thread& thread, const Step& step) {
  const TileAccess tile(machine, thread, step, 0);
  const BoundView& view = machine.code.views[step.sources[1].array];
  const Declared& buffer = machine.code.arrays[view.array];
  const Access access = machine.access(thread, step);
  Machine::for_each_in_box(view, thread, std::span(step.sources).subspan(2), tile.rows(), tile.columns(),
                           [&](int row, int column, std::optional<std::int64_t> at) {
                             if (at) machine.write(thread, access, buffer, *thread.block, *at, tile.read(row, column));
                           });
}

void multiply_tiles(Machine& machine, Thread& thread, const Step& step) {
  const TileAccess result(machine, thread, step, 0);
  const TileAccess a(machine, thread, step, 1);
  const TileAccess b(machine, thread, step, 2);
  ir::MmaInfo info = step.node.as<ir::MmaInfo>();
  info.m = a.rows();
  info.k = a.columns();
  if (info.a_transposed) std::swap(info.m, info.k);
  info.n = b.rows();
  int b_depth = b.columns();
  if (info.b_transposed) std::swap(info.n, b_depth);
  if (info.m != result.rows() || info.n != result.columns() || info.k != b_depth) {
    machine.fault(Fault::Kind::Illegal, thread, step,
                  fmt::format("[{}, {}] times [{}, {}] is not [{}, {}]", info.m, info.k, b_depth, info.n, result.rows(),
                              result.columns()));
  }
  const DType dtype = result.dtype();
  std::vector<Value> total(static_cast<std::size_t>(info.m) * info.n);
  if (thread.integer(step.sources[3]) != 0) total = result.read_all(dtype, false);
  multiply(machine, info, a.dtype(), dtype, a.read_all(dtype, info.a_transposed), b.read_all(dtype, info.b_transposed),
           total);
  for (int i = 0; i < info.m * info.n; ++i) result.write(i / info.n, i % info.n, total[i]);
}

}  // namespace pellucid::interp
