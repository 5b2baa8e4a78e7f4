#pragma once

#include "pellucid/device/backend.h"

namespace pellucid::cpu {

/// `which` is empty or a number for the best instruction set that the processor has, or names a lesser one, such as
/// "x86-avx2".
std::unique_ptr<Backend> open_backend(std::string_view which);

}  // namespace pellucid::cpu
