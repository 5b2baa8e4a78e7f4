#include "base/posix.h"

#include <dirent.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <system_error>

#include "base/abandoning.h"
#include "base/fail.h"
#include "pellucid/base/switches.h"

namespace pellucid::posix {
namespace {

/// Symbolic links stay, since a compiler's wrapper goes by the name that it is called by.
std::string absolute(const std::string& path) {
  std::string here(PATH_MAX, '\0');
  if (path.starts_with('/') || getcwd(here.data(), here.size()) == nullptr) return path;
  return here.substr(0, here.find('\0')) + "/" + path;
}

/// Gives the child's status. It ends the child if this thread's work is abandoned meanwhile.
int wait_for(pid_t child) {
  constexpr useconds_t kPause = 2000;
  int status = 0;
  for (bool watching = may_be_abandoned();;) {
    const pid_t ended = waitpid(child, &status, watching ? WNOHANG : 0);
    if (ended > 0 || (ended < 0 && errno != EINTR)) return status;
    if (watching && is_abandoned()) {
      kill(child, SIGTERM);
      watching = false;
    }
    if (watching) usleep(kPause);
  }
}

}  // namespace

Descriptor::~Descriptor() {
  const int saved = errno;
  if (number_ >= 0) close(number_);
  errno = saved;
}

std::string last_error() { return std::generic_category().message(errno); }

void fail_to(std::string_view action, const std::string& path) {
  fail<FileError>("cannot {} {}: {}", action, path, last_error());
}

void refuse_nul(const std::string& path) {
  if (const std::size_t at = path.find('\0'); at != std::string::npos)
    fail<FileError>("the path that starts with \"{}\" holds a null byte", path.substr(0, at));
}

std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
}

std::optional<std::string> read_all(const Descriptor& file) {
  constexpr std::size_t kPiece = 4096;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(status.st_size) + kPiece, '\0');
  for (std::size_t done = 0;;) {
    if (done == bytes.size()) bytes.resize(2 * done);
    const ssize_t count = pread(file.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(done));
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) done += count;
    if (count == 0) {
      bytes.resize(done);
      return bytes;
    }
  }
}

std::optional<std::string> read_file(const std::string& path) {
  return read_all(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)));
}

bool write_all(const Descriptor& file, std::string_view bytes) {
  while (file && !bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return static_cast<bool>(file);
}

bool write_new_file(const std::string& path, std::string_view bytes) {
  return write_all(Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)), bytes);
}

std::vector<std::string> list_folder(const std::string& path) {
  std::vector<std::string> names;
  DIR* folder = opendir(path.c_str());
  if (folder == nullptr) return names;
  while (const dirent* entry = readdir(folder)) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  closedir(folder);
  std::ranges::sort(names);
  return names;
}

TemporaryFolder::TemporaryFolder() {
  const std::string chosen = text_switch("TMPDIR").value_or("/tmp");
  for (const std::string parent : {chosen.c_str(), "/tmp", "/var/tmp", "/dev/shm"}) {
    path_ = absolute(parent) + "/pellucid-XXXXXX";
    if (mkdtemp(path_.data()) != nullptr) return;
  }
  fail<FileError>("cannot make a temporary folder in {}: {}. Set TMPDIR to one that can be written.", chosen,
                  last_error());
}

TemporaryFolder::~TemporaryFolder() {
  for (const std::string& name : list_folder(path_)) unlink((path_ + "/" + name).c_str());
  rmdir(path_.c_str());
}

std::optional<std::string> find_program(std::string_view name) {
  const auto runs = [](const std::string& path) {
    struct stat status{};
    return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string_view::npos) {
    return runs(std::string(name)) ? std::optional(absolute(std::string(name))) : std::nullopt;
  }
  const std::string folders = read_switch("PATH").value_or("/usr/local/bin:/usr/bin:/bin") + ":";
  for (std::size_t start = 0; start < folders.size(); start = folders.find(':', start) + 1) {
    const std::string folder = folders.substr(start, folders.find(':', start) - start);
    if (std::string path = fmt::format("{}/{}", folder, name); !folder.empty() && runs(path)) return absolute(path);
  }
  return std::nullopt;
}

Finished run_program(const std::vector<std::string>& arguments, const std::string& folder) {
  // Not a pipe: the child of another thread's fork would hold its end open for ever.
  const Descriptor output(memfd_create("pellucid-output", MFD_CLOEXEC));
  if (!output) return {.failed = true, .output = last_error()};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());

  // A compiler waits for children of its own, so it must inherit neither an ignored SIGCHLD nor a blocked signal.
  sigset_t none;
  sigset_t all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (const std::string& argument : arguments) words.push_back(const_cast<char*>(argument.c_str()));
  words.push_back(nullptr);
  pid_t child = 0;
  const int refused = posix_spawn(&child, words[0], &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (refused != 0) return {.failed = true, .output = std::generic_category().message(refused)};

  const int status = wait_for(child);
  Finished result{.failed = status != 0, .output = read_all(output).value_or("")};
  if (WIFSIGNALED(status)) result.output += fmt::format("killed by signal {}", WTERMSIG(status));
  return result;
}

}  // namespace pellucid::posix
