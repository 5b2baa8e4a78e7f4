#pragma once

#include "pellucid/compile/compile.h"

namespace pellucid {

/// What a call's symbols must meet so that every slice of the graph lies within its tensor, where bounds alone do
/// not show it.
std::vector<Requirement> requirements_of(const ir::Node& outputs);

}  // namespace pellucid
