#include "pellucid/device/graph.h"

#include <algorithm>

#include "base/fail.h"
#include "device/counting.h"
#include "device/hazards.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/switches.h"

namespace pellucid {
namespace {

// Updating and launching a graph costs more than launching this many kernels.
constexpr std::size_t kMostWithoutGraph = 2;
constexpr std::size_t kMostRuns = 16;

}  // namespace

std::size_t LaunchGraph::add_kernel(const DeviceProgram& program, Footprint footprint) {
  const AdmittedKernel& admitted = program.admitted();
  if (&admitted.device() != device_) {
    fail<ValueError>("a graph of {} cannot hold a kernel of {}", device_->name(), admitted.device().name());
  }
  KernelCall& call = steps_.emplace_back(Step{.program = program, .footprint = std::move(footprint)}).call;
  call.buffers.resize(admitted.program().buffers.size());
  call.bytes.resize(call.buffers.size());
  call.scalars.resize(admitted.symbols().size());
  return size() - 1;
}

std::size_t LaunchGraph::add_copy(BufferPtr to, BufferPtr from) {
  if (!to || !from) fail<ValueError>("a copy needs two buffers");
  steps_.push_back({.copied = {std::move(to), std::move(from)}});
  return size() - 1;
}

void LaunchGraph::set_buffer(std::size_t step, std::size_t slot, const BufferPtr& buffer) {
  if (!buffer) fail<ValueError>("step {} of the graph is given no buffer for slot {}", step, slot);
  if (!steps_.at(step).program) {
    steps_[step].copied.at(slot) = buffer;
    return;
  }
  if (&buffer->device() != device_) {
    fail<ValueError>("a kernel of {} cannot use a buffer of {}", device_->name(), buffer->device().name());
  }
  set_address(step, slot, buffer->address(), buffer->bytes());
}

void LaunchGraph::check_bound(std::size_t step) const {
  const KernelCall& call = steps_.at(step).call;
  if (call.blocks > 0 && std::ranges::find(call.buffers, nullptr) != call.buffers.end()) {
    fail<ValueError>("step {} of the graph has a slot without a buffer", step);
  }
}

void LaunchGraph::replay(std::size_t begin, std::size_t end) {
  for (std::size_t i = begin; i < end; ++i) check_bound(i);
  pending_.clear();
  for (std::size_t i = begin; i < end; ++i) {
    const Step& step = steps_[i];
    if (!step.program) {
      launch_pending();
      step.copied[0]->copy_from(*step.copied[1]);
    } else if (step.call.blocks > 0) {
      pending_.push_back(i);
    }
  }
  launch_pending();
}

double LaunchGraph::time(std::size_t step) {
  check_bound(step);
  const Step& each = steps_[step];
  if (!each.program || each.call.blocks <= 0)
    return device_->backend().time([&] { replay(step, step + 1); }, std::nullopt);
  ++counting::kernels_launched;
  return device_->backend().time([&] { each.program->loaded().launch(each.call); }, std::nullopt);
}

void LaunchGraph::launch_pending() {
  if (NativeGraph* native = recording_of_pending()) {
    native->launch();
  } else {
    for (const std::size_t i : pending_) {
      if (i != 0 && i <= last_interruptible_) check_interrupt();
      steps_[i].program->loaded().launch(steps_[i].call);
    }
  }
  counting::kernels_launched += pending_.size();
  pending_.clear();
}

void LaunchGraph::record(Run& run) const {
  std::vector<Footprint> footprints;
  run.versions.clear();
  for (const std::size_t i : run.steps) {
    footprints.push_back(steps_[i].footprint);
    run.versions.push_back(steps_[i].version);
  }
  const std::size_t window = flag_switch("PELLUCID_OVERLAP", true) ? kOverlapWindow : 1;
  std::vector<NativeGraph::Node> nodes;
  for (std::vector<std::size_t>& waits : find_waits(footprints, window)) {
    const Step& step = steps_[run.steps[nodes.size()]];
    nodes.push_back({&step.program->loaded(), &step.call, std::move(waits)});
  }
  run.native = device_->backend().record(nodes);
}

NativeGraph* LaunchGraph::recording_of_pending() {
  if (pending_.size() <= kMostWithoutGraph || !device_->backend().traits().graphs) return nullptr;
  const auto found = std::ranges::find(runs_, pending_, &Run::steps);
  if (found == runs_.end()) {
    if (runs_.size() == kMostRuns) runs_.erase(runs_.begin());
    runs_.push_back({.steps = pending_});
    return nullptr;
  }
  std::rotate(found, found + 1, runs_.end());

  Run& run = runs_.back();
  if (!run.native) record(run);
  for (std::size_t node = 0; node < run.steps.size(); ++node) {
    const Step& step = steps_[run.steps[node]];
    if (run.versions[node] == step.version) continue;
    run.native->update(node, step.call);
    run.versions[node] = step.version;
  }
  return run.native.get();
}

}  // namespace pellucid
