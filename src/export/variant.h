#pragma once

#include <string>
#include <vector>

#include "export/interface.h"
#include "export/toolchain.h"
#include "export/weights.h"

namespace pellucid::exporting {

/// What the variants for all targets add to.
struct Sources {
  CFormulas formulas;
  WeightsFile weights;
  std::string tables;
  std::vector<SourceFile> files;

  /// The most that any kernel or variant has, and at least 1, since they size arrays.
  std::size_t buffers = 1;
  std::size_t scalars = 1;
  std::size_t views = 1;
  std::size_t regions = 1;
};

/// Compiles the call for a target, and defines its pel_variant as `prefix`.
void add_variant(const BoundGraph& call, const Interface& interface, const Machine& machine, const std::string& prefix,
                 Sources& sources);

}  // namespace pellucid::exporting
