#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "base/join.h"
#include "base/lasting.h"
#include "base/lru_cache.h"
#include "device/counting.h"
#include "ops/collectives.h"
#include "pellucid/base/decisions.h"
#include "pellucid/device/backend.h"
#include "pellucid/device/group.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "runtime/executables.h"
#include "runtime/staged.h"

namespace pellucid {
namespace {

constexpr std::size_t kExecutablesInMemory = 512;

thread_local int forbidding_scopes = 0;

struct Key {
  ir::Node outputs;
  Device* device = nullptr;
  int threads = 0;  ///< set_threads() changes the target of a device that computes on the host.
  ExecutableOptions options;

  bool operator==(const Key&) const = default;
};

struct KeyHash {
  std::size_t operator()(const Key& key) const { return key.outputs.hash(); }
};

struct Entry {
  Key key;
  std::uint64_t outline = 0;
  ExecutablePtr executable;
};
using EntryPtr = std::shared_ptr<const Entry>;

LruCache<Key, EntryPtr, KeyHash>& cache() {
  return lasting([] { return LruCache<Key, EntryPtr, KeyHash>(kExecutablesInMemory); });
}

/// A hash of the ops alone, so that one computation has one outline at every shape, type and constant.
std::uint64_t outline_of(const ir::Node& outputs) {
  std::uint64_t hash = 0;
  for (const ir::Node& node : ir::toposort(outputs)) {
    if (node.is(ir::Op::Const) || node.is(ir::Op::Tuple) || node.dtype() == DType::Index) continue;
    hash = (hash ^ static_cast<std::uint64_t>(node.op())) * 0x100000001b3;
  }
  return hash;
}

std::string type_text(const ir::Node& param) {
  std::vector<std::string> extents;
  for (const ir::Node& extent : param.shape()) {
    const auto fixed = ir::integer_of(extent);
    extents.push_back(fixed ? std::to_string(*fixed) : fmt::format("{}..{}", extent.min(), extent.max()));
  }
  return fmt::format("{}[{}]", name_of(param.dtype()), joined(extents));
}

std::string difference(const Key& before, const Key& now) {
  const ir::Nodes old_inputs = ir::find_all(before.outputs, ir::Op::Param);
  const ir::Nodes new_inputs = ir::find_all(now.outputs, ir::Op::Param);
  const auto [was, is] = std::ranges::mismatch(old_inputs, new_inputs);
  if (was != old_inputs.end() && is != new_inputs.end()) {
    return fmt::format("input {} is {} and was {}", is->number(), type_text(*is), type_text(*was));
  }
  if (before.outputs != now.outputs) return "a constant or an axis in the graph changed";
  if (before.threads != now.threads)
    return fmt::format("there are {} threads and were {}", now.threads, before.threads);
  if (before.options.numerics != now.options.numerics) return "the numerics policy changed";
  return "other inputs may be overwritten";
}

/// Why a graph that is like an earlier one needs an executable of its own.
std::optional<std::string> cause_of_recompilation(const Entry& fresh) {
  const std::vector<EntryPtr> entries = cache().values();
  const auto like = std::find_if(entries.rbegin(), entries.rend(), [&](const EntryPtr& entry) {
    return entry->outline == fresh.outline && entry->key.device == fresh.key.device;
  });
  return like == entries.rend() ? std::nullopt : std::optional(difference((*like)->key, fresh.key));
}

}  // namespace

ForbidCompilation::ForbidCompilation() { ++forbidding_scopes; }
ForbidCompilation::~ForbidCompilation() { --forbidding_scopes; }

void check_compilation_allowed(const std::string& cause) {
  if (forbidding_scopes > 0)
    fail<Error>("compilation is forbidden here, and the graph is not compiled yet: {}. Warm it up first.", cause);
}

ExecutablePtr make_executable(const ir::Node& outputs, Device& device, const ExecutableOptions& options) {
  if (!outputs || !outputs.is(ir::Op::Tuple)) fail<ValueError>("make_executable: the outputs must be a Tuple");
  Entry entry{.key = {outputs, &device, device.uses_host_memory() ? thread_count() : 0, options}};
  if (const auto found = cache().find(entry.key)) return (*found)->executable;

  const StandardFloats floats;
  entry.outline = outline_of(outputs);
  const auto cause = cause_of_recompilation(entry);
  check_compilation_allowed(cause.value_or("none like it has run"));
  if (cause) {
    publish({.site = "recompilation",
             .op = device.name(),
             .chose = "a new executable",
             .instead_of = "the one for the same ops",
             .because = *cause});
  }

  if (is_group(device)) {
    entry.executable = make_partitioned(outputs, device, options);
  } else if (std::ranges::any_of(ir::toposort(outputs), ops::crosses_processes)) {
    entry.executable = make_staged(outputs, device, options);
  } else if (device.backend().traits().evaluates_graphs) {
    entry.executable = make_evaluation(outputs, device);
  } else {
    entry.executable = make_planned(outputs, device, options);
  }
  ++counting::graphs_compiled;
  cache().insert(entry.key, std::make_shared<Entry>(entry));
  return entry.executable;
}

const BufferPtr& checked_input(std::span<const BufferPtr> inputs, std::size_t slot, const Device& device, DType dtype,
                               std::int64_t elements) {
  if (slot >= inputs.size() || !inputs[slot]) fail<ValueError>("the call gives no buffer for input {}", slot);
  const Buffer& input = *inputs[slot];
  if (&input.device() != &device) {
    fail<ValueError>("input {} is on {}, and the call runs on {}", slot, input.device().name(), device.name());
  }
  if (input.dtype() != dtype || input.size() < elements) {
    fail<ValueError>("input {} has {} elements of {}, and the call needs {} of {}", slot, input.size(),
                     name_of(input.dtype()), elements, name_of(dtype));
  }
  return inputs[slot];
}

ir::Node element_count(const ir::Node& tensor) {
  ir::Node count = ir::index(1);
  for (const ir::Node& extent : tensor.shape()) count = ir::binary(ir::Op::Mul, count, extent);
  return count;
}

}  // namespace pellucid
