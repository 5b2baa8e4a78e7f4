#pragma once

#include <string>
#include <string_view>

/// Writing to a path that a user has named. A failure is a FileError with the path, the system's reason and `what`,
/// such as "the plans".
namespace pellucid {

/// Replaces the file whole or not at all, also one that a symbolic link leads to. A device, a pipe and an open
/// descriptor such as /dev/stdout are written in place.
void write_text(const std::string& path, std::string_view text, std::string_view what = {});

/// Throws if write_text() could not begin, and writes nothing.
void check_can_write(const std::string& path, std::string_view what = {});

}  // namespace pellucid
