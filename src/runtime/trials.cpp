#include "runtime/trials.h"

#include <algorithm>

#include "base/fail.h"
#include "ir/custom.h"
#include "runtime/probes.h"

namespace pellucid {
namespace {

using namespace ir;

/// Fills a buffer with what no kernel is likely to leave there.
void spoil(const BufferPtr& buffer) {
  constexpr std::size_t kPatternBytes = 4096;
  const DType dtype = buffer->dtype();
  const auto mark = std::byte(is_float(dtype) ? 0xff : dtype == DType::Bool ? 1 : 0x5b);
  fill_with(buffer, std::vector(kPatternBytes, mark));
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
    if (matters) before_[slot] = copy_of(*own);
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
    if (!before_[slot]) spoil(buffers_[slot]);
  }
  const std::vector<BufferPtr> buffers = buffers_for(program);
  program(buffers, call_.bindings);

  const KernelCheck check = oracle.judge(launch_, program, buffers);
  if (check.status == KernelCheck::Status::Wrong) return "it is wrong: " + check.detail;
  if (check.status == KernelCheck::Status::Unchecked || check.compared == 0)
    return "the oracle cannot check its result";
  for (const int slot : results) {
    if (each.tensors[slot] && !are_close(buffers[slot], call_.buffers[each.buffers[slot]]))
      return fmt::format("its buffer {} is far from what the plan in use gives", slot);
  }
  return std::nullopt;
}

}  // namespace pellucid
