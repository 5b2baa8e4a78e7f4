#pragma once

#include <functional>
#include <string_view>

#include "pellucid/ir/program.h"
#include "pellucid/target/target.h"

namespace pellucid::lower {

/// Sees the result of each pass, which meets full_spec(). It may be empty.
using Observer = std::function<void(std::string_view pass, const ir::Node& root)>;

/// Turns a tile-stage Grid into the program that each thread runs. `buffers` are the kernel's Params, by slot.
/// Takes a grid that meets tile_spec(). The instructions meet program_spec().
ir::Program lower(const ir::Node& grid, const ir::Nodes& buffers, const Target& target, const Observer& after_pass);

}  // namespace pellucid::lower
