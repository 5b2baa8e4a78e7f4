#include "pellucid/device/backend.h"

#include <chrono>

#include "base/fail.h"

namespace pellucid {
namespace {

bool matches(const MatrixRow& row, const MatrixConfig& config) {
  // The default scope of a question stands for any threads that multiply together.
  const bool together = config.scope == MatrixScope::Group && row.scope == MatrixScope::Subgroup;
  if ((row.scope != config.scope && !together) || config.saturate || config.m <= 0 || config.n <= 0 || config.k <= 0)
    return false;
  if (config.c != row.accumulator || config.result != row.accumulator) return false;
  // Multiply-adds on a thread's registers come in any shape, and their operands are converted first.
  if (row.scope == MatrixScope::Thread) return resolve_matrix({&row, 1}, config.a, config.b, config.c) != nullptr;
  return config.a == row.operand && config.b == row.b_operand() && config.m == row.m && config.k == row.k &&
         config.n % row.n == 0 && config.n <= row.max_n;
}

}  // namespace

Verdict Renderer::probe() const {
  return {.status = Verdict::Status::Available, .capability = name(), .reason = "it needs no toolchain"};
}

Verdict Backend::feature_verdict(std::string_view feature) const {
  return {.status = Verdict::Status::Available,
          .capability = std::string(feature),
          .reason = dtype_named(feature) ? "the renderer has every element type of the IR"
                                         : "the renderer keeps to what the ops of the IR mean"};
}

Verdict Backend::matrix_verdict(const MatrixConfig& config, const Target& target) const {
  Verdict verdict{.status = Verdict::Status::Unavailable,
                  .capability = describe(config),
                  .kind = Verdict::Kind::DeviceOptional,
                  .reason = "the table of " + target.name + " has no such instruction",
                  .evidence = Verdict::Evidence::Quoted,
                  .remedy = "Compile for the device's own target, which picks an instruction that it has."};
  for (const MatrixRow& row : target.matrix) {
    if (!matches(row, config)) continue;
    verdict.status = Verdict::Status::Available;
    verdict.reason = fmt::format("{} has it as {}", target.name, row.name);
    verdict.remedy.clear();
    break;
  }
  return verdict;
}

double Backend::time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds) {
  synchronize();
  const auto start = std::chrono::steady_clock::now();
  queue_work();
  synchronize();
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (timeout_seconds && seconds > *timeout_seconds) {
    fail<DeviceError>("the launch took {:.3g} s, past its timeout of {:.3g} s", seconds, *timeout_seconds);
  }
  return seconds;
}

std::unique_ptr<NativeGraph> Backend::record(std::span<const NativeGraph::Node> /*nodes*/) {
  fail<DeviceError>("{} does not record graphs", traits().description);
}

void Backend::evaluate(const AdmittedGraph& /*graph*/, std::span<const BufferPtr> /*inputs*/,
                       std::span<const BufferPtr> /*outputs*/, const ir::Bindings& /*bindings*/) {
  fail<DeviceError>("{} runs compiled kernels only", traits().description);
}

}  // namespace pellucid
