#pragma once

#include <string>

namespace pellucid::cli {

/// Throws FileError with the path and the system's reason.
std::string read_text(const std::string& path);

/// Makes the folders above it too.
void make_folder(const std::string& path);

}  // namespace pellucid::cli
