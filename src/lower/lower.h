#pragma once

#include "pellucid/ir/program.h"
#include "pellucid/target/target.h"

namespace pellucid::lower {

/// Turns a tile-stage Grid into the program that each thread runs. `buffers` are the kernel's Params, by slot.
/// Takes a grid that meets tile_spec(). The instructions meet program_spec().
ir::Program lower(const ir::Node& grid, const ir::Nodes& buffers, const Target& target);

}  // namespace pellucid::lower
