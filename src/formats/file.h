#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/posix.h"

namespace pellucid::formats {

/// An open file. Every failure is a FileError that names the path and the system's reason.
class File {
 public:
  static File to_read(const std::string& path);
  /// Creates the file if it is missing.
  static File to_append(const std::string& path);

  const std::string& path() const { return path_; }
  std::uint64_t size() const;

  /// Fills all of `into`. Several threads may read at once.
  void read(std::uint64_t offset, std::span<std::byte> into) const;
  std::string read(std::uint64_t offset, std::size_t size) const;

  /// Maps a part of the file for reading, until the result is dropped. Null if the system refuses.
  std::shared_ptr<std::byte> map(std::uint64_t offset, std::size_t size) const;

  void append(std::string_view bytes);
  void clear();
  void sync();

  /// Waits for an exclusive advisory lock, which an interrupt ends. The lock also goes when the process dies.
  void lock();
  /// Closing the file would not be enough while the child of a fork has it open.
  void unlock();

 private:
  File(int descriptor, std::string path);

  posix::Descriptor descriptor_;
  std::string path_;
};

/// Both follow symbolic links.
bool is_file(const std::string& path);
bool is_folder(const std::string& path);

using posix::folder_of;

/// Creates a folder and any that are missing above it.
void make_folders(const std::string& path);

void rename_file(const std::string& from, const std::string& to);

/// Refuses a file of more than `limit` bytes, and a Git LFS pointer.
std::string read_file(const std::string& path, std::uint64_t limit);
/// Through an AtomicFile.
void write_file(const std::string& path, std::string_view contents);

/// Throws if `start`, the first bytes of a file, are those of a Git LFS pointer.
void refuse_lfs_pointer(const std::string& path, std::string_view start);

/// Throws if `start` shows a file to be another thing that people have in place of weights, such as a pickle. `wanted`
/// is what it should have been, such as "an ONNX model".
void refuse_known_format(const std::string& path, std::string_view start, std::string_view wanted);

/// Whether a name from a file or a server is one path component, so that it cannot lead out of its folder.
bool is_plain_name(std::string_view name);

/// Text from a file or a server, in quotes, made short and safe for a one-line message.
std::string quoted(std::string_view text);

}  // namespace pellucid::formats
