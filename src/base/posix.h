#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

/// Files and processes.
namespace pellucid::posix {

/// An open file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// The system's words for `errno`.
std::string last_error();
/// Throws FileError, such as "cannot write a.txt: ", with those words.
[[noreturn]] void fail_to(std::string_view action, const std::string& path);

/// Throws FileError for a path with a null byte, since the system would take the part before it for the whole.
void refuse_nul(const std::string& path);
/// The path up to its last slash, or ".".
std::string folder_of(const std::string& path);

/// From the start of the file, wherever its position is.
std::optional<std::string> read_all(const Descriptor& file);
std::optional<std::string> read_file(const std::string& path);
bool write_all(const Descriptor& file, std::string_view bytes);
/// Makes a file that only its user can read. False, with `errno` set, if it exists or cannot be written.
bool write_new_file(const std::string& path, std::string_view bytes);

/// The names in a folder, sorted. None if it cannot be read.
std::vector<std::string> list_folder(const std::string& path);

/// A private folder that is removed with the files in it. Throws FileError if there is nowhere to make one.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// The absolute path of a program: from the name itself if it has a slash, else its first match on PATH.
std::optional<std::string> find_program(std::string_view name);

struct Finished {
  bool failed = false;  ///< False also where the host ignores SIGCHLD, which loses the status: check the results too.
  std::string output;   ///< Standard output and standard error.
};

/// Runs a program, without a shell, and waits for it. `arguments[0]` is its absolute path.
Finished run_program(const std::vector<std::string>& arguments, const std::string& folder = "/");

}  // namespace pellucid::posix
