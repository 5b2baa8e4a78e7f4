#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "base/join.h"
#include "base/libraries.h"
#include "pellucid/base/switches.h"

namespace pellucid::cuda {
namespace {

constexpr int kNewestMajor = 13;
constexpr int kOldestMajor = 12;
constexpr std::size_t kLongestMessage = 4000;

/// Where toolkits, conda and pip put the library.
std::vector<std::string> search_folders(int major) {
  std::vector<std::string> folders;
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto home = text_switch(name)) folders.insert(folders.end(), {*home + "/lib64", *home + "/lib"});
  }
  for (const std::string& folder : environment_folders()) folders.push_back(folder);
  for (const std::string& site : site_folders()) {
    folders.insert(folders.end(), {fmt::format("{}/nvidia/cu{}/lib", site, major), site + "/nvidia/cuda_nvrtc/lib"});
  }
  folders.insert(folders.end(), {"/usr/local/cuda/lib64", fmt::format("/usr/local/cuda-{}/lib64", major)});
  return folders;
}

/// The warnings that are suppressed are of unused variables.
std::vector<std::string> options_for(std::string_view architecture) {
  return {fmt::format("-arch={}", architecture), "-std=c++17", "--fmad=false", "--diag-suppress=177,550",
          "--ptxas-options=-v"};
}

/// The number that stands before `words`.
std::optional<std::int64_t> number_before(std::string_view text, std::string_view words) {
  const std::size_t end = text.find(words);
  if (end == std::string_view::npos || end == 0) return std::nullopt;
  const std::size_t start = text.find_last_not_of("0123456789", end - 1) + 1;
  std::int64_t number = 0;
  if (std::from_chars(text.data() + start, text.data() + end, number).ec != std::errc{}) return std::nullopt;
  return number;
}

}  // namespace

template <class... Parameters>
int Nvrtc::call(const char* name, Parameters... arguments) const {
  void* function = dlsym(library_, name);
  if (function == nullptr) fail<DeviceError>("NVRTC lacks {}", name);
  return reinterpret_cast<int (*)(Parameters...)>(function)(arguments...);
}

template <class... Parameters>
void Nvrtc::checked(const char* name, Parameters... arguments) const {
  if (const int status = call(name, arguments...); status != 0)
    fail<DeviceError>("{} failed with status {}", name, status);
}

Nvrtc Nvrtc::open(int newest_major) {
  for (int major = std::min(newest_major, kNewestMajor); major >= kOldestMajor; --major) {
    void* library = open_library(fmt::format("libnvrtc.so.{}", major), search_folders(major), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    // NVRTC opens its companion by name alone, which fails in a folder that the loader does not search.
    const Nvrtc nvrtc(library);
    int minor = 0;
    nvrtc.checked("nvrtcVersion", &major, &minor);
    const std::string folder = folder_of_symbol(dlsym(library, "nvrtcVersion"));
    dlopen(fmt::format("{}/libnvrtc-builtins.so.{}.{}", folder, major, minor).c_str(), RTLD_NOW | RTLD_LOCAL);
    return nvrtc;
  }
  const bool newest = newest_major >= kNewestMajor;
  fail<DeviceError>("libnvrtc.so.{} was not found. Install it (pip install {}), or set CUDA_HOME to a toolkit.",
                    newest ? "13 or 12" : "12", newest ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

std::string Nvrtc::identity(std::string_view architecture) const {
  int major = 0;
  int minor = 0;
  checked("nvrtcVersion", &major, &minor);
  return fmt::format("NVRTC {}.{}; {}", major, minor, joined(options_for(architecture), " "));
}

bool Nvrtc::supports(int compute_capability) const {
  int count = 0;
  checked("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> architectures(count);
  checked("nvrtcGetSupportedArchs", architectures.data());
  return std::ranges::count(architectures, compute_capability) != 0;
}

Binary Nvrtc::compile(const std::string& source, std::string_view architecture) const {
  void* handle = nullptr;
  const char* const* no_headers = nullptr;
  checked("nvrtcCreateProgram", &handle, source.c_str(), "kernel.cu", 0, no_headers, no_headers);
  const auto destroy = [this](void* program) { call("nvrtcDestroyProgram", &program); };
  const std::unique_ptr<void, decltype(destroy)> program(handle, destroy);

  const std::vector<std::string> options = options_for(architecture);
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  const int status = call("nvrtcCompileProgram", handle, static_cast<int>(words.size()), words.data());

  const auto fetch = [&](const char* size_function, const char* function) {
    std::size_t size = 0;
    checked(size_function, handle, &size);
    std::string bytes(size, '\0');
    checked(function, handle, bytes.data());
    return bytes;
  };
  std::string log = fetch("nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  std::erase(log, '\0');
  if (status != 0) {
    fail<DeviceError>("NVRTC failed to compile a kernel for {} (status {}): {}", architecture, status,
                      log.substr(0, kLongestMessage));
  }
  if (architecture.starts_with("compute_")) return {.code = fetch("nvrtcGetPTXSize", "nvrtcGetPTX")};
  return {.code = fetch("nvrtcGetCUBINSize", "nvrtcGetCUBIN"), .report = std::move(log)};
}

KernelStats stats_in_report(std::string_view report, std::string_view entry) {
  KernelStats stats;
  for (std::string_view rest = report; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    // Such as that matrix instructions were serialized, or that a change of register count was ignored.
    if (line.starts_with("ptxas warning") || line.find("Performance Loss") != std::string_view::npos) {
      stats.warnings += fmt::format("{}{}", stats.warnings.empty() ? "" : "\n", line);
    }
  }
  const std::size_t start = report.find(fmt::format("Function properties for {}\n", entry));
  if (start == std::string_view::npos) return stats;
  const std::string_view own = report.substr(start, report.find("Function properties", start + 1) - start);
  stats.registers = number_before(own, " registers");
  stats.spill_bytes = number_before(own, " bytes spill stores");
  stats.stack_bytes = number_before(own, " bytes stack frame");
  return stats;
}

}  // namespace pellucid::cuda
