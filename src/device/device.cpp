#include "pellucid/device/device.h"

#include <algorithm>

#include "base/fail.h"
#include "base/join.h"
#include "base/lasting.h"
#include "device/counting.h"
#include "device/timeline.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/switches.h"
#include "pellucid/device/counters.h"
#include "pellucid/device/group.h"

namespace pellucid {
namespace {

Renderer& choose_renderer(const std::string& device, Backend& backend) {
  const std::string& switch_name = backend.traits().renderer_switch;
  const auto wanted = switch_name.empty() ? std::nullopt : text_switch(switch_name);
  std::vector<std::string> names;
  for (const Renderer* renderer : backend.renderers()) names.push_back(renderer->name());

  std::vector<std::string> reasons;
  std::string remedy;
  for (Renderer* renderer : backend.renderers()) {
    if (wanted && renderer->name() != *wanted) continue;
    if (const Verdict verdict = renderer->probe(); !verdict.permits()) {
      reasons.push_back(verdict.reason);
      remedy = verdict.remedy;
      continue;
    }
    reasons.push_back(wanted ? switch_name + " names it" : "it is the first that works");
    std::erase(names, renderer->name());
    publish({.site = "renderer",
             .op = device,
             .chose = renderer->name(),
             .instead_of = joined(names),
             .because = joined(reasons, "; ")});
    return *renderer;
  }
  if (wanted && reasons.empty()) {
    fail<ValueError>("{}={}: the renderers of {} are {}", switch_name, *wanted, device, joined(names));
  }
  fail<DeviceError>("{} cannot compile kernels{}: {}. {}", device,
                    wanted ? fmt::format(" with {}={}", switch_name, *wanted) : "", joined(reasons, "; "), remedy);
}

}  // namespace

Counters counters() {
  return {counting::graphs_compiled, counting::kernels_compiled, counting::kernels_launched, counting::allocations};
}

Device::Device(std::string name, std::unique_ptr<Backend> backend)
    : name_(std::move(name)),
      backend_(std::move(backend)),
      timeline_(std::make_unique<Timeline>(*backend_)),
      allocator_(std::make_unique<ReusingAllocator>(name_, backend_->allocator(), *timeline_)) {}

Device::~Device() = default;

BufferPtr Device::create_buffer(std::int64_t size, DType dtype, const BufferSpec& spec,
                                std::shared_ptr<const void> owner) {
  if (!is_group(*this)) return std::make_shared<Buffer>(*this, size, dtype, spec, std::move(owner));
  if (spec.external != nullptr) fail<ValueError>("memory of another library cannot lie on the group {}", name_);
  return pellucid::create_buffer(*this, MultiBuffer(members_of(*this), size, dtype));
}

BufferPtr Device::borrow_host(const void* data, std::int64_t size, DType dtype, std::shared_ptr<const void> owner) {
  if (uses_host_memory() && size > 0) {
    return create_buffer(size, dtype, {.external = const_cast<void*>(data), .read_only = true}, std::move(owner));
  }
  BufferPtr copy = create_buffer(size, dtype);
  copy->copy_in(data, copy->bytes());
  return copy;
}

void Device::synchronize() { timeline_->synchronize(); }
void Device::invalidate_caches() { backend_->invalidate_caches(); }
void* Device::native_stream() const { return backend_->native_stream(); }
bool Device::uses_host_memory() const { return backend_->traits().host_memory; }

MemoryStats Device::memory() const { return allocator_->stats(); }
void Device::set_memory_limit(std::size_t bytes) { allocator_->set_limit(bytes); }
void Device::trim_memory() { allocator_->trim(); }

Verdict Device::feature_verdict(std::string_view feature) const {
  const std::vector<std::string> known = feature_names();
  if (std::ranges::find(known, feature) != known.end()) return backend_->feature_verdict(feature);
  fail<ValueError>("there is no feature \"{}\". The features are {}.", feature, joined(known));
}

Verdict Device::matrix_verdict(const MatrixConfig& config) const {
  try {
    return backend_->matrix_verdict(config, target());
  } catch (const Error& error) {
    return {.capability = describe(config), .kind = Verdict::Kind::HostToolchain, .reason = error.what()};
  }
}

Renderer& Device::renderer() const {
  if (renderer_.load() == nullptr) {
    const std::lock_guard lock(lasting([] { return ForkSafeMutex(ForkSafeMutex::Hold::Long); }));
    if (renderer_.load() == nullptr) renderer_ = &choose_renderer(name_, *backend_);
  }
  return *renderer_;
}

Target Device::target() const { return renderer().target(); }

}  // namespace pellucid
