#pragma once

#include "pellucid/compile/compile.h"

namespace pellucid {

/// What compile() gives. It comes from the disk cache if this very build of Pellucid has been asked the same before.
Compiled compile_or_load(const ir::Node& outputs, const Target& target, const CompileOptions& options);

}  // namespace pellucid
