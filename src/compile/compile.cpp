#include "pellucid/compile/compile.h"

#include <fmt/core.h>

#include <algorithm>

#include "compile/buffers.h"
#include "compile/estimates.h"
#include "compile/requirements.h"
#include "lower/lower.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/threads.h"
#include "pellucid/ir/build.h"
#include "pellucid/spec/stages.h"
#include "render/render.h"
#include "schedule/carried_sums.h"
#include "schedule/order.h"
#include "schedule/prepare.h"
#include "schedule/recognize.h"
#include "schedule/schedule.h"
#include "tile/custom.h"
#include "tile/tile.h"

namespace pellucid {
namespace {

using namespace ir;

Decision index_width(const Program& program) {
  const bool wide = std::ranges::any_of(
      program.instructions, [](const Node& node) { return node.is(Op::Index) && node[1].dtype() == DType::Int64; });
  return {.site = "index_width",
          .op = "addresses",
          .chose = wide ? "int64" : "int32",
          .instead_of = wide ? "int32" : "int64",
          .because =
              wide ? "the target gains nothing from 32 bits, or an offset may not fit in them" : "every offset fits"};
}

void note(const CompileOptions& options, std::string_view pass, const Spec& spec, const Node& root) {
  check_interrupt();
  if (options.after_pass) options.after_pass(pass, root);
  type_verify(spec, root, pass);
}

CompiledKernel compile_kernel(const schedule::Step& step, const Target& target, const CompileOptions& options) {
  const std::string key = fmt::format("{:016x}", tuple({step.kernel, tuple(step.slots)}).hash());
  const tile::Planner planner(options.plans.contains(key) ? options.plans.at(key) : "");
  const bool custom = step.kernel.is(Op::Custom);
  note(options, "schedule", custom ? tensor_spec() : kernel_spec(), step.kernel);
  const tile::Tiled tiled = custom ? tile::fit_custom(kernel_of(step.kernel), target)
                                   : tile::tile(step.kernel, static_cast<int>(step.slots.size()), target, planner);
  note(options, "tile", custom ? full_spec() : tile_spec(), tiled.grid);
  Nodes buffers = step.slots;
  buffers.insert(buffers.end(), tiled.workspaces.begin(), tiled.workspaces.end());
  CompiledKernel kernel{.kernel = step.kernel,
                        .tile = tiled.grid,
                        .program = lower::lower(tiled.grid, buffers, target, options.after_pass)};
  verify_program(kernel.program, "lower");
  kernel.source = render::render(kernel.program, target);

  kernel.key = key;
  kernel.slots = static_cast<int>(step.slots.size());
  kernel.plan = describe(tiled.plan);
  kernel.operations = count_operations(step.kernel);
  kernel.bytes = count_bytes(step.kernel);
  kernel.decisions = step.decisions;
  kernel.decisions.insert(kernel.decisions.end(), tiled.decisions.begin(), tiled.decisions.end());
  kernel.decisions.push_back(index_width(kernel.program));
  for (Decision& decision : kernel.decisions) decision.kernel = kernel.program.name;
  return kernel;
}

std::vector<CompiledKernel> compile_kernels(const std::vector<const schedule::Step*>& steps, const Target& target,
                                            const CompileOptions& options) {
  std::vector<CompiledKernel> kernels(steps.size());
  const auto compile_one = [&](std::size_t i) { kernels[i] = compile_kernel(*steps[i], target, options); };
  if (options.threads > 1 && steps.size() > 1 && !options.after_pass) {
    run_in_parallel(steps.size(), options.threads, compile_one);
  } else {
    for (std::size_t i = 0; i < steps.size(); ++i) compile_one(i);
  }
  return kernels;
}

/// Also inside a tensor that preparing made up, so that `verify` finds the results of earlier launches in it.
void express_in_given_graph(std::vector<Launch>& launches, const NodeMap<Node>& origin) {
  Nodes held;
  for (const Launch& launch : launches) {
    std::ranges::copy_if(launch.tensors, std::back_inserter(held), [](const Node& tensor) { return bool{tensor}; });
    held.insert(held.end(), launch.fused.begin(), launch.fused.end());
  }
  const Node given = substitute(tuple(std::move(held)), origin);
  std::size_t next = 0;
  for (Launch& launch : launches) {
    for (Node& tensor : launch.tensors) tensor = tensor ? given[next++] : tensor;
    for (Node& tensor : launch.fused) tensor = given[next++];
  }
}

}  // namespace

Compiled compile(const Node& outputs, const Target& target, const CompileOptions& options) {
  Target allowed = target;
  allowed.numerics = options.numerics;
  type_verify(tensor_spec(), outputs);
  const schedule::Arranged arranged =
      schedule::carry_sums(schedule::arrange(schedule::recognize(outputs), allowed), allowed);
  const schedule::Prepared prepared = schedule::prepare(arranged.outputs, allowed);
  note(options, "prepare", tensor_spec(), prepared.outputs);
  const schedule::Schedule schedule =
      schedule::order(schedule::schedule(prepared, options.donated), prepared.outputs, target);

  Compiled compiled{.symbols = find_all(outputs, Op::Symbol),
                    .requirements = requirements_of(outputs),
                    .decisions = arranged.decisions};
  compiled.decisions.insert(compiled.decisions.end(), prepared.decisions.begin(), prepared.decisions.end());
  NodeMap<int> numbers;
  std::vector<const schedule::Step*> distinct;
  for (const schedule::Step& step : schedule.steps) {
    const auto [known, fresh] =
        numbers.try_emplace(tuple({step.kernel, tuple(step.slots)}), static_cast<int>(distinct.size()));
    if (fresh) distinct.push_back(&step);
    compiled.launches.push_back({.kernel = known->second,
                                 .written = step.written,
                                 .tensors = step.tensors,
                                 .fused = step.fused,
                                 .ops = step.ops});
  }
  compiled.kernels = compile_kernels(distinct, allowed, options);
  express_in_given_graph(compiled.launches, prepared.origin);
  for (Launch& launch : compiled.launches) {
    for (Node& tensor : launch.fused) tensor = arranged.origin.contains(tensor) ? arranged.origin.at(tensor) : tensor;
  }
  assign_buffers(schedule, prepared.outputs, compiled);
  return compiled;
}

std::vector<std::string> plans_of(const CompiledKernel& kernel, const Target& target) {
  tile::Plans offered;
  if (kernel.kernel.is(Op::Kernel)) tile::tile(kernel.kernel, kernel.slots, target, tile::Planner({}, &offered));
  std::vector<std::string> plans;
  for (const tile::Plan& plan : offered) plans.push_back(describe(plan));
  return plans.empty() ? std::vector{kernel.plan} : plans;
}

CompiledKernel with_plan(const CompiledKernel& kernel, const Target& target, const std::string& plan) {
  const Nodes& buffers = kernel.program.buffers;
  return compile_kernel({.kernel = kernel.kernel, .slots = {buffers.begin(), buffers.begin() + kernel.slots}}, target,
                        {.plans = {{kernel.key, plan}}});
}

}  // namespace pellucid
