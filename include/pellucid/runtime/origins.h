#pragma once

#include <string>
#include <vector>

#include "pellucid/ir/graph.h"

namespace pellucid {

struct Launch;

/// For the nodes of a graph, the user's op that each is part of, such as "h.3.mlp.c_fc: linear". It lies beside the
/// graph rather than in it, so that names never keep equal graphs from sharing an executable.
using Origins = ir::NodeMap<std::string>;

/// While one exists, it describes the graph that its thread runs.
class OriginsScope {
 public:
  explicit OriginsScope(const Origins* origins);
  ~OriginsScope();
  OriginsScope(const OriginsScope&) = delete;
  OriginsScope& operator=(const OriginsScope&) = delete;

 private:
  const Origins* outer_;
};

/// The user's ops that were fused into a launch of that graph, each once. Empty outside a scope.
std::vector<std::string> origins_of(const Launch& launch);

}  // namespace pellucid
