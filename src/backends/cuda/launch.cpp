#include "backends/cuda/launch.h"

#include <algorithm>

#include "base/fail.h"
#include "base/join.h"
#include "device/formulas.h"
#include "ir/windows.h"
#include "render/render.h"
#include "symbolic/coordinates.h"

namespace pellucid::cuda {
namespace {

constexpr std::size_t kMaxViewRank = 5;
constexpr std::uint64_t kStrideAlignment = 16;

/// A View with its sizes as places among formulas, innermost axis first, as the driver wants them.
struct ViewPlan {
  std::size_t slot = 0;
  std::uint64_t element_bytes = 0;
  std::uint32_t offset = 0;
  std::vector<std::uint32_t> extents;
  std::vector<std::uint32_t> strides;
  ir::ViewInfo info;
  std::optional<ir::WindowSweeps> sweeps;
  void* when_empty = nullptr;
};

/// The values that a launch's parameter pointers point to.
struct Arguments {
  std::vector<TensorMap> maps;
  std::vector<void*> pointers;
  Formulas::Values values;
};

int map_type(std::uint64_t bytes) {
  return bytes == 1 ? kMapUInt8 : bytes == 2 ? kMapUInt16 : bytes == 4 ? kMapUInt32 : kMapUInt64;
}

int map_swizzle(int bytes) {
  switch (bytes) {
    case 0: return kSwizzleNone;
    case 32: return kSwizzle32;
    case 64: return kSwizzle64;
    case 128: return kSwizzle128;
    default: fail<InternalError>("no tensor map has a swizzle of {} bytes", bytes);
  }
}

class Kernel final : public LoadedKernel {
 public:
  Kernel(Context& context, Handle function, const AdmittedKernel& admitted, EmptyViews empty)
      : context_(&context),
        function_(function),
        name_(admitted.program().name),
        scalars_(admitted.program().scalars.size()),
        threads_(static_cast<unsigned>(admitted.program().threads)),
        shared_bytes_(static_cast<unsigned>(admitted.program().local_bytes)),
        waits_(starts_early(admitted.kernel())),
        formulas_(admitted.symbols()) {
    for (const ir::Node& view : admitted.program().views) views_.push_back(plan_view(view, admitted.program(), empty));
  }

  void launch(const KernelCall& call) const override {
    const Context::Current current(*context_);
    thread_local Arguments arguments;
    const KernelNodeParams p = parameters(call, arguments);
    const Driver& driver = context_->driver();
    const Status status = driver.cuLaunchKernel.pointer(function_, p.grid[0], 1, 1, threads_, 1, 1, shared_bytes_,
                                                        context_->stream(), p.arguments, nullptr);
    if (status != kSuccess) driver.check(status, "cuLaunchKernel of " + name_);
  }

  /// Valid while `call` and `arguments` are unchanged. The driver copies what they hold.
  KernelNodeParams parameters(const KernelCall& call, Arguments& arguments) const {
    if (call.blocks > INT32_MAX) fail<DeviceError>("{} needs {} blocks, more than a grid can have", name_, call.blocks);
    arguments.pointers.clear();
    for (void* const& buffer : call.buffers) arguments.pointers.push_back(const_cast<void**>(&buffer));
    for (std::size_t i = 0; i < scalars_; ++i)
      arguments.pointers.push_back(const_cast<std::int64_t*>(&call.scalars[i]));
    if (!views_.empty()) {
      arguments.values = formulas_.initial();
      for (std::size_t i = 0; i < call.scalars.size(); ++i) arguments.values[i].bits = call.scalars[i];
      formulas_.evaluate(arguments.values);
      arguments.maps.resize(views_.size());
      for (std::size_t i = 0; i < views_.size(); ++i) {
        encode(views_[i], call, arguments.values, arguments.maps[i]);
        arguments.pointers.push_back(&arguments.maps[i]);
      }
    }
    return {.function = function_,
            .grid = {static_cast<unsigned>(call.blocks), 1, 1},
            .block = {threads_, 1, 1},
            .shared_bytes = shared_bytes_,
            .arguments = arguments.pointers.data()};
  }

  [[nodiscard]] void* native_handle() const override { return function_; }

  /// Whether it waits by itself for the launch before it, and so may start early.
  [[nodiscard]] bool waits() const { return waits_; }

  void add_stats(KernelStats& stats) const override {
    stats.registers = attribute(kFunctionRegisters);
    stats.stack_bytes = attribute(kFunctionLocalBytes);
    stats.max_threads = attribute(kFunctionMaxThreads);
    stats.shared_bytes = attribute(kFunctionStaticSharedBytes) +
                         std::min<std::int64_t>(shared_bytes_, attribute(kFunctionMaxDynamicSharedBytes));
  }

  /// Kernels with one source share a function, so the limit is only ever raised.
  void allow_shared_memory() const {
    if (attribute(kFunctionMaxDynamicSharedBytes) >= shared_bytes_) return;
    const Driver& driver = context_->driver();
    driver.check(
        driver.cuFuncSetAttribute.pointer(function_, kFunctionMaxDynamicSharedBytes, static_cast<int>(shared_bytes_)),
        fmt::format("allowing {} bytes of shared memory to {}", shared_bytes_, name_));
  }

 private:
  [[nodiscard]] std::int64_t attribute(int which) const {
    const Context::Current current(*context_);
    int value = 0;
    context_->driver().call(context_->driver().cuFuncGetAttribute, &value, which, function_);
    return value;
  }

  ViewPlan plan_view(const ir::Node& view, const ir::Program& program, EmptyViews empty) {
    const bool stored = std::ranges::any_of(
        program.instructions, [&](const ir::Node& node) { return node.is(ir::Op::BulkStore) && node[1] == view; });
    ViewPlan plan{.slot = static_cast<std::size_t>(view[0].number()),
                  .element_bytes = static_cast<std::uint64_t>(size_of(view[0].dtype())),
                  .offset = formulas_.add(view[1]),
                  .info = view.as<ir::ViewInfo>(),
                  .sweeps = ir::sweeps_of(view),
                  .when_empty = stored ? empty.sink : empty.zeros};
    for (std::size_t axis = view[2].size(); axis-- > 0;) {
      plan.extents.push_back(formulas_.add(view[2][axis]));
      plan.strides.push_back(formulas_.add(view[3][axis]));
    }
    return plan;
  }

  void encode(const ViewPlan& view, const KernelCall& call, const Formulas::Values& values, TensorMap& map) const {
    const std::size_t rank = view.extents.size();
    const bool empty =
        std::ranges::any_of(view.extents, [&](std::uint32_t place) { return values[place].integer() <= 0; });
    std::array<std::uint64_t, kMaxViewRank> extents{};
    std::array<std::uint64_t, kMaxViewRank> strides{view.element_bytes};
    for (std::size_t axis = 0; axis < rank; ++axis) {
      extents.at(axis) = empty ? 1 : values[view.extents[axis]].integer();
      if (axis == 0) continue;
      // An axis of extent 1 may have any stride, and the driver checks it all the same.
      const std::uint64_t dense = std::max(strides[axis - 1] * extents[axis - 1], kStrideAlignment);
      strides[axis] = extents[axis] == 1 ? (dense + kStrideAlignment - 1) / kStrideAlignment * kStrideAlignment
                                         : values[view.strides[axis]].integer() * view.element_bytes;
    }
    void* start = empty ? view.when_empty
                        : static_cast<std::byte*>(call.buffers.at(view.slot)) +
                              values[view.offset].integer() * view.element_bytes;
    const std::array<std::uint32_t, kMaxViewRank> box{static_cast<std::uint32_t>(view.info.box_columns),
                                                      static_cast<std::uint32_t>(view.info.box_rows), 1, 1, 1};
    std::array<std::uint32_t, kMaxViewRank> steps{1, 1, 1, 1, 1};

    const Driver& driver = context_->driver();
    const auto encode_by = [&](const auto& function, auto... shape) {
      return function.pointer(&map, map_type(view.element_bytes), static_cast<std::uint32_t>(rank), start,
                              extents.data(), &strides[1], shape..., steps.data(), kInterleaveNone,
                              map_swizzle(view.info.swizzle), kPromote128, kFillZeros);
    };
    // How far the first and the last window start from the two ends of the width, and of the height.
    std::array<int, 2> lower{};
    std::array<int, 2> upper{};
    for (std::size_t i = 0; view.sweeps && !empty && i < lower.size(); ++i) {
      const ir::WindowSweep& sweep = view.sweeps->at(1 - i);
      lower.at(i) = static_cast<int>(-sweep.before);
      upper.at(i) = static_cast<int>(sweep.beyond(static_cast<std::int64_t>(extents.at(1 + i))));
      steps.at(1 + i) = static_cast<std::uint32_t>(sweep.stride);
    }
    const Status status = view.sweeps
                              ? encode_by(driver.cuTensorMapEncodeIm2col, lower.data(), upper.data(), box[0], box[1])
                              : encode_by(driver.cuTensorMapEncodeTiled, box.data());
    if (status == kSuccess) return;
    std::vector<std::string> axes;
    for (std::size_t axis = rank; axis-- > 0;) {
      axes.push_back(fmt::format("{} by {} bytes, box {}", extents[axis], strides[axis], box[axis]));
    }
    driver.check(status, fmt::format("cuTensorMapEncode{} for buffer {} of {} (at {}; {})",
                                     view.sweeps ? "Im2col" : "Tiled", view.slot, name_, start, joined(axes, "; ")));
  }

  Context* context_;
  Handle function_;
  std::string name_;
  std::size_t scalars_;
  unsigned threads_;
  unsigned shared_bytes_;
  bool waits_;
  Formulas formulas_;
  std::vector<ViewPlan> views_;
};

class Module final : public LoadedModule {
 public:
  Module(Context& context, const Binary& binary, EmptyViews empty) : context_(&context), empty_(empty) {
    const Context::Current current(context);
    context.driver().call(context.driver().cuModuleLoadData, &handle_, binary.code.data());
  }
  ~Module() override {
    context_->release([&] {
      const Driver& driver = context_->driver();
      driver.call(driver.cuStreamSynchronize, context_->stream());
      driver.call(driver.cuModuleUnload, handle_);
    });
  }
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    const Context::Current current(*context_);
    const Driver& driver = context_->driver();
    const std::string& name = admitted.program().name;
    Handle function = nullptr;
    driver.check(driver.cuModuleGetFunction.pointer(&function, handle_, name.c_str()),
                 "cuModuleGetFunction of " + name);
    auto kernel = std::make_unique<Kernel>(*context_, function, admitted, empty_);
    kernel->allow_shared_memory();
    return kernel;
  }

 private:
  Context* context_;
  EmptyViews empty_;
  Handle handle_ = nullptr;
};

class Graph final : public NativeGraph {
 public:
  explicit Graph(Context& context) : context_(&context) {}
  ~Graph() override {
    context_->release([&] {
      const Driver& driver = context_->driver();
      if (executable_ != nullptr) driver.call(driver.cuGraphExecDestroy, executable_);
      if (graph_ != nullptr) driver.call(driver.cuGraphDestroy, graph_);
    });
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void build(std::span<const Node> nodes) {
    const Context::Current current(*context_);
    const Driver& driver = context_->driver();
    driver.call(driver.cuGraphCreate, &graph_, 0);
    for (const Node& node : nodes) {
      kernels_.push_back(static_cast<const Kernel*>(node.kernel));
      const KernelNodeParams parameters = kernels_.back()->parameters(*node.call, arguments_);
      Handle added = nullptr;
      driver.call(driver.cuGraphAddKernelNode, &added, graph_, nullptr, 0, &parameters);
      for (const std::size_t earlier : node.waits) {
        const bool early = kernels_.back()->waits() && kernels_[earlier]->waits();
        const EdgeData edge =
            early ? EdgeData{.from_port = kPortProgrammatic, .type = kDependencyProgrammatic} : EdgeData{};
        driver.call(driver.cuGraphAddDependencies, graph_, &nodes_[earlier], &added, &edge, 1);
      }
      nodes_.push_back(added);
    }
    driver.call(driver.cuGraphInstantiateWithFlags, &executable_, graph_, 0);
  }

  void update(std::size_t node, const KernelCall& call) override {
    const Context::Current current(*context_);
    const KernelNodeParams parameters = kernels_[node]->parameters(call, arguments_);
    context_->driver().call(context_->driver().cuGraphExecKernelNodeSetParams, executable_, nodes_[node], &parameters);
  }

  void launch() override {
    const Context::Current current(*context_);
    context_->driver().call(context_->driver().cuGraphLaunch, executable_, context_->stream());
  }

 private:
  Context* context_;
  Handle graph_ = nullptr;  ///< Kept, since an update names a node by its handle in here.
  Handle executable_ = nullptr;
  std::vector<Handle> nodes_;
  std::vector<const Kernel*> kernels_;
  Arguments arguments_;
};

}  // namespace

/// An early start saves a few microseconds, and was measured to cost long kernels that fill a multiprocessor more.
bool starts_early(const CompiledKernel& kernel) {
  constexpr std::int64_t kMuchLocalBytes = 64 << 10;
  constexpr std::int64_t kManyOperations = 16'000'000'000;
  const bool heavy = kernel.program.local_bytes >= kMuchLocalBytes && kernel.operations &&
                     ir::typical(kernel.operations) >= kManyOperations;
  return !heavy && kernel.source.find(render::kWaitForEarlierLaunches) != std::string::npos;
}

std::unique_ptr<LoadedModule> load_cubin(Context& context, const Binary& binary, EmptyViews empty) {
  return std::make_unique<Module>(context, binary, empty);
}

std::unique_ptr<NativeGraph> record_graph(Context& context, std::span<const NativeGraph::Node> nodes) {
  auto graph = std::make_unique<Graph>(context);
  graph->build(nodes);
  return graph;
}

}  // namespace pellucid::cuda
