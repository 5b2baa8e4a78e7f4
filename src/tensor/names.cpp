#include "tensor/names.h"

#include "pellucid/tensor/names.h"

namespace pellucid {
namespace {

thread_local std::string path;

}  // namespace

NameScope::NameScope(std::string_view name) : outer_length_(path.size()) {
  if (!path.empty() && !name.empty()) path += '.';
  path += name;
}

NameScope::~NameScope() { path.resize(outer_length_); }

bool has_name_scope() { return !path.empty(); }

void note_origin(std::string_view op, const ir::Node& result, Origins& origins) {
  const std::string name = path + (path.empty() ? "" : ": ") + std::string(op);
  for (const ir::Node& node : ir::toposort(result, [&](const ir::Node& node) { return !origins.contains(node); })) {
    origins.emplace(node, name);
  }
}

}  // namespace pellucid
