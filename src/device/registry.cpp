#include <algorithm>
#include <cstdio>
#include <map>

#include "base/fail.h"
#include "base/join.h"
#include "base/lasting.h"
#include "device/builtin.h"
#include "device/group_backend.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/backend.h"

namespace pellucid {
namespace {

constexpr int kMaxOrdinal = 64;

struct Slot {
  ForkSafeMutex opening{ForkSafeMutex::Hold::Long};
  std::atomic<Device*> device{nullptr};
};

struct Registry {
  ForkSafeMutex mutex;
  std::vector<BackendEntry> backends = builtin_backends();
  std::map<std::string, std::shared_ptr<Slot>, std::less<>> slots;
};

// Its devices are never destroyed: another thread may be in a call while the process exits.
Registry& registry() {
  return lasting([] { return Registry(); });
}

std::vector<BackendEntry> backends() {
  const std::lock_guard lock(registry().mutex);
  return registry().backends;
}

Device* opened(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().slots.find(name);
  return found == registry().slots.end() ? nullptr : found->second->device.load();
}

/// Throws what the opener throws. A failure is not remembered, since its cause may be put right.
Device& open_once(const std::string& name, const BackendEntry& backend) {
  const auto fresh = std::make_shared<Slot>();
  std::shared_ptr<Slot> slot;
  {
    const std::lock_guard lock(registry().mutex);
    slot = registry().slots.try_emplace(name, fresh).first->second;
  }
  const std::lock_guard lock(slot->opening);
  if (slot->device == nullptr) {
    std::unique_ptr<Backend> made = backend.open(name.substr(std::min(name.size(), backend.prefix.size() + 1)));
    if (!made) fail<DeviceError>("its opener returned nothing");
    slot->device = new Device(name, std::move(made));
  }
  return *slot->device;
}

/// Why the device does not open, or nothing.
std::optional<std::string> problem_of(const std::string& name, const BackendEntry& backend) {
  try {
    open_once(name, backend);
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  }
}

/// Names the back ends without opening them, which would start drivers only to word a message.
std::string what_exists() {
  std::vector<std::string> prefixes;
  for (const BackendEntry& backend : backends()) prefixes.push_back(backend.prefix);
  return "The back ends are " + joined(prefixes) + ".";
}

Device& best_device() {
  Decision decision{.site = "device", .op = "the default device", .because = "it is the best that works"};
  std::vector<std::string> complaints;
  for (const BackendEntry& backend : backends()) {
    if (!backend.present) continue;
    if (backend.objection && !backend.present()) continue;
    auto problem = backend.objection ? backend.objection() : std::nullopt;
    if (!problem) problem = problem_of(backend.prefix, backend);
    if (!problem) {
      for (const std::string& line : complaints) std::fputs(line.c_str(), stderr);
      decision.chose = backend.prefix;
      publish(decision);
      return open_once(backend.prefix, backend);
    }
    decision.instead_of = backend.prefix;
    decision.because = *problem;
    // Two back ends may see the same GPU, and one line about it is enough.
    if (backend.present() && complaints.empty()) {
      decision.slow_path = true;
      complaints.push_back(fmt::format("pellucid: {} is present but not used: {}\n", backend.prefix, *problem));
    }
  }
  fail<DeviceError>("no device opens. {}: {}", decision.instead_of, decision.because);
}

Device& named_default(const std::string& name) {
  try {
    Device& named = device(name);
    publish(
        {.site = "device", .op = "the default device", .chose = named.name(), .because = "PELLUCID_DEVICE names it"});
    return named;
  } catch (const DeviceError& error) {
    fail<DeviceError>("PELLUCID_DEVICE={}: {}", name, error.what());
  }
}

}  // namespace

std::string canonical_device_name(std::string_view name) {
  if (name.find(',') != std::string_view::npos) {
    std::vector<std::string> members;
    for (const std::string_view member : members_in(name)) members.push_back(canonical_device_name(member));
    return joined(members, ",");
  }
  std::string result(name);
  for (std::size_t i = 0; i < result.size() && result[i] != ':'; ++i) {
    if (result[i] >= 'a' && result[i] <= 'z') result[i] = static_cast<char>(result[i] - 'a' + 'A');
  }
  if (result.ends_with(":0")) result.resize(result.size() - 2);
  if (result.ends_with(':')) result.pop_back();
  return result;
}

Device& device(std::string_view name) {
  const std::string canonical = canonical_device_name(name);
  if (Device* found = opened(canonical)) return *found;
  if (canonical.find(',') != std::string::npos)
    return open_once(canonical, {.prefix = canonical, .open = [&](std::string_view) { return open_group(canonical); }});
  for (const BackendEntry& backend : backends()) {
    if (backend.prefix != canonical.substr(0, canonical.find(':'))) continue;
    if (auto problem = problem_of(canonical, backend)) {
      if (problem->ends_with('.')) problem->pop_back();
      fail<DeviceError>("cannot open {}: {}. {}", canonical, *problem, what_exists());
    }
    return *opened(canonical);
  }
  fail<DeviceError>("there is no device \"{}\". {}", name, what_exists());
}

Device& default_device() {
  static std::atomic<Device*> chosen{nullptr};
  if (chosen == nullptr) {
    const std::lock_guard lock(lasting([] { return ForkSafeMutex(ForkSafeMutex::Hold::Long); }));
    if (chosen == nullptr) {
      const auto name = text_switch("PELLUCID_DEVICE");
      chosen = name ? &named_default(*name) : &best_device();
    }
  }
  return *chosen;
}

std::vector<std::string> devices() {
  std::vector<std::string> names;
  for (const BackendEntry& backend : backends()) {
    if (problem_of(backend.prefix, backend)) continue;
    names.push_back(backend.prefix);
    const int count = std::min(opened(backend.prefix)->backend().traits().siblings, kMaxOrdinal);
    for (int ordinal = 1; ordinal < count; ++ordinal) {
      const std::string name = fmt::format("{}:{}", backend.prefix, ordinal);
      if (!problem_of(name, backend)) names.push_back(name);
    }
  }
  return names;
}

std::vector<MissingDevice> missing_devices() {
  std::vector<MissingDevice> missing;
  for (const BackendEntry& backend : backends()) {
    if (auto problem = problem_of(backend.prefix, backend)) missing.push_back({backend.prefix, std::move(*problem)});
  }
  return missing;
}

void register_backend(std::string_view prefix, BackendOpener opener) {
  if (prefix.empty() || prefix.find_first_of(":,") != std::string_view::npos || !opener) {
    fail<ValueError>("register_backend: \"{}\" needs an opener, and a prefix without a colon or a comma", prefix);
  }
  BackendEntry entry{.prefix = canonical_device_name(prefix), .open = std::move(opener)};
  const std::lock_guard lock(registry().mutex);
  if (std::ranges::count(registry().backends, entry.prefix, &BackendEntry::prefix) != 0) {
    fail<ValueError>("register_backend: there is a back end {} already", entry.prefix);
  }
  registry().backends.push_back(std::move(entry));
}

}  // namespace pellucid
