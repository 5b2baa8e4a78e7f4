#include "tensor/canonical.h"

#include <algorithm>
#include <mutex>

#include "base/fail.h"
#include "base/lasting.h"
#include "ops/calls.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

constexpr int kChangesBeforeLifting = 2;
constexpr std::size_t kMaxLifted = 64;  // Each is an argument of a kernel.
constexpr std::size_t kMaxSkeletons = 1024;

/// A constant that could be a symbol: the node itself or, with an axis, its start along that axis.
struct Site {
  Node node;
  int axis = -1;
  ir::Scalar value;
};

bool is_liftable_number(const Node& node) {
  if (!node.is(Op::Const) || node.dtype() == DType::Index || node.dtype() == DType::Bool) return false;
  if (is_float(node.dtype())) return !is_half(node.dtype());
  return node.bounds().within(ir::bounds_of(DType::Int32));
}

std::optional<std::size_t> starts_of(const Node& node) {
  if (!node.is(Op::Slice) && !node.is(Op::Update)) return std::nullopt;
  if (std::ranges::any_of(node.as<Ints>(), [](std::int64_t step) { return step < 0; })) return std::nullopt;
  return node.is(Op::Slice) ? 1 : 2;
}

/// Lists the sites, and hashes the rest of the graph. A collision costs speed only, so arguments are left out.
std::uint64_t find_sites(const Node& outputs, std::vector<Site>& sites) {
  ir::NodeMap<std::uint64_t> hashes;
  for (const Node& node : ir::toposort(outputs)) {
    std::uint64_t hash = static_cast<std::uint64_t>(node.op()) << 8 | static_cast<std::uint64_t>(node.dtype());
    const std::optional<std::size_t> starts = starts_of(node);
    for (std::size_t i = 0; i < node.size(); ++i) {
      if (i != starts) hash = (hash ^ hash >> 29 ^ hashes.at(node[i])) * 0x9e3779b97f4a7c15ULL;
    }
    for (int axis = 0; starts && axis < node.rank(); ++axis) {
      sites.push_back({node, axis, ir::scalar_of(node[*starts][axis])});
    }
    if (is_liftable_number(node)) {
      sites.push_back({node, -1, ir::scalar_of(node)});
    } else if (node.size() == 0) {
      hash = node.hash();
    }
    hashes.emplace(node, hash);
  }
  return hashes.at(outputs);
}

/// Notes the values of the sites, and keeps those that have changed often enough.
void keep_changing(std::uint64_t skeleton, std::vector<Site>& sites) {
  struct History {
    ir::Scalar last;
    int changes = 0;
  };
  auto& skeletons = lasting([] { return std::unordered_map<std::uint64_t, std::vector<History>>(); });

  std::vector<Op> newly_changing;
  std::unique_lock lock(lasting([] { return ForkSafeMutex(); }));
  if (skeletons.size() >= kMaxSkeletons && !skeletons.contains(skeleton)) skeletons.clear();
  std::vector<History>& histories = skeletons[skeleton];
  std::vector<Site> changing;
  for (std::size_t i = 0; i < sites.size(); ++i) {
    if (i == histories.size()) histories.push_back({sites[i].value});
    History& history = histories[i];
    if (history.changes < kChangesBeforeLifting && std::exchange(history.last, sites[i].value) != sites[i].value &&
        ++history.changes == kChangesBeforeLifting) {
      newly_changing.push_back(sites[i].node.op());
    }
    if (history.changes == kChangesBeforeLifting && changing.size() < kMaxLifted) changing.push_back(sites[i]);
  }
  lock.unlock();
  sites = std::move(changing);
  for (const Op op : newly_changing) {
    publish({.site = "constant",
             .op = std::string(ir::name_of(op)),
             .chose = "a run-time scalar",
             .instead_of = "a constant in the kernel",
             .because = "it keeps changing between graphs that are otherwise equal"});
  }
}

Node symbol_for(const Site& site, const std::string& name) {
  const Node& node = site.node;
  if (site.axis < 0 && is_float(node.dtype())) return {Op::Symbol, node.dtype(), {}, ir::SymbolInfo{name}};
  if (site.axis < 0) return ir::cast(ir::symbol(name, INT32_MIN, INT32_MAX), node.dtype());
  const std::int64_t count = (node.is(Op::Slice) ? node : node[1]).shape()[site.axis].number();
  const std::int64_t reach = count == 0 ? 0 : (count - 1) * node.as<Ints>()[site.axis] + 1;
  return ir::symbol(name, 0, node[0].shape()[site.axis].number() - reach);
}

Canonical with_params(const Node& outputs, bool& annotated) {
  Canonical canonical;
  canonical.outputs = ir::transform(outputs, [&](const Node& node, Nodes sources) {
    annotated = annotated || ops::is_annotation(node);
    if (!node.is(Op::Buffer) && !node.is(Op::Param)) return node.with_sources(std::move(sources));
    canonical.inputs.push_back(node);
    return ir::param(static_cast<int>(canonical.inputs.size()) - 1, node.dtype(), node.shape());
  });
  return canonical;
}

}  // namespace

// Annotations number their variables anew in each call, which would make every graph a new one to the caches.
Canonical number_inputs(const Node& outputs) {
  bool annotated = false;
  Canonical canonical = with_params(outputs, annotated);
  if (annotated) canonical = with_params(ops::without_annotations(outputs), annotated);
  return canonical;
}

Node lift_changing_constants(const Node& outputs, ir::Bindings& bindings) {
  std::vector<Site> sites;
  const std::uint64_t skeleton = find_sites(outputs, sites);
  keep_changing(skeleton, sites);
  if (sites.empty()) return outputs;
  return ir::transform(outputs, [&](const Node& node, Nodes sources) {
    for (std::size_t i = 0; i < sites.size(); ++i) {
      if (sites[i].node != node) continue;
      const std::string name = fmt::format("_c{}", i);
      bindings[name] = sites[i].value;
      const std::optional<std::size_t> position = starts_of(node);
      if (!position) return symbol_for(sites[i], name);
      Nodes starts = sources[*position].sources();
      starts[sites[i].axis] = symbol_for(sites[i], name);
      sources[*position] = ir::tuple(std::move(starts));
    }
    return node.with_sources(std::move(sources));
  });
}

}  // namespace pellucid
