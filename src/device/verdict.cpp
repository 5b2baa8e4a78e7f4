#include "pellucid/device/verdict.h"

#include <fmt/core.h>

#include <array>

namespace pellucid {

std::string_view name_of(Verdict::Status status) {
  return std::array{"available", "unavailable", "unknown"}.at(static_cast<std::size_t>(status));
}

std::string_view name_of(Verdict::Kind kind) {
  return std::array{"structural", "device_optional", "host_toolchain", "toolchain_semantics", "policy", "flag_legality"}
      .at(static_cast<std::size_t>(kind));
}

std::string_view name_of(Verdict::Evidence evidence) {
  return std::array{"measured", "quoted", "by_construction"}.at(static_cast<std::size_t>(evidence));
}

std::string refusal_message(const Verdict& verdict, std::string_view device, std::string_view kernel) {
  return fmt::format("{} cannot run {}: it needs {}, which is {} ({}, {}): {}.{}{}", device,
                     kernel.empty() ? "the graph" : fmt::format("kernel {}", kernel), verdict.capability,
                     name_of(verdict.status), name_of(verdict.kind), name_of(verdict.evidence), verdict.reason,
                     verdict.remedy.empty() ? "" : " ", verdict.remedy);
}

std::vector<std::string> feature_names() {
  return {"float64", "int64", "float16", "bfloat16", "atomics", "subnormals"};
}

std::string describe(const MatrixConfig& config) {
  return fmt::format("the {}{}x{}x{} matrix instruction, {} x {} + {} -> {}, for a {}",
                     config.saturate ? "saturating " : "", config.m, config.n, config.k, name_of(config.a),
                     name_of(config.b), name_of(config.c), name_of(config.result),
                     std::array{"thread", "group", "subgroup"}.at(static_cast<std::size_t>(config.scope)));
}

}  // namespace pellucid
