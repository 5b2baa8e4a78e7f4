// Atomics, and a custom kernel as an op of the tensor stage.

#include "interp/custom.h"

#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"
#include "ir/custom.h"

namespace pellucid::interp {
namespace {

using ir::Op;

/// A copy of a tensor in its storage format.
struct Stored {
  std::vector<std::byte> bytes;
  std::vector<double> radii;

  Stored(DType dtype, const Strided& tensor, const Options& options) {
    const Strided dense = Strided::allocate(dtype, tensor.shape, options.mode);
    copy(dense, tensor, options.threads);
    const std::int64_t count = element_count(tensor.shape);
    const bool bounded = options.mode == Mode::Bounded;
    bytes.resize(count * size_of(dtype));
    radii.resize(bounded ? count : 0);
    const Storage storage{dtype, bytes.data(), bounded ? radii.data() : nullptr};
    for (std::int64_t i = 0; i < count; ++i) {
      const Value value = dense.storage->get(i);
      storage.set(i, bounded && is_float(dtype) ? rounded(dtype, value) : value);
    }
  }
};

}  // namespace

void atomic(Machine& machine, Thread& thread, const Step& step) {
  const Op op = step.node.as<ir::ReduceInfo>().op;
  const Declared& array = machine.array(step.sources[0]);
  const DType dtype = array.node.dtype();
  const std::int64_t at = thread.integer(step.sources[0]);
  Access access = machine.access(thread, step);
  access.atomic = true;
  const Value both[] = {machine.read(thread, access, array, *thread.block, at), thread.lane(step.sources[1], 0)};
  Value next = both[1];
  if (op == Op::Eq) {
    if (both[0].scalar != thread.lane(step.sources[3], 0).scalar) next = both[0];
  } else if (op != Op::Store) {
    next = (machine.tracks_radii ? compute_tracked : compute_strict)({op, dtype, dtype}, {both, 2});
  }
  Value old = both[0];
  if (machine.tracks_radii) {
    // A device may take the threads in any order. That leaves open what each sees, and which exchange comes last.
    old.radius = kUnknown;
    if (op == Op::Store || op == Op::Eq || thread.lane(step.sources[0], 0).radius != 0) next.radius = kUnknown;
    if (is_float(dtype) && next.radius != kUnknown) {
      const std::int64_t block = array.op == Op::Local ? thread.block->number : -1;
      auto& [sum, terms, last] = machine.atomic_sums[{step.sources[0].array, block, at}];
      if (terms == 0 || last.scalar != both[0].scalar || last.radius != both[0].radius) {
        sum = {};
        sum.add(both[0]);
        terms = 1;
      }
      sum.add(both[1]);
      next = last = rounded(dtype, sum.result(dtype, ++terms));
    }
  }
  machine.write(thread, access, array, *thread.block, at, next);
  machine.register_lane(thread, step, machine.array(step.sources[2]), thread.integer(step.sources[2])) = {
      .value = old, .written = true};
}

Strided run_custom(const ir::Node& output, std::span<const Strided> tensors, const ir::Bindings& bindings,
                   const Options& options) {
  const ir::Node& custom = output[0];
  std::vector<Stored> stored;
  std::vector<Memory> buffers;
  stored.reserve(tensors.size());
  for (const Strided& tensor : tensors) {
    Stored& each = stored.emplace_back(custom[stored.size() + 1].dtype(), tensor, options);
    buffers.push_back({.bytes = each.bytes, .radii = each.radii});
  }
  std::int32_t error_word = 0;
  buffers.push_back({.bytes = std::as_writable_bytes(std::span(&error_word, 1))});
  const ir::CustomKernel kernel = ir::kernel_of(custom);
  run_threads(kernel.grid, std::max(kernel.subgroup, 1), buffers, bindings, options);
  if (error_word != 0) fail<IndexError>("{}: an index is out of range", kernel.grid.as<ir::GridInfo>().name);

  const Ints& shape = tensors[output.number()].shape;
  Strided result = Strided::allocate(output.dtype(), shape, options.mode);
  copy(result, Strided::borrow(output.dtype(), shape, buffers[output.number()]), options.threads);
  return result;
}

}  // namespace pellucid::interp
