#include "pellucid/device/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <tuple>

#include "base/atomic_file.h"
#include "base/digest.h"
#include "base/fail.h"
#include "base/posix.h"
#include "pellucid/base/switches.h"

namespace pellucid {
namespace {

// An entry is this line, then the digest of its key and value, then the value.
constexpr std::string_view kHeader = "pellucid cache 1\n";
constexpr std::string_view kEntrySuffix = ".entry";
constexpr std::int64_t kDefaultMiB = 1024;
constexpr std::size_t kBytesBetweenTrims = std::size_t{4} << 20;
constexpr std::time_t kAbandonedSeconds = 3600;

struct File {
  std::string path;
  timespec used{};
  std::uint64_t bytes = 0;
  bool partial = false;
};

bool is_key(std::string_view text) {
  return text.size() == kDigestLength && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string path_of(const std::string& folder, std::string_view key) {
  if (!is_key(key)) fail<ValueError>("\"{}\" is not a key of the kernel cache", key);
  return fmt::format("{}/{}{}", folder, key, kEntrySuffix);
}

/// Only the cache's own files, since the folder may be one that the user keeps other things in.
std::vector<File> files_in(const std::string& folder) {
  std::vector<File> files;
  for (const std::string& name : posix::list_folder(folder)) {
    const std::string_view key = std::string_view(name).substr(0, kDigestLength);
    const bool entry = is_key(key) && std::string_view(name).substr(key.size()) == kEntrySuffix;
    File file{.path = folder + "/" + name, .partial = AtomicFile::is_temporary(name)};
    struct stat status{};
    if ((!entry && !file.partial) || lstat(file.path.c_str(), &status) != 0) continue;
    file.used = status.st_mtim;
    file.bytes = static_cast<std::uint64_t>(status.st_size);
    files.push_back(std::move(file));
  }
  return files;
}

void make_folders(const std::string& path) {
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), 0700);
  }
}

/// Entries are code that will run, so nobody else may be able to plant one.
bool is_trusted(const struct stat& status) {
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

DiskCache::DiskCache(std::string folder, std::uint64_t limit_bytes)
    : folder_(std::move(folder)), limit_bytes_(limit_bytes) {
  struct stat status{};
  if (folder_.empty()) {
    problem_ = "there is no home folder, and PELLUCID_CACHE_DIR is not set";
  } else if (limit_bytes_ == 0) {
    problem_ = "its size limit is 0";
  } else if (stat(folder_.c_str(), &status) == 0 && !is_trusted(status)) {
    problem_ = "other users can write to " + folder_;
  }
}

DiskCache DiskCache::standard() {
  const auto limit = static_cast<std::uint64_t>(integer_switch("PELLUCID_CACHE_MB", 0, 1 << 30).value_or(kDefaultMiB));
  std::string folder;
  if (const auto chosen = text_switch("PELLUCID_CACHE_DIR")) {
    folder = *chosen + "/kernels";
  } else if (const auto caches = text_switch("XDG_CACHE_HOME"); caches && caches->starts_with('/')) {
    folder = *caches + "/pellucid/kernels";
  } else if (const auto home = text_switch("HOME")) {
    folder = *home + "/.cache/pellucid/kernels";
  }
  return {std::move(folder), limit << 20};
}

std::optional<std::string> DiskCache::read(std::string_view key) const {
  if (!problem_.empty()) return std::nullopt;
  const posix::Descriptor file(open(path_of(folder_, key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0 || !is_trusted(status)) return std::nullopt;
  std::optional<std::string> bytes = posix::read_all(file);
  const std::size_t start = kHeader.size() + kDigestLength;
  if (!bytes || bytes->size() < start || !bytes->starts_with(kHeader)) return std::nullopt;
  const std::string_view whole = *bytes;
  if (whole.substr(kHeader.size(), kDigestLength) != digest({key, whole.substr(start)})) return std::nullopt;
  futimens(file.get(), nullptr);  // Eviction goes by this time.
  bytes->erase(0, start);
  return bytes;
}

std::optional<std::string> DiskCache::write(std::string_view key, std::string_view value) const {
  if (!problem_.empty()) return problem_;
  const std::string path = path_of(folder_, key);
  make_folders(folder_);
  try {
    AtomicFile file(path, AtomicFile::Use::Cache, "to " + folder_);
    file.append(fmt::format("{}{}", kHeader, digest({key, value})));
    file.append(value);
    file.commit();
    return std::nullopt;
  } catch (const FileError& error) {
    return error.what();
  }
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage{.limit_bytes = limit_bytes_};
  for (const File& file : files_in(folder_)) {
    usage.entries += file.partial ? 0 : 1;
    usage.bytes += file.bytes;
  }
  return usage;
}

void DiskCache::trim_now_and_then(std::size_t bytes_written) const {
  static std::atomic<std::size_t> written{kBytesBetweenTrims};
  if ((written += bytes_written) < kBytesBetweenTrims) return;
  written = 0;
  trim();
}

void DiskCache::shrink_to(std::uint64_t bytes) const {
  std::vector<File> files = files_in(folder_);
  std::ranges::sort(files, std::greater(),
                    [](const File& file) { return std::tie(file.used.tv_sec, file.used.tv_nsec, file.path); });
  const std::time_t now = std::time(nullptr);
  std::uint64_t total = 0;
  for (const File& file : files) {
    if (!file.partial) total += file.bytes;
    // A recent partial file may be one that another process is writing now.
    if (file.partial ? now - file.used.tv_sec > kAbandonedSeconds : total > bytes || bytes == 0)
      unlink(file.path.c_str());
  }
}

}  // namespace pellucid
