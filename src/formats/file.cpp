#include "formats/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/atomic_file.h"
#include "base/fail.h"
#include "base/mappings.h"
#include "pellucid/base/interrupts.h"

namespace pellucid::formats {
namespace {

using posix::fail_to;
using posix::refuse_nul;

template <class Call>
auto until_not_interrupted(const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

bool has_type(const std::string& path, mode_t type) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && (status.st_mode & S_IFMT) == type;
}

}  // namespace

File::File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

File File::to_read(const std::string& path) {
  refuse_nul(path);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_to("open", path);
  File file(descriptor, path);
  if (!is_file(path)) fail<FileError>("cannot read {}: it is not a regular file", path);
  return file;
}

File File::to_append(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_to("write", path);
  return {descriptor, path};
}

std::uint64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_.get(), &status) != 0) fail_to("read", path_);
  return status.st_size;
}

void File::read(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = until_not_interrupted(
        [&] { return ::pread(descriptor_.get(), into.data(), into.size(), static_cast<off_t>(offset)); });
    if (count < 0) fail_to("read", path_);
    if (count == 0) fail<FileError>("{} was cut short while it was being read", path_);
    offset += count;
    into = into.subspan(count);
  }
}

std::string File::read(std::uint64_t offset, std::size_t size) const {
  std::string bytes(size, '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::shared_ptr<std::byte> File::map(std::uint64_t offset, std::size_t size) const {
  return map_file(descriptor_.get(), offset, size);
}

void File::append(std::string_view bytes) {
  if (!posix::write_all(descriptor_, bytes)) fail_to("write", path_);
}

void File::clear() {
  if (::ftruncate(descriptor_.get(), 0) != 0) fail_to("write", path_);
}

void File::sync() {
  if (::fsync(descriptor_.get()) != 0 && errno != EINVAL) fail_to("write", path_);
}

void File::lock() {
  constexpr useconds_t kPause = 25'000;
  while (::flock(descriptor_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) fail_to("lock", path_);
    ::usleep(kPause);
    check_interrupt();
  }
}

void File::unlock() { ::flock(descriptor_.get(), LOCK_UN); }

bool is_file(const std::string& path) { return has_type(path, S_IFREG); }

bool is_folder(const std::string& path) { return has_type(path, S_IFDIR); }

void make_folders(const std::string& path) {
  refuse_nul(path);
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string folder = path.substr(0, end);
    if (!is_folder(folder) && ::mkdir(folder.c_str(), 0777) != 0 && (errno != EEXIST || !is_folder(folder))) {
      fail_to("create the folder", folder);
    }
  }
}

void rename_file(const std::string& from, const std::string& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_to("write", to);
}

std::string read_file(const std::string& path, std::uint64_t limit) {
  const File file = File::to_read(path);
  const std::uint64_t size = file.size();
  if (size > limit) fail<FileError>("{} has {} bytes, and the limit for such a file is {}", path, size, limit);
  std::string contents = file.read(0, size);
  refuse_lfs_pointer(path, contents);
  return contents;
}

void write_file(const std::string& path, std::string_view contents) {
  AtomicFile file(path);
  file.append(contents);
  file.commit();
}

void refuse_lfs_pointer(const std::string& path, std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    fail<FileError>("{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.", path);
  }
}

void refuse_known_format(const std::string& path, std::string_view start, std::string_view wanted) {
  refuse_lfs_pointer(path, start);
  if (start.starts_with("PK\x03\x04") || (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)) {
    fail<FileError>(
        "{} is a pickle or a zip archive, as torch.save and numpy.savez write, not {}. Loading a pickle can run code, "
        "so convert it first.",
        path, wanted);
  }
  if (start.starts_with("GGUF")) fail<FileError>("{} is a GGUF file, not {}", path, wanted);
  if (start.starts_with("\x93NUMPY")) fail<FileError>("{} is a NumPy file, not {}", path, wanted);
  if (start.starts_with('<')) fail<FileError>("{} is a web page, not {}. Download it again.", path, wanted);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         std::none_of(name.begin(), name.end(), [](unsigned char c) { return c == '/' || c < ' '; });
}

std::string quoted(std::string_view text) {
  constexpr std::size_t kLongest = 160;
  std::size_t end = std::min(text.size(), kLongest);
  while (end > 0 && end < text.size() && (text[end] & 0xC0) == 0x80) --end;
  std::string result = "\"";
  for (const unsigned char c : text.substr(0, end)) {
    result += c < ' ' || c == 0x7F ? fmt::format("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  }
  return result + (end < text.size() ? "...\"" : "\"");
}

}  // namespace pellucid::formats
