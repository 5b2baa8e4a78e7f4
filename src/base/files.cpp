#include "pellucid/base/files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <optional>

#include "base/atomic_file.h"
#include "base/fail.h"

namespace pellucid {
namespace {

std::string label_of(const std::string& path, std::string_view what) {
  return what.empty() ? path : fmt::format("{} to {}", what, path);
}

/// The regular file, which need not exist, at the end of a path's symbolic links. Nothing if the path is to be written
/// in place.
std::optional<std::string> file_to_replace(std::string path, const std::string& label) {
  posix::refuse_nul(path);
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  // This also refuses a loop of links.
  if (!exists && (errno != ENOENT || path.empty())) posix::fail_to("write", label);
  if (exists && S_ISDIR(status.st_mode)) fail<FileError>("cannot write {}: it is a folder", label);
  if (exists && !S_ISREG(status.st_mode)) return std::nullopt;

  for (std::string target(PATH_MAX, '\0');;) {
    const ssize_t length = readlink(path.c_str(), target.data(), target.size());
    if (length <= 0) return path;
    // A link in /proc stands for an open descriptor, which would keep the old file.
    const std::string folder = posix::folder_of(path);
    if (struct statfs system{}; statfs(folder.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC)
      return std::nullopt;
    path = (target.starts_with('/') ? "" : folder + "/") + target.substr(0, length);
  }
}

}  // namespace

void write_text(const std::string& path, std::string_view text, std::string_view what) {
  const std::string label = label_of(path, what);
  if (const std::optional<std::string> replaced = file_to_replace(path, label)) {
    AtomicFile file(*replaced, AtomicFile::Use::Lasting, label);
    file.append(text);
    file.commit();
  } else if (!posix::write_all(posix::Descriptor(open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC)), text)) {
    posix::fail_to("write", label);
  }
}

void check_can_write(const std::string& path, std::string_view what) {
  const std::string label = label_of(path, what);
  if (const std::optional<std::string> replaced = file_to_replace(path, label)) {
    const AtomicFile dropped(*replaced, AtomicFile::Use::Lasting, label);
  } else if (access(path.c_str(), W_OK) != 0) {  // Opening and closing a pipe would end its reader's input.
    posix::fail_to("write", label);
  }
}

}  // namespace pellucid
