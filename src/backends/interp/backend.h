#pragma once

#include "pellucid/device/backend.h"

namespace pellucid::interp {

/// With no name or a number, the strict interpreter, which evaluates the tensor stage as it is. With the name of a
/// target, a device that compiles for that target and interprets each program.
std::unique_ptr<Backend> open_backend(std::string_view target);

}  // namespace pellucid::interp
