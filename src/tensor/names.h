#pragma once

#include <string_view>

#include "pellucid/runtime/origins.h"

namespace pellucid {

bool has_name_scope();

/// Gives the op and this thread's NameScopes to each node of `result` that has no origin yet.
void note_origin(std::string_view op, const ir::Node& result, Origins& origins);

}  // namespace pellucid
