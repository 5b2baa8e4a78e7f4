#include "pellucid/runtime/origins.h"

#include <algorithm>

#include "pellucid/compile/compile.h"

namespace pellucid {
namespace {

thread_local const Origins* current = nullptr;

}  // namespace

OriginsScope::OriginsScope(const Origins* origins) : outer_(std::exchange(current, origins)) {}

OriginsScope::~OriginsScope() { current = outer_; }

std::vector<std::string> origins_of(const Launch& launch) {
  std::vector<std::string> names;
  if (current == nullptr) return names;
  for (const ir::Node& node : launch.fused) {
    const auto found = current->find(node);
    if (found != current->end() && std::ranges::count(names, found->second) == 0) names.push_back(found->second);
  }
  return names;
}

}  // namespace pellucid
