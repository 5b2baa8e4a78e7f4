#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>

#include "base/fail.h"

namespace pellucid {
namespace {

constexpr const char* kOwnFiles = "/proc/self/fd";
constexpr std::string_view kTemporaryStart = ".pellucid-";
constexpr std::string_view kTemporaryEnd = ".tmp";

// The clock keeps the name apart from one that a killed process with the same id left behind.
std::string temporary_beside(const std::string& path) {
  static std::atomic<unsigned> count = 0;
  return fmt::format("{}/{}{}-{}-{:x}{}", posix::folder_of(path), kTemporaryStart, getpid(), count++,
                     std::chrono::system_clock::now().time_since_epoch().count(), kTemporaryEnd);
}

}  // namespace

AtomicFile::AtomicFile(std::string path, Use use, std::string label)
    : path_(std::move(path)),
      use_(use),
      label_(std::move(label)),
      temporary_(temporary_beside(path_)),
      file_(create()) {}

int AtomicFile::create() {
  posix::refuse_nul(path_);
  struct stat replaced{};
  const bool inherits = use_ == Use::Lasting && stat(path_.c_str(), &replaced) == 0;
  if (inherits && !S_ISREG(replaced.st_mode)) fail<FileError>("cannot write {}: it is not a regular file", label_);
  const mode_t mode = inherits ? replaced.st_mode & 0777 : use_ == Use::Cache ? 0600 : 0666;
  const bool can_be_linked = access(kOwnFiles, X_OK) == 0;
  int descriptor = can_be_linked ? open(posix::folder_of(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode) : -1;
  has_name_ = descriptor < 0;
  if (has_name_) descriptor = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0) posix::fail_to("write", label_);
  if (inherits) fchmod(descriptor, mode);  // The umask has no say over a file that is there.
  return descriptor;
}

AtomicFile::~AtomicFile() {
  if (has_name_) unlink(temporary_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  if (!posix::write_all(file_, bytes)) posix::fail_to("write", label_);
}

void AtomicFile::sync() {
  if (use_ == Use::Lasting && fsync(file_.get()) != 0 && errno != EINVAL) posix::fail_to("write", label_);
}

void AtomicFile::commit() {
  sync();
  const std::string own = fmt::format("{}/{}", kOwnFiles, file_.get());
  if (!has_name_ && linkat(AT_FDCWD, own.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0)
    posix::fail_to("write", label_);
  has_name_ = true;
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) posix::fail_to("write", label_);
  has_name_ = false;
}

bool AtomicFile::is_temporary(std::string_view name) {
  return name.starts_with(kTemporaryStart) && name.ends_with(kTemporaryEnd);
}

}  // namespace pellucid
