#include "device/modules.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/digest.h"
#include "base/fail.h"
#include "base/lasting.h"
#include "base/lru_cache.h"
#include "device/counting.h"
#include "pellucid/base/decisions.h"
#include "pellucid/device/disk_cache.h"

namespace pellucid {
namespace {

constexpr std::size_t kKernelsInMemory = 2048;

LruCache<std::string, ModulePtr>& memory_cache() {
  return lasting([] { return LruCache<std::string, ModulePtr>(kKernelsInMemory); });
}

// On disk, a kernel's entry holds the key of its batch's entry, and that holds the binary.
std::string pack(const Binary& binary) {
  return fmt::format("{}\n{}{}", binary.report.size(), binary.report, binary.code);
}

std::optional<Binary> unpack(std::string_view bytes) {
  std::size_t length = 0;
  const std::size_t line = bytes.find('\n');
  if (line == std::string_view::npos) return std::nullopt;
  if (std::from_chars(bytes.data(), bytes.data() + line, length).ec != std::errc{}) return std::nullopt;
  bytes.remove_prefix(line + 1);
  if (length > bytes.size()) return std::nullopt;
  return Binary{.code = std::string(bytes.substr(length)), .report = std::string(bytes.substr(0, length))};
}

/// One distinct source.
struct Wanted {
  std::string key;
  const std::string* source = nullptr;
  ModulePtr module;
};
using Batch = std::vector<Wanted*>;

/// Few enough batches to start the toolchain rarely, and one for each thread, with about as much source in each.
std::vector<Batch> split(Batch all, std::size_t limit, std::size_t threads) {
  std::ranges::sort(all, std::greater(),
                    [](const Wanted* each) { return std::pair(each->source->size(), std::string_view(each->key)); });
  std::vector<Batch> batches(std::max(std::min(all.size(), threads), (all.size() + limit - 1) / limit));
  std::vector<std::size_t> loads(batches.size());
  for (Wanted* each : all) {
    const auto lightest = static_cast<std::size_t>(std::ranges::min_element(loads) - loads.begin());
    batches[lightest].push_back(each);
    loads[lightest] = batches[lightest].size() == limit ? SIZE_MAX : loads[lightest] + each->source->size();
  }
  return batches;
}

class Loader {
 public:
  explicit Loader(Device& device) : device_(&device) {}

  ModulePtr from_disk(const std::string& key) {
    const auto batch = disk_.read(key);
    if (!batch || batch->size() != kDigestLength) return nullptr;
    const auto [place, fresh] = batches_.try_emplace(*batch);
    if (!fresh) return place->second;
    const auto bytes = disk_.read(*batch);
    const auto binary = bytes ? unpack(*bytes) : std::nullopt;
    try {
      if (binary) place->second = load(*binary);
    } catch (const DeviceError& error) {
      note_uncached("a cached binary", error.what());
    }
    return place->second;
  }

  void compile(const Batch& missing) {
    const Renderer& renderer = device_->renderer();
    const int threads = thread_count();
    const std::vector<Batch> batches = split(missing, std::max<std::size_t>(renderer.batch_limit(), 1), threads);
    std::vector<std::optional<std::string>> problems(batches.size());
    run_in_parallel(batches.size(), threads, [&](std::size_t i) {
      std::string source;
      for (const Wanted* each : batches[i]) source += *each->source + "\n";
      const Binary binary = renderer.compile(source);
      counting::kernels_compiled += batches[i].size();
      const ModulePtr module = load(binary);
      for (Wanted* each : batches[i]) each->module = module;
      problems[i] = store(batches[i], pack(binary));
    });
    const auto problem = std::ranges::find_if(problems, [](const auto& each) { return each.has_value(); });
    if (problem != problems.end()) note_uncached("keeping them on disk", **problem);
  }

 private:
  [[nodiscard]] ModulePtr load(const Binary& binary) const {
    return std::make_shared<CachedModule>(CachedModule{device_->backend().load(binary), binary.report});
  }

  [[nodiscard]] std::optional<std::string> store(const Batch& batch, const std::string& bytes) const {
    const std::string key = digest({"batch", bytes});
    std::optional<std::string> problem = disk_.write(key, bytes);
    for (const Wanted* each : batch) {
      if (!problem) problem = disk_.write(each->key, key);
    }
    if (!problem) disk_.trim_now_and_then(bytes.size());
    return problem;
  }

  void note_uncached(std::string instead_of, std::string because) const {
    publish({.site = "cache",
             .op = device_->name(),
             .chose = "to compile kernels afresh",
             .instead_of = std::move(instead_of),
             .because = std::move(because),
             .slow_path = true});
  }

  Device* device_;
  DiskCache disk_ = DiskCache::standard();
  std::map<std::string, ModulePtr> batches_;
};

}  // namespace

std::vector<ModulePtr> modules_for(std::span<const AdmittedKernel> kernels, Device& device) {
  const std::string identity = device.renderer().identity();
  if (identity.empty()) {
    return {kernels.size(), std::make_shared<CachedModule>(CachedModule{device.backend().load({}), {}})};
  }

  std::vector<std::string> keys;
  std::map<std::string, Wanted> wanted;
  Loader loader(device);
  Batch missing;
  for (const AdmittedKernel& each : kernels) {
    const std::string& key = keys.emplace_back(digest({identity, each.program().name, each.kernel().source}));
    const auto [place, fresh] = wanted.try_emplace(key, Wanted{key, &each.kernel().source, nullptr});
    if (!fresh) continue;
    ModulePtr& module = place->second.module;
    module = memory_cache().find(device.name() + key).value_or(nullptr);
    if (!module) module = loader.from_disk(key);
    if (!module) missing.push_back(&place->second);
  }
  if (!missing.empty()) loader.compile(missing);

  std::vector<ModulePtr> modules;
  for (const std::string& key : keys)
    memory_cache().insert(device.name() + key, modules.emplace_back(wanted.at(key).module));
  return modules;
}

}  // namespace pellucid
