#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pellucid {

/// Compiled kernels and schedules in a folder that any number of processes share. An entry appears whole or not at all,
/// and one that is damaged counts as missing. No failure of the disk is an error: the work is done again.
class DiskCache {
 public:
  /// An empty folder turns the cache off.
  DiskCache(std::string folder, std::uint64_t limit_bytes);

  /// "kernels" in PELLUCID_CACHE_DIR, else $XDG_CACHE_HOME/pellucid, else ~/.cache/pellucid, up to PELLUCID_CACHE_MB.
  static DiskCache standard();

  [[nodiscard]] const std::string& folder() const { return folder_; }
  /// Why the cache is off, such as that other users can write to its folder. Empty if it is on.
  [[nodiscard]] const std::string& problem() const { return problem_; }

  /// A key is a digest in hexadecimal.
  [[nodiscard]] std::optional<std::string> read(std::string_view key) const;
  /// Returns why it failed, or nothing.
  [[nodiscard]] std::optional<std::string> write(std::string_view key, std::string_view value) const;

  struct Usage {
    std::uint64_t entries = 0;
    std::uint64_t bytes = 0;
    std::uint64_t limit_bytes = 0;
  };
  [[nodiscard]] Usage usage() const;
  /// Removes the entries that were used least recently until the rest fit the limit.
  void trim() const { shrink_to(limit_bytes_); }
  /// Trims after a process's first write and then once in a few megabytes, since it lists the whole folder.
  void trim_now_and_then(std::size_t bytes_written) const;
  void clear() const { shrink_to(0); }

 private:
  void shrink_to(std::uint64_t bytes) const;

  std::string folder_;
  std::uint64_t limit_bytes_;
  std::string problem_;
};

}  // namespace pellucid
