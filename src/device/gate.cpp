#include "pellucid/device/gate.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/device/backend.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid {
namespace {

using Refusal = std::optional<Verdict>;

Refusal unless_permitted(Verdict verdict) { return verdict.permits() ? Refusal() : std::move(verdict); }

Refusal refuse_types(const ir::Nodes& nodes, const Device& device) {
  for (const DType type : {DType::Float64, DType::Int64, DType::Float16, DType::BFloat16}) {
    const auto needs = [&](const ir::Node& node) {
      return (node.dtype() == DType::UInt64 && !node.is(ir::Op::Local) ? DType::Int64 : node.dtype()) == type;
    };
    if (!std::ranges::any_of(nodes, needs)) continue;
    if (Refusal refusal = unless_permitted(device.feature_verdict(name_of(type)))) return refusal;
  }
  return std::nullopt;
}

Refusal refuse_limits(const ir::Program& kernel, const Target& target) {
  struct Limit {
    std::string_view what;
    std::int64_t required;
    std::int64_t available;
  };
  std::size_t view_rank = 0;
  for (const ir::Node& view : kernel.views) view_rank = std::max(view_rank, view[2].size());

  for (const Limit& limit : {Limit{"bytes of shared memory", kernel.local_bytes, target.local_bytes},
                             {"threads in a group", kernel.threads, target.max_threads},
                             {"buffers", target.max_buffers > 0 ? std::ssize(kernel.buffers) : 0, target.max_buffers},
                             {"blocks in a cluster", kernel.cluster, target.max_cluster},
                             {"axes in a background copy", std::int64_t(view_rank), target.copy_engine.max_rank}}) {
    if (limit.required <= limit.available) continue;
    return Verdict{.status = Verdict::Status::Unavailable,
                   .capability = fmt::format("{} {}", limit.required, limit.what),
                   .kind = Verdict::Kind::DeviceOptional,
                   .reason = fmt::format("{} allows {}", target.name, limit.available),
                   .evidence = Verdict::Evidence::Quoted,
                   .remedy = "Compile for the device's own target, or choose a smaller plan."};
  }
  return std::nullopt;
}

Refusal refuse_matrices(const ir::Program& kernel, const Device& device) {
  std::vector<MatrixConfig> seen;
  for (const ir::Node& node : kernel.instructions) {
    if (!node.is(ir::Op::MmaIssue) && !node.is(ir::Op::FragmentMma)) continue;
    const auto& info = node.as<ir::MmaInfo>();
    const auto stored = [&](std::size_t source) { return node[source].dtype(); };
    const MatrixScope scope = node.is(ir::Op::MmaIssue) ? MatrixScope::Group : MatrixScope::Subgroup;
    const MatrixConfig config{info.m, info.n, info.k, stored(1), stored(2), stored(0), stored(0), false, scope};
    if (std::ranges::find(seen, config) != seen.end()) continue;
    seen.push_back(config);
    if (Refusal refusal = unless_permitted(device.matrix_verdict(config))) return refusal;
  }
  return std::nullopt;
}

/// What cannot be found out is not permitted.
template <class Probe>
Refusal without_throwing(const Probe& probe) {
  try {
    return probe();
  } catch (const std::exception& error) {
    return Verdict{.capability = "a device that answers probes",
                   .kind = Verdict::Kind::HostToolchain,
                   .reason = error.what(),
                   .evidence = Verdict::Evidence::Measured};
  }
}

}  // namespace

Refusal first_refusal(const ir::Program& kernel, const Device& device) {
  return without_throwing([&] {
    Refusal refusal = refuse_types(kernel.instructions, device);
    if (!refusal) refusal = refuse_limits(kernel, device.target());
    return refusal ? refusal : refuse_matrices(kernel, device);
  });
}

Refusal first_refusal(const ir::Node& graph, const Device& device) {
  return without_throwing([&]() -> Refusal {
    if (device.backend().traits().evaluates_graphs) return refuse_types(ir::toposort(graph), device);
    return Verdict{.status = Verdict::Status::Unavailable,
                   .capability = "an evaluator of the tensor stage",
                   .reason = "the device runs compiled kernels only",
                   .remedy = "Compile the graph, or use INTERP."};
  });
}

AdmittedKernel::AdmittedKernel(std::shared_ptr<const CompiledKernel> kernel, Device& device)
    : kernel_(std::move(kernel)), symbols_(program().scalars), device_(&device) {
  const ir::Node described = ir::tuple({program().blocks, ir::tuple(program().buffers), ir::tuple(program().views)});
  for (const ir::Node& symbol : ir::find_all(described, ir::Op::Symbol)) {
    if (std::ranges::find(symbols_, symbol) == symbols_.end()) symbols_.push_back(symbol);
  }
}

ir::Bindings AdmittedKernel::bindings(std::span<const std::int64_t> scalars) const {
  ir::Bindings named;
  for (std::size_t i = 0; i < scalars.size(); ++i) named[symbols_.at(i).as<ir::SymbolInfo>().name] = {scalars[i]};
  return named;
}

AdmittedKernel admit(std::shared_ptr<const CompiledKernel> kernel, Device& device) {
  if (!kernel || !kernel->program.blocks) fail<ValueError>("admit: the kernel has no program");
  if (const Refusal refusal = first_refusal(kernel->program, device)) {
    throw DeviceError(refusal_message(*refusal, device.name(), kernel->program.name));
  }
  return {std::move(kernel), device};
}

AdmittedGraph admit(const ir::Node& graph, Device& device) {
  if (const Refusal refusal = first_refusal(graph, device))
    throw DeviceError(refusal_message(*refusal, device.name(), {}));
  return AdmittedGraph(graph);
}

}  // namespace pellucid
