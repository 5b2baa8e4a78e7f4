#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "pellucid/ir/text.h"
#include "pellucid/runtime/explain.h"
#include "render/spirv.h"

namespace pellucid {
namespace {

/// Whether the program multiplies matrices with the named row. Nothing if no target has such a row.
std::optional<bool> uses_row(const ir::Program& program, std::string_view name) {
  for (const std::string& target : target_names()) {
    for (const MatrixRow& row : target_named(target).matrix) {
      if (row.name != name) continue;
      return std::ranges::any_of(program.instructions, [&](const ir::Node& node) {
        if (row.scope == MatrixScope::Thread) return node.is(ir::Op::Fma);
        return (node.is(ir::Op::MmaIssue) || node.is(ir::Op::FragmentMma)) &&
               node.as<ir::MmaInfo>().instruction == name;
      });
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<StageText> stages_of(const CompiledKernel& kernel) {
  std::vector<StageText> stages;
  if (kernel.kernel) stages.push_back({"kernel", ir::to_text(kernel.kernel)});
  if (kernel.tile) stages.push_back({"tile", ir::to_text(kernel.tile)});
  stages.push_back({"program", ir::to_text(kernel.program)});
  stages.push_back(
      {"source", render::spirv::is_module(kernel.source) ? render::spirv::listing_of(kernel.source) : kernel.source});
  return stages;
}

std::vector<std::string> contradictions(const CompiledKernel& kernel, const ProfiledLaunch& launch) {
  std::vector<std::string> found;
  const KernelStats& stats = launch.stats;
  if (stats.shared_bytes && *stats.shared_bytes != kernel.program.local_bytes) {
    found.push_back(fmt::format("it claims {} bytes of shared memory, and the driver reports {}",
                                kernel.program.local_bytes, *stats.shared_bytes));
  }
  if (stats.max_threads && *stats.max_threads < launch.threads) {
    found.push_back(fmt::format("it has {} threads, and the driver allows it {}", launch.threads, *stats.max_threads));
  }
  if (!stats.warnings.empty()) found.push_back("the toolchain did not do as it was asked: " + stats.warnings);

  for (const Decision& decision : kernel.decisions) {
    if (decision.site == "matrix" && !uses_row(kernel.program, decision.chose).value_or(true)) {
      found.push_back(fmt::format("it claims the matrix instruction {}, and its program has none", decision.chose));
    }
  }
  return found;
}

std::vector<std::string> contradictions(const Compiled& plan, const ProfiledCall& call) {
  std::vector<std::string> found;
  for (const Decision& decision : plan.decisions) {
    std::int64_t parts = 0;
    std::from_chars(decision.chose.data(), decision.chose.data() + decision.chose.size(), parts);
    if (decision.site != "split" || parts <= 1) continue;
    const auto spreads_parts = [&](const ProfiledLaunch& timed) {
      const Launch& launch = plan.launches[timed.launch];
      return timed.blocks > 1 && std::ranges::any_of(launch.written, [&](int slot) {
               return ir::evaluate(plan.buffers[launch.buffers[slot]].elements, call.bindings).integer() % parts == 0;
             });
    };
    if (std::ranges::any_of(call.launches, spreads_parts)) continue;
    found.push_back(
        fmt::format("the {} claims {}, and no launch spread them over blocks", decision.op, decision.chose));
  }
  return found;
}

}  // namespace pellucid
