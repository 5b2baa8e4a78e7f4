#include "base/libraries.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "base/posix.h"
#include "pellucid/base/switches.h"

namespace pellucid {
namespace {

constexpr char kInThisLibrary = 0;

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

std::string folder_of_symbol(const void* symbol) {
  Dl_info info{};
  return dladdr(symbol, &info) != 0 && info.dli_fname != nullptr ? parent_of(info.dli_fname) : "";
}

std::vector<std::string> environment_folders() {
  std::vector<std::string> folders;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = text_switch(name)) folders.push_back(*prefix + "/lib");
  }
  // The wheel puts the program in its environment's bin, and that environment need not be active.
  std::array<char, PATH_MAX> program{};
  if (readlink("/proc/self/exe", program.data(), program.size() - 1) > 0)
    folders.push_back(parent_of(parent_of(program.data())) + "/lib");
  return folders;
}

std::vector<std::string> site_folders() {
  std::vector<std::string> sites;
  // Inside the Python package, this code lies one folder below site-packages.
  if (const std::string own = folder_of_symbol(&kInThisLibrary); own.starts_with('/')) sites.push_back(parent_of(own));
  for (const std::string& folder : environment_folders()) {
    for (const std::string& entry : posix::list_folder(folder)) {
      if (entry.starts_with("python3")) sites.push_back(fmt::format("{}/{}/site-packages", folder, entry));
    }
  }
  return sites;
}

void* open_library(const std::string& name, const std::vector<std::string>& folders, int flags) {
  if (void* library = dlopen(name.c_str(), flags)) return library;
  for (const std::string& folder : folders) {
    if (void* library = dlopen(fmt::format("{}/{}", folder, name).c_str(), flags)) return library;
  }
  return nullptr;
}

}  // namespace pellucid
