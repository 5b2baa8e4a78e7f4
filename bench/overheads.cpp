// The fixed costs of the runtime: publishing a decision, and replaying kernels that do almost nothing.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "pellucid/base/decisions.h"
#include "pellucid/compile/compile.h"
#include "pellucid/device/graph.h"
#include "pellucid/ir/build.h"
#include "pellucid/runtime/executable.h"

namespace {

using namespace pellucid;

/// The median over batches of the time of one unit, where each call does `units` of them.
template <class Work>
void report(const char* name, Device& on, int calls, int units, const Work& work) {
  std::vector<double> times;
  for (int batch = 0; batch < 31; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) work();
    on.synchronize();
    times.push_back(std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  std::printf("%-52s%10.1f ns\n", name, times[times.size() / 2] / calls / units);
}

}  // namespace

int main() {
  Device& on = default_device();
  std::printf("%s: %s\n", on.name().c_str(), on.backend().traits().description.c_str());

  const Decision decision{"matrix",
                          "float32 x float32 in float32",
                          "fma",
                          "wgmma",
                          "it is the target's best instruction for these types",
                          1,
                          2,
                          "contraction_0123456789"};
  report("publish a decision, nobody listening", on, 100000, 1, [&] { publish(decision); });
  record_decisions();
  report("publish a decision, recording", on, 100000, 1, [&] { publish(decision); });
  stop_recording_decisions();

  const ir::Node graph = ir::tuple({ir::param(0, DType::Float32, {ir::symbol("n", 0, 1 << 24)}) + 1.0});
  const ExecutablePtr executable = make_executable(graph, on);
  const std::vector<BufferPtr> inputs = {on.create_buffer(1, DType::Float32)};
  const ir::Bindings bindings = {{"n", {1}}};
  report("run an executable of one kernel", on, 1000, 1, [&] { std::ignore = executable->run(inputs, bindings); });

  // Each block finds nothing to do, which leaves the cost of handing it out.
  constexpr int kSteps = 100;
  const auto kernel = std::make_shared<CompiledKernel>(executable->compiled()->kernels.front());
  const DeviceProgram program = compile_program(admit(kernel, on));
  LaunchGraph steps(on);
  for (int step = 0; step < kSteps; ++step) {
    steps.add_kernel(program);
    for (std::size_t slot = 0; slot < kernel->program.buffers.size(); ++slot) steps.set_buffer(step, slot, inputs[0]);
  }
  for (const int blocks : {1, on.target().processors}) {
    for (int step = 0; step < kSteps; ++step) steps.set_blocks(step, blocks);
    report(blocks == 1 ? "replay a kernel of one block" : "replay a kernel of a block for each processor", on, 20,
           kSteps, [&] { steps.replay(); });
  }
}
