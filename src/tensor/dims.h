#pragma once

#include <string_view>

#include "pellucid/tensor/jit.h"

namespace pellucid {

/// Whether a Dim may have that name.
bool is_identifier(std::string_view name);

/// Throws a ValueError that begins with `op` for a Dim with a bad name or bounds, and for two that disagree.
void check_dims(std::string_view op, const JitOptions& options);

}  // namespace pellucid
