#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/device/gate.h"
#include "pellucid/ir/scalar.h"

/// What a back end implements. examples/custom_backend.cpp is a whole one.
namespace pellucid {

/// What a toolchain made of one or more kernels.
struct Binary {
  std::string code;
  std::string report;  ///< What the toolchain said about them. It is cached along with the code.
};

/// What the toolchain or the driver reports of a kernel. A figure that neither reports is empty.
struct KernelStats {
  std::optional<std::int64_t> registers;
  std::optional<std::int64_t> spill_bytes;
  std::optional<std::int64_t> stack_bytes;
  std::optional<std::int64_t> shared_bytes;
  std::optional<std::int64_t> max_threads;
  std::string warnings;
};

/// A target to generate code for, paired with the toolchain that compiles it. Any thread may call it.
class Renderer {
 public:
  virtual ~Renderer() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual Target target() const = 0;
  /// Whether the toolchain works here.
  [[nodiscard]] virtual Verdict probe() const;

  /// All that a binary depends on but its source: instruction set, compiler, version and flags. Empty if there is no
  /// toolchain, since the back end loads programs as they are.
  [[nodiscard]] virtual std::string identity() const { return {}; }
  /// How many kernels one run of the toolchain may take.
  [[nodiscard]] virtual std::size_t batch_limit() const { return 1; }
  /// Compiles the joined sources of a batch. Throws DeviceError.
  [[nodiscard]] virtual Binary compile(const std::string& /*source*/) const { return {}; }
  [[nodiscard]] virtual KernelStats stats(std::string_view /*report*/, std::string_view /*entry*/) const { return {}; }
};

/// The arguments of one launch.
struct KernelCall {
  std::vector<void*> buffers;         ///< Addresses, by slot.
  std::vector<std::size_t> bytes;     ///< How much memory lies behind each.
  std::vector<std::int64_t> scalars;  ///< The bits of each of AdmittedKernel::symbols().
  std::int64_t blocks = 0;            ///< Never 0 when it reaches a back end.
};

/// A kernel on the device. Dropping it must leave queued launches to finish.
class LoadedKernel {
 public:
  virtual ~LoadedKernel() = default;

  /// Queues one launch. Any thread may call it, and `call` may be changed as soon as it returns.
  virtual void launch(const KernelCall& call) const = 0;
  [[nodiscard]] virtual void* native_handle() const { return nullptr; }
  /// Adds what the driver knows to what the toolchain said.
  virtual void add_stats(KernelStats& /*stats*/) const {}
};

/// A binary on the device. It outlives its kernels.
class LoadedModule {
 public:
  virtual ~LoadedModule() = default;
  [[nodiscard]] virtual std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const = 0;
};

/// Launches that the driver has recorded, in an order in which they can run. One thread uses it at a time.
class NativeGraph {
 public:
  struct Node {
    const LoadedKernel* kernel = nullptr;
    const KernelCall* call = nullptr;
    std::vector<std::size_t> waits;  ///< It may start as soon as these earlier nodes have ended.
  };

  virtual ~NativeGraph() = default;
  /// Changes the arguments of one node, for later launches only.
  virtual void update(std::size_t node, const KernelCall& call) = 0;
  virtual void launch() = 0;
};

struct BackendTraits {
  std::string description;        ///< The hardware, in words.
  std::string renderer_switch;    ///< The environment variable that picks a renderer by name, if any.
  bool host_memory = false;       ///< Addresses are the host's own.
  bool queues = false;            ///< Work may still run when the call that queued it returns. It runs in order.
  bool graphs = false;            ///< record() is implemented.
  bool evaluates_graphs = false;  ///< evaluate() is implemented, and is used in place of compiled kernels.
  std::size_t alignment = 1;      ///< Of every buffer that a kernel is passed.
  int siblings = 1;               ///< How many numbered devices the back end has, this one included.
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const BackendTraits& traits() const = 0;
  /// It must honour BufferSpec::host with a host_pointer(), since that is where error words lie.
  virtual Allocator& allocator() = 0;
  /// Best first. They live as long as the back end.
  virtual std::vector<Renderer*> renderers() = 0;
  virtual std::unique_ptr<LoadedModule> load(const Binary& binary) = 0;
  virtual void synchronize() = 0;

  /// By default the element types of the IR, and nothing else.
  [[nodiscard]] virtual Verdict feature_verdict(std::string_view feature) const;
  /// By default the rows of the target.
  [[nodiscard]] virtual Verdict matrix_verdict(const MatrixConfig& config, const Target& target) const;

  /// Runs before the first launch of a kernel, such as to reserve what it needs.
  virtual void prepare(const AdmittedKernel& /*admitted*/, const LoadedKernel& /*kernel*/) {}
  virtual void invalidate_caches() {}
  [[nodiscard]] virtual void* native_stream() const { return nullptr; }

  /// The seconds that the device spends on what `queue_work` queues. Throws DeviceError if that is over the timeout.
  /// By default, the host's time between two synchronizations.
  virtual double time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds);

  virtual std::unique_ptr<NativeGraph> record(std::span<const NativeGraph::Node> nodes);

  /// Evaluates a tensor-stage graph into `outputs`, and waits.
  virtual void evaluate(const AdmittedGraph& graph, std::span<const BufferPtr> inputs,
                        std::span<const BufferPtr> outputs, const ir::Bindings& bindings);
};

}  // namespace pellucid
