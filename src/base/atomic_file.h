#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/posix.h"

namespace pellucid {

/// A file that replaces `path` whole on `commit`, and otherwise leaves it as it was. Where the file system allows, it
/// has no name until then, so that a process which is killed leaves nothing behind. A symbolic link is replaced too,
/// since others may share what it leads to. Every failure is a FileError.
class AtomicFile {
 public:
  enum class Use : std::uint8_t {
    Lasting,  ///< It keeps the permissions of the file that it replaces, and survives a loss of power.
    Cache,    ///< Only its user can read it. Nothing waits for the disk, so a reader must check what it finds.
  };

  explicit AtomicFile(const std::string& path) : AtomicFile(path, Use::Lasting, path) {}
  /// `label` follows "cannot write" in an error.
  AtomicFile(std::string path, Use use, std::string label);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void append(std::string_view bytes);
  /// Waits for the disk, as commit() does. Some file systems only now say that they are full.
  void sync();
  void commit();

  /// Whether a name in a folder is that of a file which is being written, or which a killed process has left.
  static bool is_temporary(std::string_view name);

 private:
  int create();

  std::string path_;
  Use use_;
  std::string label_;
  std::string temporary_;
  bool has_name_ = false;
  posix::Descriptor file_;
};

}  // namespace pellucid
