#pragma once

#include <memory>
#include <optional>

#include "pellucid/compile/compile.h"
#include "pellucid/device/device.h"
#include "pellucid/ir/scalar.h"

/// The one check that everything passes before it runs. A back end is only ever handed the two types below, and only
/// admit() makes them.
namespace pellucid {

/// Works out from the IR what it needs, and returns the first verdict that does not permit. It does not throw.
std::optional<Verdict> first_refusal(const ir::Program& kernel, const Device& device);
/// The same for a tensor-stage graph that the device is to evaluate as it is.
std::optional<Verdict> first_refusal(const ir::Node& graph, const Device& device);

class AdmittedKernel {
 public:
  [[nodiscard]] const CompiledKernel& kernel() const { return *kernel_; }
  [[nodiscard]] const ir::Program& program() const { return kernel_->program; }
  /// The program's scalars, and after them the symbols that only its sizes and views depend on.
  [[nodiscard]] const ir::Nodes& symbols() const { return symbols_; }
  /// Names the bits of each of symbols().
  [[nodiscard]] ir::Bindings bindings(std::span<const std::int64_t> scalars) const;
  [[nodiscard]] Device& device() const { return *device_; }

 private:
  friend AdmittedKernel admit(std::shared_ptr<const CompiledKernel> kernel, Device& device);
  AdmittedKernel(std::shared_ptr<const CompiledKernel> kernel, Device& device);

  std::shared_ptr<const CompiledKernel> kernel_;
  ir::Nodes symbols_;
  Device* device_;
};

class AdmittedGraph {
 public:
  [[nodiscard]] const ir::Node& outputs() const { return outputs_; }

 private:
  friend AdmittedGraph admit(const ir::Node& graph, Device& device);
  explicit AdmittedGraph(ir::Node outputs) : outputs_(std::move(outputs)) {}

  ir::Node outputs_;
};

/// Both throw DeviceError with the refusal_message() of the first refusal.
AdmittedKernel admit(std::shared_ptr<const CompiledKernel> kernel, Device& device);
AdmittedGraph admit(const ir::Node& graph, Device& device);

}  // namespace pellucid
