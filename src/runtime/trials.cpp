#include "runtime/trials.h"

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "ir/custom.h"
#include "pellucid/ir/build.h"
#include "pellucid/runtime/executable.h"

namespace pellucid {
namespace {

using namespace ir;

Node elements() { return symbol("elements", 1, std::int64_t{1} << 40); }

BufferPtr run_over(const Node& result, Device& device, std::int64_t count, std::span<const BufferPtr> inputs = {}) {
  return make_executable(tuple({result}), device)->run(inputs, {{"elements", {count}}})[0];
}

/// Fills a buffer with what no kernel is likely to leave there.
void spoil(Buffer& buffer) {
  const DType dtype = buffer.dtype();
  const Node mark = is_float(dtype) ? constant(dtype, std::numeric_limits<double>::quiet_NaN())
                                    : constant(dtype, dtype == DType::Bool ? 1 : 0x5a5a5a5b);
  const Node one(Op::Reshape, dtype, {mark, tuple({index(1)})});
  buffer.copy_from(*run_over(Node(Op::Expand, dtype, {one, tuple({elements()})}), buffer.device(), buffer.size()));
}

/// Whether no element is further from its like than another order of summing could put it.
bool are_close(const BufferPtr& got, const BufferPtr& wanted) {
  const DType dtype = got->dtype();
  const Node a = cast(param(0, dtype, {elements()}), widened(dtype));
  const Node b = cast(param(1, dtype, {elements()}), widened(dtype));
  const auto largest = [](const Node& x) {
    return Node(Op::Reduce, x.type(), {x, tuple({index(1)})}, ReduceInfo{Op::Max, {0}});
  };
  Node close = eq(a, b);
  if (is_float(dtype)) {
    const auto magnitude = [](const Node& x) { return maximum(x, -x); };
    const Node scale = largest(where(eq(b - b, 0), magnitude(b), constant(b.dtype(), 0)));
    const Node slack = Node(Op::Expand, b.type(), {scale, tuple({elements()})}) * (is_half(dtype) ? 0x1p-5 : 0x1p-7);
    close = close | le(magnitude(a - b), slack) | logical_not(eq(a, a) | eq(b, b));
  }
  std::int32_t differs = 0;
  run_over(largest(cast(logical_not(close), DType::Int32)), got->device(), got->size(), std::array{got, wanted})
      ->copy_out(&differs, sizeof differs);
  return differs == 0;
}

}  // namespace

Trials::Trials(const WatchedCall& call, std::size_t launch) : call_(call), launch_(launch) {
  const std::vector<Launch>& launches = call.compiled.launches;
  const Launch& each = launches[launch];
  const CompiledKernel& kernel = call.compiled.kernels[each.kernel];
  for (int slot = 0; slot < kernel.slots; ++slot) buffers_.push_back(call.buffers[each.buffers[slot]]);
  before_.resize(buffers_.size());
  const Nodes loads = find_all(kernel.kernel, Op::Load);
  for (const int slot : each.written) {
    if (slot >= kernel.slots) continue;
    const BufferPtr own =
        std::exchange(buffers_[slot], call.device.create_buffer(buffers_[slot]->size(), buffers_[slot]->dtype()));
    const Node& tensor = each.tensors[slot];
    const auto began_it = [&](const Launch& other) {
      return std::ranges::any_of(other.written, [&](int at) { return other.tensors[at] == tensor; });
    };
    const bool matters = !tensor || old_value_of(tensor) ||
                         std::ranges::any_of(std::span(launches).first(launch), began_it) ||
                         std::ranges::any_of(loads, [&](const Node& load) { return load[0][0].number() == slot; });
    if (!matters) continue;
    before_[slot] = call.device.create_buffer(own->size(), own->dtype());
    before_[slot]->copy_from(*own);
  }
}

std::vector<BufferPtr> Trials::buffers_for(const DeviceProgram& program) {
  std::vector<BufferPtr> buffers = buffers_;
  for (std::size_t slot = 0; slot < buffers.size(); ++slot) {
    if (before_[slot]) buffers[slot]->copy_from(*before_[slot]);
  }
  for (const Node& workspace : std::span(program.kernel().program.buffers).subspan(buffers_.size()))
    buffers.push_back(
        call_.device.create_buffer(evaluate(workspace.shape()[0], call_.bindings).integer(), workspace.dtype()));
  return buffers;
}

double Trials::time(const DeviceProgram& program, Caches caches, std::optional<double> limit) {
  const std::vector<BufferPtr> buffers = buffers_for(program);
  if (caches == Caches::Empty) {
    call_.device.invalidate_caches();
  } else {
    program(buffers, call_.bindings);
  }
  return program(buffers, call_.bindings, {.wait = true, .timeout_seconds = limit}).value_or(0);
}

std::optional<std::string> Trials::fault_of(const DeviceProgram& program, const Oracle& oracle) {
  const Launch& each = call_.compiled.launches[launch_];
  std::vector<int> results = each.written;
  std::erase_if(results, [&](int slot) { return slot >= std::ssize(buffers_) || buffers_[slot]->size() == 0; });
  for (const int slot : results) {
    if (!before_[slot]) spoil(*buffers_[slot]);
  }
  const std::vector<BufferPtr> buffers = buffers_for(program);
  program(buffers, call_.bindings);

  const KernelCheck check = oracle.judge(launch_, program, buffers);
  if (check.status == KernelCheck::Status::Wrong) return "it is wrong: " + check.detail;
  if (check.status == KernelCheck::Status::Unchecked || check.compared == 0)
    return "the oracle cannot check its result";
  for (const int slot : results) {
    if (each.tensors[slot] && !are_close(buffers[slot], call_.buffers[each.buffers[slot]]))
      return fmt::format("it is wrong: buffer {} is far from what the plan in use gives", slot);
  }
  return std::nullopt;
}

}  // namespace pellucid
