#include <algorithm>
#include <atomic>

#include "base/fail.h"
#include "base/float_environment.h"
#include "device/formulas.h"
#include "device/hazards.h"
#include "device/timeline.h"
#include "pellucid/base/decisions.h"
#include "pellucid/device/graph.h"
#include "pellucid/ir/graph.h"
#include "runtime/bad_indices.h"
#include "runtime/executables.h"
#include "runtime/profiling.h"
#include "runtime/watching.h"

namespace pellucid {
namespace {

using Kind = PlannedBuffer::Kind;
using Place = std::uint32_t;  // Of a value among the formulas.

constexpr std::size_t kRegionAlignment = 256;
constexpr std::size_t kLargestRegion = std::size_t{1} << 48;

struct Memory {
  std::byte* address = nullptr;
  std::size_t bytes = 0;

  bool operator==(const Memory&) const = default;
};

/// What one call at a time works in. It remembers the last call, so that the next does only what has changed.
struct Frame {
  LaunchGraph graph;
  Formulas::Values values;
  bool evaluated = false;  ///< The values, and the graph's scalars and grids, follow from the symbols in `values`.

  std::vector<BufferPtr> made;          ///< For each planned buffer: a result, an input's copy, or null.
  std::vector<Memory> memory;           ///< For each planned buffer.
  bool inputs_apart = false;            ///< No overwritten input in `memory` shares bytes with another.
  std::vector<std::size_t> capacities;  ///< Of the regions. They only grow, so that their addresses stay put.
  std::vector<std::size_t> offsets;
  std::size_t arena_bytes = 0;
};

class Arena {
 public:
  Arena(ReusingAllocator& allocator, std::size_t bytes)
      : allocator_(&allocator), memory_(bytes == 0 ? Allocation{} : allocator.take_arena(bytes)) {}
  ~Arena() {
    if (memory_.bytes != 0) allocator_->return_arena(memory_);
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  [[nodiscard]] std::byte* at(std::size_t offset) const {
    return static_cast<std::byte*>(allocator_->inner().address(memory_, offset));
  }

 private:
  ReusingAllocator* allocator_;
  Allocation memory_;
};

Compiled with_memory_decisions(Compiled plan, const ir::Node& outputs, const Device& device) {
  if (!plan.scratch_bytes.empty()) {
    plan.decisions.push_back({.site = "memory",
                              .op = "temporaries",
                              .chose = "the arena of " + device.name(),
                              .instead_of = "a buffer each",
                              .because = "none outlives its call"});
  }
  if (device.backend().traits().queues &&
      std::ranges::count(plan.buffers, Kind::ErrorWord, &PlannedBuffer::kind) != 0) {
    plan.decisions.push_back({.site = "memory",
                              .op = "the error word",
                              .chose = "host memory",
                              .instead_of = "the device's",
                              .because = "the host then reads it without queueing a copy"});
    if (replaces_state(plan, outputs)) {
      plan.decisions.push_back({.site = "memory",
                                .op = "the first write in place",
                                .chose = "to wait for the checks of indices before it",
                                .instead_of = "queueing the whole call",
                                .because = "a bad index would otherwise cost the tensors that the call replaces"});
    }
  }
  return plan;
}

class Replay final : public Executable, public std::enable_shared_from_this<Replay> {
 public:
  Replay(Compiled compiled, const ir::Node& outputs, Device& device, const Numerics& numerics);
  ~Replay() override { delete spare_frame_.load(); }

  [[nodiscard]] std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                           const ir::Bindings& bindings) const override;
  [[nodiscard]] Device& device() const override { return *device_; }
  [[nodiscard]] const Compiled* compiled() const override { return plan_.get(); }

 private:
  struct Kernel {
    DeviceProgram program;
    std::vector<Place> scalars;
    Place blocks = 0;
  };
  struct Output {
    DType dtype;
    Place size;
    int error_source;
  };
  /// Gives the frame back however the call ends.
  struct Return {
    const Replay* owner;
    void operator()(Frame* frame) const;
  };

  void load_kernels();
  [[nodiscard]] std::unique_ptr<Frame, Return> take_frame() const;
  void bind_symbols(Frame& frame, const ir::Bindings& bindings) const;
  void lay_out_regions(Frame& frame) const;
  void bind_buffers(Frame& frame, std::span<const BufferPtr> inputs) const;
  [[nodiscard]] const BufferPtr& bound(const Frame& frame, std::span<const BufferPtr> inputs, std::size_t index) const {
    return frame.made[index] ? frame.made[index] : inputs[plan_->buffers[index].index];
  }
  void separate_inputs(Frame& frame, std::span<const BufferPtr> inputs) const;
  void replace_by_copy(Frame& frame, const Buffer& input, std::size_t index, const char* because) const;
  [[nodiscard]] OutcomePtr launch(Frame& frame, std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const;
  [[nodiscard]] Watcher watcher_of(const Frame& frame, std::span<const BufferPtr> inputs,
                                   const ir::Bindings& bindings) const;
  void launch_profiled(Frame& frame, std::size_t begin, std::size_t end, ProfiledCall& call) const;

  Device* device_;
  Numerics numerics_;
  std::shared_ptr<const Compiled> plan_;
  Formulas formulas_;
  std::vector<Kernel> kernels_;
  std::vector<Place> requirements_;
  std::vector<Place> region_bytes_;
  std::vector<Place> sizes_;  ///< The elements of each planned buffer.
  std::vector<bool> written_;
  std::vector<Output> outputs_;
  std::size_t first_overwrite_;  ///< The first launch that writes to an input, or the number of launches.
  bool checks_first_;            ///< The host learns of bad indices before that launch.
  std::size_t checks_end_ = 0;   ///< From here up to that launch, none checks an index.

  mutable std::atomic<Frame*> spare_frame_{nullptr};  ///< Owned. A lone caller takes no lock for it.
  mutable ForkSafeMutex mutex_;
  mutable std::vector<std::unique_ptr<Frame>> idle_frames_;
};

Replay::Replay(Compiled compiled, const ir::Node& outputs, Device& device, const Numerics& numerics)
    : device_(&device),
      numerics_(numerics),
      plan_(std::make_shared<Compiled>(with_memory_decisions(std::move(compiled), outputs, device))),
      formulas_(plan_->symbols),
      written_(plan_->buffers.size()),
      first_overwrite_(plan_->launches.size()),
      checks_first_(!device.backend().traits().queues || replaces_state(*plan_, outputs)) {
  for (const Decision& decision : plan_->decisions) publish(decision);
  for (const CompiledKernel& kernel : plan_->kernels) {
    for (const Decision& decision : kernel.decisions) publish(decision);
  }
  load_kernels();

  for (const Requirement& each : plan_->requirements) requirements_.push_back(formulas_.add(each.condition));
  for (const ir::Node& bytes : plan_->scratch_bytes) region_bytes_.push_back(formulas_.add(bytes));
  for (const PlannedBuffer& buffer : plan_->buffers) sizes_.push_back(formulas_.add(buffer.elements));
  const ir::NodeMap<int> sources = error_sources(outputs);
  for (const ir::Node& output : outputs.sources())
    outputs_.push_back({output.dtype(), formulas_.add(element_count(output)), sources.at(output)});
  for (std::size_t i = 0; i < plan_->launches.size(); ++i) {
    for (const int slot : plan_->launches[i].written) {
      const int buffer = plan_->launches[i].buffers.at(slot);
      written_.at(buffer) = true;
      if (plan_->buffers[buffer].kind == Kind::Input) first_overwrite_ = std::min(first_overwrite_, i);
    }
    const auto is_word = [&](int buffer) { return plan_->buffers[buffer].kind == Kind::ErrorWord; };
    if (i < first_overwrite_ && std::ranges::any_of(plan_->launches[i].buffers, is_word)) checks_end_ = i + 1;
  }
}

void Replay::load_kernels() {
  std::vector<AdmittedKernel> admitted;
  for (const CompiledKernel& kernel : plan_->kernels) admitted.push_back(admit({plan_, &kernel}, *device_));
  for (const DeviceProgram& program : compile_programs(admitted)) {
    Kernel& kernel = kernels_.emplace_back(Kernel{program, {}, formulas_.add(program.kernel().program.blocks)});
    for (const ir::Node& symbol : program.admitted().symbols()) kernel.scalars.push_back(formulas_.add(symbol));
  }
}

void Replay::Return::operator()(Frame* frame) const {
  std::ranges::fill(frame->made, nullptr);
  frame = owner->spare_frame_.exchange(frame, std::memory_order_acq_rel);
  if (frame == nullptr) return;
  const std::lock_guard lock(owner->mutex_);
  owner->idle_frames_.emplace_back(frame);
}

std::unique_ptr<Frame, Replay::Return> Replay::take_frame() const {
  if (Frame* spare = spare_frame_.exchange(nullptr, std::memory_order_acq_rel)) return {spare, {this}};
  if (const std::lock_guard lock(mutex_); !idle_frames_.empty()) {
    Frame* frame = idle_frames_.back().release();
    idle_frames_.pop_back();
    return {frame, {this}};
  }
  auto frame = std::make_unique<Frame>(Frame{.graph = LaunchGraph(*device_), .values = formulas_.initial()});
  for (const Launch& launch : plan_->launches)
    frame->graph.add_kernel(kernels_.at(launch.kernel).program, footprint_of(launch, *plan_));
  frame->graph.allow_interrupts_until(first_overwrite_);
  frame->made.resize(plan_->buffers.size());
  frame->memory.resize(plan_->buffers.size());
  frame->capacities.resize(region_bytes_.size());
  frame->offsets.resize(region_bytes_.size());
  return {frame.release(), {this}};
}

void Replay::bind_symbols(Frame& frame, const ir::Bindings& bindings) const {
  for (std::size_t i = 0; i < plan_->symbols.size(); ++i) {
    const ir::Scalar value = checked_value(plan_->symbols[i], bindings);
    if (std::exchange(frame.values[i], value) != value) frame.evaluated = false;
  }
  if (frame.evaluated) return;

  formulas_.evaluate(frame.values);
  for (std::size_t i = 0; i < requirements_.size(); ++i) {
    if (frame.values[requirements_[i]].integer() != 0) continue;
    std::string message = plan_->requirements[i].message;
    for (const ir::Node& symbol : ir::find_all(plan_->requirements[i].condition, ir::Op::Symbol)) {
      message += fmt::format("; {} is {}", symbol.as<ir::SymbolInfo>().name, checked_value(symbol, bindings).integer());
    }
    throw ValueError(message);
  }
  for (std::size_t step = 0; step < plan_->launches.size(); ++step) {
    const Kernel& kernel = kernels_[plan_->launches[step].kernel];
    for (std::size_t i = 0; i < kernel.scalars.size(); ++i)
      frame.graph.set_scalar(step, i, frame.values[kernel.scalars[i]]);
    frame.graph.set_blocks(step, frame.values[kernel.blocks].integer());
  }
  lay_out_regions(frame);
  frame.evaluated = true;
}

void Replay::lay_out_regions(Frame& frame) const {
  frame.arena_bytes = 0;
  for (std::size_t i = 0; i < region_bytes_.size(); ++i) {
    const auto bytes = static_cast<std::size_t>(std::max<std::int64_t>(frame.values[region_bytes_[i]].integer(), 1));
    if (bytes > kLargestRegion) fail<MemoryError>("no device has room for a temporary of {} bytes", bytes);
    // A size class, so that a region that grows a little with each call moves the others only now and then.
    const std::size_t wanted = ReusingAllocator::size_class(bytes);
    frame.capacities[i] = std::max(frame.capacities[i], (wanted + kRegionAlignment - 1) & ~(kRegionAlignment - 1));
    frame.offsets[i] = frame.arena_bytes;
    frame.arena_bytes += frame.capacities[i];
  }
}

void Replay::replace_by_copy(Frame& frame, const Buffer& input, std::size_t index, const char* because) const {
  publish({.site = "memory",
           .op = fmt::format("input {}", plan_->buffers[index].index),
           .chose = "a copy",
           .instead_of = "using it in place",
           .because = because,
           .required = static_cast<std::int64_t>(input.bytes()),
           .slow_path = true});
  BufferPtr copy = device_->create_buffer(input.size(), input.dtype());
  copy->copy_from(input);
  frame.made[index] = std::move(copy);
}

void Replay::bind_buffers(Frame& frame, std::span<const BufferPtr> inputs) const {
  const std::size_t alignment = device_->backend().traits().alignment;
  for (std::size_t i = 0; i < plan_->buffers.size(); ++i) {
    const PlannedBuffer& planned = plan_->buffers[i];
    const std::int64_t size = frame.values[sizes_[i]].integer();
    if (planned.kind == Kind::Result) {
      frame.made[i] = device_->create_buffer(size, planned.dtype);
    } else if (planned.kind == Kind::Input) {
      const Buffer& input = *checked_input(inputs, planned.index, *device_, planned.dtype, size);
      if (written_[i] && input.spec().read_only) {
        replace_by_copy(frame, input, i, "it is read-only");
      } else if ((reinterpret_cast<std::uintptr_t>(input.address()) & (alignment - 1)) != 0) {
        replace_by_copy(frame, input, i, "it is not aligned");
      }
    } else {
      continue;
    }
    const BufferPtr& buffer = bound(frame, inputs, i);
    const Memory memory{static_cast<std::byte*>(buffer->address()), buffer->bytes()};
    if (std::exchange(frame.memory[i], memory) != memory && planned.kind == Kind::Input) frame.inputs_apart = false;
  }
  if (!frame.inputs_apart && first_overwrite_ < plan_->launches.size()) separate_inputs(frame, inputs);
}

void Replay::separate_inputs(Frame& frame, std::span<const BufferPtr> inputs) const {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < plan_->buffers.size(); ++i) {
    if (plan_->buffers[i].kind == Kind::Input && frame.memory[i].bytes != 0) order.push_back(i);
  }
  const auto start_of = [&](std::size_t i) { return reinterpret_cast<std::uintptr_t>(frame.memory[i].address); };
  std::ranges::sort(order, {}, start_of);

  std::vector<std::size_t> shared;
  std::uintptr_t covered = 0;
  for (std::size_t at = 0; at < order.size(); ++at) {
    const std::size_t i = order[at];
    const std::uintptr_t end = start_of(i) + frame.memory[i].bytes;
    if (written_[i] && (start_of(i) < covered || (at + 1 < order.size() && start_of(order[at + 1]) < end))) {
      shared.push_back(i);
    }
    covered = std::max(covered, end);
  }
  std::ranges::sort(shared);
  for (const std::size_t i : shared) {
    replace_by_copy(frame, *bound(frame, inputs, i), i, "another input shares its memory");
    frame.memory[i].address = static_cast<std::byte*>(frame.made[i]->address());
  }
  frame.inputs_apart = true;
}

void Replay::launch_profiled(Frame& frame, std::size_t begin, std::size_t end, ProfiledCall& call) const {
  const auto estimate = [&](const ir::Node& count) {
    if (!count) return 0.0;
    const ir::Scalar value = ir::evaluate(count, call.bindings);
    return is_float(count.dtype()) ? value.real() : static_cast<double>(value.integer());
  };
  for (std::size_t step = begin; step < end; ++step) {
    if (frame.graph.blocks(step) <= 0) continue;
    const DeviceProgram& program = kernels_[plan_->launches[step].kernel].program;
    const double start = seconds_since_profile_began();
    const double seconds = frame.graph.time(step);
    call.launches.push_back({static_cast<int>(step), program.kernel().program.name, plan_->launches[step].ops,
                             frame.graph.blocks(step), program.kernel().program.threads, start, seconds,
                             estimate(program.kernel().operations), estimate(program.kernel().bytes), program.stats()});
  }
}

Watcher Replay::watcher_of(const Frame& frame, std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const {
  WatchedCall call{*device_, *plan_, bindings, inputs, numerics_};
  for (const Kernel& kernel : kernels_) call.programs.push_back(kernel.program);
  for (std::size_t i = 0; i < plan_->buffers.size(); ++i) {
    call.buffers.push_back(device_->create_buffer(frame.values[sizes_[i]].integer(), plan_->buffers[i].dtype,
                                                  {.external = frame.memory[i].address}));
  }
  return watch(std::move(call));
}

/// Returns the outcome of the call, if it has an error word.
OutcomePtr Replay::launch(Frame& frame, std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const {
  std::optional<Arena> arena;
  try {
    arena.emplace(device_->allocator(), frame.arena_bytes);
  } catch (const MemoryError&) {
    // The next call must not inherit regions that were too large.
    std::ranges::fill(frame.capacities, 0);
    frame.evaluated = false;
    throw;
  }
  std::optional<Timeline::ErrorWord> word;
  for (std::size_t i = 0; i < plan_->buffers.size(); ++i) {
    const PlannedBuffer& planned = plan_->buffers[i];
    if (planned.kind == Kind::Temporary) {
      frame.memory[i] = {arena->at(frame.offsets[planned.index]),
                         static_cast<std::size_t>(std::max<std::int64_t>(frame.values[sizes_[i]].integer(), 0) *
                                                  size_of(planned.dtype))};
    } else if (planned.kind == Kind::ErrorWord) {
      if (!word) word.emplace(device_->timeline());
      frame.memory[i] = {static_cast<std::byte*>(word->address()), sizeof(std::int32_t)};
    }
  }
  const std::size_t count = plan_->launches.size();
  for (std::size_t step = 0; step < count; ++step) {
    const std::vector<int>& slots = plan_->launches[step].buffers;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      frame.graph.set_address(step, slot, frame.memory[slots[slot]].address, frame.memory[slots[slot]].bytes);
    }
  }

  std::optional<ProfiledCall> profiled;
  if (is_profiling()) profiled = ProfiledCall{shared_from_this(), bindings, {}};
  const Watcher watcher = is_watching() ? watcher_of(frame, inputs, bindings) : nullptr;
  const auto queue = [&](std::size_t begin, std::size_t end) {
    profiled ? launch_profiled(frame, begin, end, *profiled) : frame.graph.replay(begin, end);
  };
  const auto run_steps = [&](std::size_t begin, std::size_t end) {
    if (!watcher) return queue(begin, end);
    for (std::size_t step = begin; step < end; ++step) watcher(step, [&] { queue(step, step + 1); });
  };
  // A bad index stops the call while the caller's inputs are still whole.
  const std::size_t pause = word && checks_first_ ? first_overwrite_ : 0;
  if (pause != 0) {
    run_steps(0, checks_end_);
    if (word->wait_and_read([&] { run_steps(checks_end_, pause); })) fail_index_out_of_range();
  }
  if (checks_first_ && first_overwrite_ < count && device_->backend().traits().queues)
    device_->timeline().check(device_->timeline().errors_of(nullptr, inputs));
  run_steps(pause, count);
  if (profiled) add_to_profile(*profiled);
  return word ? word->outcome() : nullptr;
}

std::vector<BufferPtr> Replay::run(std::span<const BufferPtr> inputs, const ir::Bindings& bindings) const {
  const StandardFloats floats;
  const auto frame = take_frame();
  bind_symbols(*frame, bindings);
  bind_buffers(*frame, inputs);
  const OutcomePtr outcome = launch(*frame, inputs, bindings);
  const auto errors = device_->timeline().errors_of(outcome, inputs);

  std::vector<BufferPtr> results;
  results.reserve(outputs_.size());
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const int planned = plan_->outputs[i];
    BufferPtr& result = results.emplace_back(bound(*frame, inputs, planned));
    if (plan_->buffers[planned].kind == Kind::Input && !written_[planned]) continue;
    const int source = outputs_[i].error_source;
    const bool follows_input = source >= 0 && source < std::ssize(inputs) && inputs[source];
    result->set_errors(source == kWholeCall ? errors : follows_input ? inputs[source]->errors() : nullptr);
    const std::int64_t size = frame->values[outputs_[i].size].integer();
    if (result->dtype() != outputs_[i].dtype || result->size() != size)
      result = create_view(result, 0, size, outputs_[i].dtype);
  }
  return results;
}

}  // namespace

ExecutablePtr make_replay(Compiled compiled, const ir::Node& outputs, Device& device, const Numerics& numerics) {
  return std::make_shared<Replay>(std::move(compiled), outputs, device, numerics);
}

}  // namespace pellucid
