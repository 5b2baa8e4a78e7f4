#pragma once

#include <string>
#include <string_view>

namespace pellucid::cli {

/// Both throw FileError with the path and the system's reason.
std::string read_text(const std::string& path);
void write_text(const std::string& path, std::string_view text);

/// Makes the folders above it too.
void make_folder(const std::string& path);

}  // namespace pellucid::cli
