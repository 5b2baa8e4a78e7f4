#pragma once

#include <string>

#include "pellucid/ir/program.h"
#include "pellucid/target/target.h"

namespace pellucid::render {

/// The source of a program in its target's language, as CompiledKernel describes it.
std::string render(const ir::Program& program, const Target& target);

std::string render_c(const ir::Program& program);
std::string render_cuda(const ir::Program& program, const Target& target);
/// A CUDA kernel whose source has this instruction may be launched before the one ahead of it has ended.
inline constexpr std::string_view kWaitForEarlierLaunches = "griddepcontrol.wait;";
/// Throws ValueError for what Metal lacks, such as float64.
std::string render_metal(const ir::Program& program);

}  // namespace pellucid::render
