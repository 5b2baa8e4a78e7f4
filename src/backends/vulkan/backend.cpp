#include "backends/vulkan/backend.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "backends/vulkan/launch.h"
#include "base/fail.h"
#include "base/lasting.h"
#include "base/posix.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/switches.h"
#include "target/vulkan.h"

namespace pellucid::vulkan {
namespace {

class Vulkan final : public Backend, private Renderer {
 public:
  Vulkan(std::shared_ptr<const Driver> driver, const Hardware& hardware, int siblings)
      : traits_{.description = hardware.description,
                .queues = true,
                .graphs = true,
                .alignment = 16,
                .siblings = siblings},
        context_(std::move(driver), hardware),
        queue_(context_),
        memory_(queue_),
        pipelines_(queue_) {
    if (keeps_subnormals()) return;
    publish({.site = "numerics",
             .op = hardware.properties.deviceName,
             .chose = "to leave float32 subnormals to the driver, which may flush them",
             .instead_of = "keeping them",
             .because = "the driver lacks shaderDenormPreserveFloat32"});
  }
  ~Vulkan() override { queue_.drain(); }

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return memory_; }
  std::vector<Renderer*> renderers() override { return {this}; }
  std::unique_ptr<LoadedModule> load(const Binary& binary) override { return module_of(pipelines_.load(binary)); }
  void synchronize() override { queue_.synchronize(); }
  [[nodiscard]] void* native_stream() const override { return queue_.handle(); }
  std::unique_ptr<NativeGraph> record(std::span<const NativeGraph::Node> nodes) override {
    return record_graph(queue_, memory_, nodes);
  }

  double time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds) override {
    return context_.hardware().timestamp_bits > 0 ? queue_.time(queue_work, timeout_seconds)
                                                  : Backend::time(queue_work, timeout_seconds);
  }

  void invalidate_caches() override {
    const std::lock_guard lock(mutex_);
    const auto bytes = static_cast<std::size_t>(4 * context_.hardware().target.l2_bytes);
    if (flush_.handle == nullptr) flush_ = memory_.allocate(bytes, {});
    const Memory::Place place = memory_.locate(flush_);
    queue_.run([&](VkCommandBuffer commands) {
      context_.driver().CmdFillBuffer(commands, place.buffer, place.offset, bytes, 0);
    });
  }

  [[nodiscard]] Verdict feature_verdict(std::string_view feature) const override {
    const auto quoted = [&](bool has, std::string_view flag, const char* remedy) {
      return Verdict{.status = has ? Verdict::Status::Available : Verdict::Status::Unavailable,
                     .capability = std::string(feature),
                     .kind = Verdict::Kind::DeviceOptional,
                     .reason = fmt::format("the driver {} {}", has ? "has" : "lacks", flag),
                     .evidence = Verdict::Evidence::Quoted,
                     .remedy = has ? "" : remedy};
    };
    constexpr const char* kNarrower = "Use a 32-bit type, or another device.";
    if (feature == "float64") return quoted(context_.hardware().features.float64, "shaderFloat64", kNarrower);
    if (feature == "int64") return quoted(context_.hardware().features.int64, "shaderInt64", kNarrower);
    if (feature != "subnormals") return Backend::feature_verdict(feature);
    return quoted(
        keeps_subnormals(), "shaderDenormPreserveFloat32",
        "Arithmetic may take a float32 or bfloat16 below 1.2e-38 for zero. Use another device where that matters.");
  }

  [[nodiscard]] Verdict matrix_verdict(const MatrixConfig& config, const Target& target) const override {
    const std::optional<Verdict>& refusal = context_.hardware().matrix_refusal;
    if (config.scope != MatrixScope::Subgroup || !refusal) return Backend::matrix_verdict(config, target);
    Verdict verdict = *refusal;
    verdict.capability = describe(config);
    return verdict;
  }

 private:
  [[nodiscard]] bool keeps_subnormals() const {
    return has_feature(context_.hardware().target, fmt::format("{}32", spirv_feature::kSubnormals));
  }

  [[nodiscard]] std::string name() const override { return context_.hardware().target.name; }
  [[nodiscard]] Target target() const override { return context_.hardware().target; }
  [[nodiscard]] std::string identity() const override { return pipelines_.identity(); }
  [[nodiscard]] Binary compile(const std::string& source) const override { return pipelines_.compile(source); }

  BackendTraits traits_;
  Context context_;
  Queue queue_;
  Memory memory_;
  mutable Pipelines pipelines_;
  ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  Allocation flush_;
};

/// One instance serves every device of a process.
std::shared_ptr<const Driver> system_driver() {
  struct Shared {
    ForkSafeMutex mutex{ForkSafeMutex::Hold::Long};
    std::shared_ptr<const Driver> driver;
    std::uint32_t generation = 0;
  };
  Shared& shared = lasting([] { return Shared(); });
  const std::lock_guard lock(shared.mutex);
  if (!shared.driver) {
    shared.driver = std::make_shared<const Driver>(Driver::system_loader());
    shared.generation = fork_generation();
  }
  if (shared.generation != fork_generation()) fail_after_fork();
  return shared.driver;
}

VkPhysicalDevice numbered(const std::vector<VkPhysicalDevice>& devices, std::size_t number) {
  if (number >= devices.size())
    fail<DeviceError>("there is no Vulkan device {}: the drivers have {}", number, devices.size());
  return devices[number];
}

}  // namespace

std::unique_ptr<Backend> open_backend_on(std::shared_ptr<const Driver> driver, std::string_view which) {
  const bool minimum = which == "minimum";
  std::size_t number = 0;
  const auto [stop, status] = std::from_chars(which.data(), which.data() + which.size(), number);
  // A second spelling of one device would give it a second queue and allocator.
  if (!which.empty() && !minimum &&
      (status != std::errc{} || stop != which.data() + which.size() || which.starts_with('0')))
    fail<DeviceError>("\"{}\" is neither the number of a Vulkan device nor \"minimum\"", which);
  const std::vector<VkPhysicalDevice> devices = driver->physical_devices();
  const Hardware hardware = inspect(*driver, numbered(devices, number), minimum);
  return std::make_unique<Vulkan>(std::move(driver), hardware, static_cast<int>(devices.size()));
}

std::unique_ptr<Backend> open_backend(std::string_view which) { return open_backend_on(system_driver(), which); }

bool gpu_is_present() {
  // Whoever hides the GPUs from CUDA means to use the processor.
  const auto visible = read_switch("CUDA_VISIBLE_DEVICES");
  if (visible && (visible->empty() || visible->starts_with('-'))) return false;
  return access("/dev/nvidiactl", F_OK) == 0 ||
         std::ranges::any_of(posix::list_folder("/dev/dri"),
                             [](const std::string& name) { return name.starts_with("renderD"); });
}

std::optional<std::string> objection_to_default(const Driver& driver) {
  const Hardware hardware = inspect(driver, numbered(driver.physical_devices(), 0), false);
  if (hardware.is_software()) return fmt::format("{} is a software driver", hardware.properties.deviceName);
  if (!hardware.features.int64)
    return fmt::format("{} lacks int64, which indices have", hardware.properties.deviceName);
  return std::nullopt;
}

std::optional<std::string> objection_to_default() {
  try {
    return objection_to_default(*system_driver());
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace pellucid::vulkan
