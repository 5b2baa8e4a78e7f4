#include "backends/interp/backend.h"

#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "device/group_backend.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/host_allocator.h"
#include "pellucid/interp/interp.h"

namespace pellucid::interp {
namespace {

/// Has the room and the units of every target, so that only its verdicts refuse a program.
Target widest_target() {
  Target target = target_named("sm_90a");
  target.name = "the interpreter";
  target.processors = 1;
  target.local_bytes = std::int64_t{1} << 30;
  return target;
}

class Kernel final : public LoadedKernel {
 public:
  Kernel(AdmittedKernel admitted, const Target& target, Mode mode)
      : admitted_(std::move(admitted)), target_(&target), mode_(mode) {}

  void launch(const KernelCall& call) const override {
    std::vector<Memory> buffers;
    for (std::size_t i = 0; i < call.buffers.size(); ++i) {
      buffers.push_back({.bytes = {static_cast<std::byte*>(call.buffers[i]), call.bytes[i]}});
    }
    ir::Program program = admitted_.program();
    program.blocks = ir::constant(DType::Index, ir::Scalar{call.blocks});
    const StandardFloats floats;
    run_program(program, *target_, buffers, admitted_.bindings(call.scalars),
                {.mode = mode_, .threads = thread_count()});
  }

 private:
  AdmittedKernel admitted_;
  const Target* target_;
  Mode mode_;
};

class Module final : public LoadedModule {
 public:
  Module(const Target& target, Mode mode) : target_(&target), mode_(mode) {}

  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    return std::make_unique<Kernel>(admitted, *target_, mode_);
  }

 private:
  const Target* target_;
  Mode mode_;
};

class Interpreter final : public Backend, private Renderer {
 public:
  Interpreter(Target target, Mode mode, BackendTraits traits)
      : target_(std::move(target)), mode_(mode), traits_(std::move(traits)) {}

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return allocator_; }
  std::vector<Renderer*> renderers() override { return {this}; }
  std::unique_ptr<LoadedModule> load(const Binary& /*binary*/) override {
    return std::make_unique<Module>(target_, mode_);
  }
  void synchronize() override {}

  [[nodiscard]] Verdict matrix_verdict(const MatrixConfig& config, const Target& /*target*/) const override {
    Verdict verdict{.status = Verdict::Status::Unavailable, .capability = describe(config)};
    const auto evaluated = [&](Mode mode) {
      return evaluates_matrix(mode, config.a, config.b, config.c, config.scope == MatrixScope::Thread);
    };
    if (config.saturate || config.result != config.c || std::min({config.m, config.n, config.k}) <= 0 ||
        !evaluated(Mode::Bounded)) {
      verdict.reason = "the IR has no such instruction";
    } else if (!evaluated(mode_)) {
      verdict.kind = Verdict::Kind::Policy;
      verdict.reason = "its order of addition is left to the hardware, so there is no one right answer";
      verdict.remedy = "Use the bounded interpreter, such as INTERP:sm_90a.";
    } else {
      verdict.status = Verdict::Status::Available;
      verdict.reason = "the interpreter evaluates it at any shape";
    }
    return verdict;
  }

  void evaluate(const AdmittedGraph& graph, std::span<const BufferPtr> inputs, std::span<const BufferPtr> outputs,
                const ir::Bindings& bindings) override {
    std::vector<Memory> memory(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) memory[i].bytes = {static_cast<std::byte*>(inputs[i]->address()), inputs[i]->bytes()};
    }
    const StandardFloats floats;
    const std::vector<Array> results = run_tensor(graph.outputs(), memory, bindings, {.threads = thread_count()});
    for (std::size_t i = 0; i < outputs.size(); ++i)
      outputs[i]->copy_in(results.at(i).bytes.data(), results[i].bytes.size());
  }

 private:
  [[nodiscard]] std::string name() const override { return mode_ == Mode::Strict ? "strict" : "bounded"; }
  [[nodiscard]] Target target() const override { return target_; }

  Target target_;
  Mode mode_;
  BackendTraits traits_;
  HostAllocator allocator_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(std::string_view target) {
  if (is_ordinal(target)) {
    return std::make_unique<Interpreter>(
        widest_target(), Mode::Strict,
        BackendTraits{
            .description = "the interpreter, on the tensor stage", .host_memory = true, .evaluates_graphs = true});
  }
  const Target named = target_named(target);
  const Mode mode = std::ranges::all_of(named.matrix, &MatrixRow::fixed_order) ? Mode::Strict : Mode::Bounded;
  return std::make_unique<Interpreter>(
      named, mode,
      BackendTraits{.description = "the interpreter, on programs for " + named.name,
                    .host_memory = true,
                    .alignment = named.vector_arithmetic ? 1 : static_cast<std::size_t>(named.vector_bytes)});
}

}  // namespace pellucid::interp
