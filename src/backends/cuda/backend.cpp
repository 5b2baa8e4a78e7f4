#include "backends/cuda/backend.h"

#include <sched.h>
#include <unistd.h>

#include <charconv>
#include <chrono>

#include "backends/cuda/launch.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/nvrtc.h"
#include "base/fail.h"
#include "pellucid/base/switches.h"
#include "pellucid/device/streams.h"

namespace pellucid::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kOldestCapability = 80;
constexpr int kHopper = 90;
constexpr std::size_t kEmptyViewBytes = 256;

/// What the driver says of one GPU.
struct Gpu {
  int device = 0;
  int count = 0;
  int driver_version = 0;
  std::string name;
  int capability = 0;
  int processors = 0;
  int max_threads = 0;
  int shared_bytes = 0;
  int l2_bytes = 0;
};

Gpu inspect(const Driver& driver, int ordinal) {
  Gpu gpu;
  driver.call(driver.cuInit, 0);
  driver.call(driver.cuDriverGetVersion, &gpu.driver_version);
  driver.call(driver.cuDeviceGetCount, &gpu.count);
  if (ordinal >= gpu.count) fail<DeviceError>("there is no GPU {}: the driver has {}", ordinal, gpu.count);
  driver.call(driver.cuDeviceGet, &gpu.device, ordinal);
  std::array<char, 256> name{};
  driver.call(driver.cuDeviceGetName, name.data(), static_cast<int>(name.size() - 1), gpu.device);
  gpu.name = name.data();

  const auto attribute = [&](int which) {
    int value = 0;
    driver.call(driver.cuDeviceGetAttribute, &value, which, gpu.device);
    return value;
  };
  gpu.capability = 10 * attribute(kComputeCapabilityMajor) + attribute(kComputeCapabilityMinor);
  gpu.processors = attribute(kMultiprocessorCount);
  gpu.max_threads = attribute(kMaxThreadsPerBlock);
  gpu.shared_bytes = attribute(kMaxSharedMemoryPerBlockOptin);
  gpu.l2_bytes = attribute(kL2CacheSize);
  return gpu;
}

class CudaRenderer final : public Renderer {
 public:
  CudaRenderer(std::string_view target, const Gpu& gpu, Nvrtc nvrtc)
      : target_(target_named(target)), capability_(gpu.capability), nvrtc_(nvrtc) {
    target_.processors = gpu.processors;
    target_.max_threads = gpu.max_threads;
    target_.local_bytes = gpu.shared_bytes;
    target_.l2_bytes = gpu.l2_bytes;
  }

  [[nodiscard]] std::string name() const override { return target_.name; }
  [[nodiscard]] Target target() const override { return target_; }
  [[nodiscard]] std::string identity() const override { return nvrtc_.identity(architecture()); }
  [[nodiscard]] Binary compile(const std::string& source) const override {
    return nvrtc_.compile(source, architecture());
  }
  [[nodiscard]] KernelStats stats(std::string_view report, std::string_view entry) const override {
    return stats_in_report(report, entry);
  }

  [[nodiscard]] Verdict probe() const override {
    const bool runs = !hopper_only() || capability_ == kHopper;
    return {.status = runs ? Verdict::Status::Available : Verdict::Status::Unavailable,
            .capability = name(),
            .kind = Verdict::Kind::DeviceOptional,
            .reason = fmt::format("an sm_{} GPU {} {}", capability_, runs ? "runs" : "does not run", name()),
            .evidence = Verdict::Evidence::Quoted,
            .remedy = runs ? "" : "Use sm_80, which every later GPU runs."};
  }

 private:
  [[nodiscard]] bool hopper_only() const { return target_.name == "sm_90a"; }
  /// A cubin runs on one generation only, so portable source is compiled for the GPU at hand.
  [[nodiscard]] std::string architecture() const { return hopper_only() ? name() : fmt::format("sm_{}", capability_); }

  Target target_;
  int capability_;
  Nvrtc nvrtc_;
};

class Cuda final : public Backend, public SharesStreams {
 public:
  Cuda(const Driver& driver, const Gpu& gpu, Nvrtc nvrtc)
      : traits_{.description = fmt::format("{}, sm_{}, driver for CUDA {}.{}", gpu.name, gpu.capability,
                                           gpu.driver_version / 1000, gpu.driver_version % 1000 / 10),
                .renderer_switch = "PELLUCID_CUDA_TARGET",
                .queues = true,
                .graphs = true,
                .alignment = 16,
                .siblings = gpu.count},
        l2_bytes_(static_cast<std::size_t>(gpu.l2_bytes)),
        context_(driver, gpu.device),
        memory_(context_),
        hopper_("sm_90a", gpu, nvrtc),
        portable_("sm_80", gpu, nvrtc) {
    const Allocation memory = memory_.allocate(2 * kEmptyViewBytes, {});
    clear(memory);
    empty_ = {memory_.address(memory, 0), memory_.address(memory, kEmptyViewBytes)};
  }

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return memory_; }
  std::vector<Renderer*> renderers() override { return {&hopper_, &portable_}; }
  std::unique_ptr<LoadedModule> load(const Binary& binary) override { return load_cubin(context_, binary, empty_); }
  void synchronize() override { context_.synchronize(); }
  [[nodiscard]] void* native_stream() const override { return context_.stream(); }
  void order(void* first, void* then) override { context_.order(first, then); }
  std::function<void()> mark() override {
    const Context::Current current(context_);
    const auto event = std::make_shared<Event>(context_, kEventDisableTiming);
    event->record();
    return [this, event] {
      const Context::Current waiting(context_);
      event->wait();
    };
  }
  std::unique_ptr<NativeGraph> record(std::span<const NativeGraph::Node> nodes) override {
    return record_graph(context_, nodes);
  }

  void invalidate_caches() override {
    const std::lock_guard lock(mutex_);
    if (flush_.handle == nullptr) flush_ = memory_.allocate(2 * l2_bytes_ + 1, {});
    clear(flush_);
  }

  double time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds) override {
    const Context::Current current(context_);
    const Driver& driver = context_.driver();
    const Event start(context_, 0);
    const Event stop(context_, 0);
    // The stream is held up while the work is queued, so that the host's time to launch it is not counted.
    driver.call(driver.cuLaunchHostFunc, context_.stream(), hold_up, nullptr);
    start.record();
    queue_work();
    stop.record();

    const auto began = Clock::now();
    for (Status status = kNotReady; timeout_seconds && status == kNotReady; sched_yield()) {
      status = driver.cuEventQuery.pointer(stop.get());
      if (status != kNotReady) driver.check(status, "cuEventQuery");
      if (status == kNotReady && std::chrono::duration<double>(Clock::now() - began).count() > *timeout_seconds) {
        fail<DeviceError>("the launch is still running after its timeout of {:.3g} s", *timeout_seconds);
      }
    }
    stop.wait();
    float milliseconds = 0;
    driver.call(driver.cuEventElapsedTime, &milliseconds, start.get(), stop.get());
    return milliseconds * 1e-3;
  }

 private:
  static void hold_up(void* /*unused*/) {
    for (const auto end = Clock::now() + std::chrono::microseconds(50); Clock::now() < end;) sched_yield();
  }

  void clear(const Allocation& memory) {
    const Context::Current current(context_);
    const Driver& driver = context_.driver();
    driver.call(driver.cuMemsetD8Async, address_of(memory.handle), 0, memory.bytes, context_.stream());
  }

  BackendTraits traits_;
  std::size_t l2_bytes_;
  Context context_;
  Memory memory_;
  CudaRenderer hopper_;
  CudaRenderer portable_;
  EmptyViews empty_;
  std::mutex mutex_;
  Allocation flush_;
};

}  // namespace

std::unique_ptr<Backend> open_backend_on(const Driver& driver, int ordinal) {
  const Gpu gpu = inspect(driver, ordinal);
  if (gpu.capability < kOldestCapability) {
    fail<DeviceError>("{} is sm_{}, and sm_{} is the oldest that is supported", gpu.name, gpu.capability,
                      kOldestCapability);
  }
  const Nvrtc nvrtc = Nvrtc::open(gpu.driver_version / 1000);
  if (!nvrtc.supports(gpu.capability)) {
    fail<DeviceError>("this NVRTC does not know sm_{}. Install a later one.", gpu.capability);
  }
  return std::make_unique<Cuda>(driver, gpu, nvrtc);
}

std::unique_ptr<Backend> open_backend(std::string_view which) {
  int ordinal = 0;
  const char* end = which.data() + which.size();
  const auto [stop, status] = std::from_chars(which.data(), end, ordinal);
  // A second spelling of one GPU would give it a second stream and allocator.
  if (!which.empty() && (status != std::errc{} || stop != end || ordinal <= 0 || which.starts_with('0'))) {
    fail<DeviceError>("\"{}\" is not the number of a GPU", which);
  }
  return open_backend_on(Driver::open(), ordinal);
}

bool gpu_is_present() {
  const auto visible = read_switch("CUDA_VISIBLE_DEVICES");
  if (visible && (visible->empty() || visible->starts_with('-'))) return false;
  return access("/dev/nvidiactl", F_OK) == 0;
}

}  // namespace pellucid::cuda
