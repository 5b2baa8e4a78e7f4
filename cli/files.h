#pragma once

#include <string>
#include <string_view>

namespace pellucid::cli {

/// Both throw FileError with the path and the system's reason.
std::string read_text(const std::string& path);
void write_text(const std::string& path, std::string_view text);

}  // namespace pellucid::cli
