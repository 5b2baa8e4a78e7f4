#pragma once

#include <string>

#include "pellucid/tensor/tensor.h"

namespace pellucid {

/// Reads NumPy's format, of any version, order and byte order. Throws FileError for a malformed file, and for a type
/// that no tensor has.
Tensor load_npy(const std::string& path, const std::string& device = {});

/// Replaces the file atomically. The format has no bfloat16, so that is written as float32.
void save_npy(const std::string& path, const Tensor& tensor);

}  // namespace pellucid
