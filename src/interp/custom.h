#pragma once

#include "interp/strided.h"

namespace pellucid::interp {

/// Runs the Grid of a custom kernel with all its threads, as run_program() runs a program.
void run_threads(const ir::Node& grid, int subgroup, std::span<const Memory> buffers, const ir::Bindings& bindings,
                 const Options& options);

/// The value of an Output, given those of its kernel's tensors.
Strided run_custom(const ir::Node& output, std::span<const Strided> tensors, const ir::Bindings& bindings,
                   const Options& options);

}  // namespace pellucid::interp
