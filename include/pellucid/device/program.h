#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pellucid/device/backend.h"

namespace pellucid {

struct LaunchOptions {
  std::optional<std::int64_t> blocks;  ///< The global size. By default the program's own, for these scalars.
  std::optional<int> threads;          ///< The local size. It is compiled in, so any other is refused.
  bool wait = false;
  std::optional<double> timeout_seconds;  ///< Of the wait.
};

/// A handle of a kernel that passed the gate and is loaded. Copies are independent, and the last frees the kernel.
class DeviceProgram {
 public:
  /// Queues a launch. Returns the device's time in seconds if it waited. Throws ValueError, before anything is
  /// written, if the buffers or scalars are not those that the program takes.
  std::optional<double> operator()(std::span<const BufferPtr> buffers, const ir::Bindings& scalars = {},
                                   const LaunchOptions& options = {}) const;

  /// With its plan and its estimates of operations and bytes.
  [[nodiscard]] const CompiledKernel& kernel() const { return admitted().kernel(); }
  [[nodiscard]] const AdmittedKernel& admitted() const;
  [[nodiscard]] const LoadedKernel& loaded() const;
  [[nodiscard]] void* native_handle() const { return loaded().native_handle(); }
  [[nodiscard]] const KernelStats& stats() const;

 private:
  struct State;
  friend std::vector<DeviceProgram> compile_programs(std::span<const AdmittedKernel> kernels);
  explicit DeviceProgram(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Loads kernels that were admitted to one device. Those that neither the memory nor the disk has cached are
/// compiled in parallel.
std::vector<DeviceProgram> compile_programs(std::span<const AdmittedKernel> kernels);
inline DeviceProgram compile_program(const AdmittedKernel& kernel) { return compile_programs({&kernel, 1}).front(); }

struct PipelineStats {
  std::string device;
  std::string kernel;
  std::int64_t claimed_shared_bytes = 0;  ///< What the program asks for.
  KernelStats reported;
};

/// The kernels that this process loaded last, at most 4096 of them, oldest first.
std::vector<PipelineStats> pipeline_stats();

}  // namespace pellucid
