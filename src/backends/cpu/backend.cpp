#include "backends/cpu/backend.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/compiler.h"
#include "backends/cpu/pool.h"
#include "base/fail.h"
#include "base/join.h"
#include "base/lasting.h"
#include "base/posix.h"
#include "device/group_backend.h"
#include "pellucid/base/switches.h"
#include "pellucid/device/host_allocator.h"

namespace pellucid::cpu {
namespace {

constexpr const char* kCompilerSwitch = "PELLUCID_CC";

class Kernel final : public LoadedKernel {
 public:
  Kernel(void* symbol, std::int64_t local_bytes)
      : symbol_(symbol), local_bytes_(static_cast<std::size_t>(local_bytes)) {}

  void launch(const KernelCall& call) const override {
    run_blocks({reinterpret_cast<Entry>(symbol_), call.buffers.data(), call.scalars.data(), call.blocks, local_bytes_});
  }
  [[nodiscard]] void* native_handle() const override { return symbol_; }

 private:
  void* symbol_;
  std::size_t local_bytes_;
};

/// The loader takes a path that it has seen for the library that it has loaded from there, and a descriptor's number
/// comes again. So each library gets a spelling of the path that is its own.
std::string unique_path(const posix::Descriptor& file) {
  static std::atomic<std::uint64_t> count{0};
  std::string path = "/proc/self/fd/";
  for (std::uint64_t bits = ++count; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : "/";
  return path + std::to_string(file.get());
}

/// A fork waits for it, since a child cannot use a loader that was at work.
ForkSafeMutex& loader_mutex() {
  return lasting([] { return ForkSafeMutex(); });
}

/// From a private copy, never from the cache, which may be evicted or may forbid execution.
void* open_library(const std::string& code) {
  std::string problem;
  const auto open = [&](bool written, const std::string& path) {
    const std::lock_guard lock(loader_mutex());
    void* library = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
    if (library == nullptr) problem += (written ? dlerror() : posix::last_error()) + std::string(". ");
    return library;
  };
  try {
    const posix::TemporaryFolder folder;
    const std::string path = folder.path() + "/kernels.so";
    if (void* library = open(posix::write_new_file(path, code), path)) return library;
  } catch (const FileError& error) {
    problem = error.what() + std::string(" ");
  }
  const posix::Descriptor file(memfd_create("pellucid-kernels", MFD_CLOEXEC));
  if (void* library = open(posix::write_all(file, code), unique_path(file))) return library;
  fail<DeviceError>("cannot load compiled kernels: {}Set TMPDIR to a folder that allows execution.", problem);
}

class Library final : public LoadedModule {
 public:
  explicit Library(const Binary& binary) : handle_(open_library(binary.code)) {}
  ~Library() override {
    const std::lock_guard lock(loader_mutex());
    dlclose(handle_);
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    void* symbol = dlsym(handle_, admitted.program().name.c_str());
    if (symbol == nullptr) fail<DeviceError>("the source of kernel {} does not define it", admitted.program().name);
    return std::make_unique<Kernel>(symbol, admitted.program().local_bytes);
  }

 private:
  void* handle_;
};

std::string processor_name() {
  const std::string text = posix::read_file("/proc/cpuinfo").value_or("");
  const std::size_t colon = text.find(": ", text.find("model name"));
  return colon == std::string::npos ? "processor" : text.substr(colon + 2, text.find('\n', colon) - colon - 2);
}

class Cpu final : public Backend {
 public:
  explicit Cpu(const InstructionSet& instructions)
      : traits_{.description = processor_name() + ", " + instructions.target,
                .renderer_switch = kCompilerSwitch,
                .host_memory = true} {
    std::vector<std::string> programs = {"gcc", "clang", "cc"};
    if (const auto chosen = text_switch(kCompilerSwitch); chosen && std::ranges::count(programs, *chosen) == 0) {
      programs.push_back(*chosen);
    }
    for (const std::string& program : programs)
      compilers_.push_back(std::make_unique<CCompiler>(program, instructions));
  }

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return allocator_; }
  std::unique_ptr<LoadedModule> load(const Binary& binary) override { return std::make_unique<Library>(binary); }
  void synchronize() override {}

  std::vector<Renderer*> renderers() override {
    std::vector<Renderer*> all;
    for (const auto& compiler : compilers_) all.push_back(compiler.get());
    return all;
  }

  void invalidate_caches() override {
    // Every thread writes its part of more memory than a last-level cache holds.
    constexpr std::size_t kBlockBytes = std::size_t{1} << 20;
    const std::int64_t blocks = 128 + 4 * thread_count();
    const Allocation memory = allocator_.allocate(blocks * kBlockBytes, {});
    const Entry fill = [](void* const* buffers, const std::int64_t*, std::int64_t first, std::int64_t end, void*) {
      auto* bytes = static_cast<volatile char*>(buffers[0]);
      for (std::size_t i = first * kBlockBytes; i < end * kBlockBytes; i += 64) bytes[i] = 1;
    };
    run_blocks({.entry = fill, .buffers = &memory.handle, .blocks = blocks});
    allocator_.free(memory);
  }

 private:
  BackendTraits traits_;
  HostAllocator allocator_;
  std::vector<std::unique_ptr<CCompiler>> compilers_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(std::string_view which) {
  // CPU:1 is the same processor and the same threads as CPU, with memory of its own.
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) {
    if (is_ordinal(which) || which == set.target) return std::make_unique<Cpu>(set);
    names.push_back(set.target);
  }
  fail<DeviceError>("this processor runs {}, and not \"{}\"", joined(names), which);
}

}  // namespace pellucid::cpu
