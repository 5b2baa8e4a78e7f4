#include "emulated/backend.h"

#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/fail.h"
#include "base/posix.h"
#include "pellucid/device/backend.h"
#include "pellucid/device/host_allocator.h"

namespace pellucid::testing {
namespace {

/// Runs the kernel named by its first argument on the file named by its second, in place. The file has 64 words of
/// sizes and scalars, the offsets of 64 buffers, and those buffers.
constexpr std::string_view kMain = R"(
int main(int count, char** arguments) {
  const int file = open(arguments[2], O_RDWR);
  long* words = (long*)mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void* buffers[64];
  for (int i = 0; i < 64; i++) buffers[i] = (char*)words + words[64 + i];
  KERNELS(RUN)
  return 1;
}
)";
constexpr std::size_t kWords = 64;

constexpr std::string_view kHeaders =
    "#include <fcntl.h>\n#include <stdlib.h>\n#include <string.h>\n#include <sys/mman.h>\n#include <unistd.h>\n";
constexpr std::string_view kMetalCall =
    "metal::emulation::dispatch<name>(buffers, words + 3, words[0], words[1], words[2])";
constexpr std::string_view kCCall =
    "name(buffers, (const i64*)words + 3, 0, words[0], aligned_alloc(1024, words[2] + 1024))";

std::string required(std::initializer_list<const char*> names, std::string_view package) {
  for (const char* name : names) {
    if (const std::optional<std::string> path = posix::find_program(name)) return *path;
  }
  fail<DeviceError>("{} was not found. Install {}", *names.begin(), package);
}

void run(const std::vector<std::string>& command, const std::string& folder) {
  const posix::Finished finished = posix::run_program(command, folder);
  if (finished.failed) fail<DeviceError>("{} failed: {}", command[0], finished.output.substr(0, 3000));
}

class Kernel final : public LoadedKernel {
 public:
  Kernel(AdmittedKernel admitted, std::vector<std::string> command, bool single_floats)
      : admitted_(std::move(admitted)), command_(std::move(command)), single_floats_(single_floats) {}

  void launch(const KernelCall& call) const override {
    const ir::Program& program = admitted_.program();
    std::vector<std::int64_t> words{call.blocks, program.threads, program.local_bytes};
    for (std::size_t i = 0; i < program.scalars.size(); ++i) {
      const auto single = static_cast<float>(std::bit_cast<double>(call.scalars[i]));
      words.push_back(single_floats_ && is_float(program.scalars[i].dtype()) ? std::bit_cast<std::uint32_t>(single)
                                                                             : call.scalars[i]);
    }
    if (std::max(words.size(), call.buffers.size()) > kWords)
      fail<DeviceError>("{} has too many arguments", program.name);
    words.resize(2 * kWords);
    std::string memory(words.size() * 8, '\0');
    for (std::size_t i = 0; i < call.buffers.size(); ++i) {
      words[kWords + i] = std::ssize(memory);
      memory.append(static_cast<const char*>(call.buffers[i]), call.bytes[i]);
      memory.resize((memory.size() + 63) / 64 * 64);
    }
    std::memcpy(memory.data(), words.data(), words.size() * 8);

    const posix::TemporaryFolder folder;
    const std::string path = folder.path() + "/memory";
    if (!posix::write_new_file(path, memory)) fail<FileError>("cannot write {}", path);
    std::vector<std::string> command = command_;
    command.insert(command.end(), {program.name, path});
    run(command, folder.path());
    const std::string after = posix::read_file(path).value_or("");
    // Two slots may be one buffer, so only what changed is copied back.
    for (std::size_t i = 0; i < call.buffers.size(); ++i) {
      const auto at = static_cast<std::size_t>(words[kWords + i]);
      if (after.compare(at, call.bytes[i], memory, at, call.bytes[i]) != 0)
        std::memcpy(call.buffers[i], &after.at(at), call.bytes[i]);
    }
  }

 private:
  AdmittedKernel admitted_;
  std::vector<std::string> command_;
  bool single_floats_;
};

class Module final : public LoadedModule {
 public:
  /// Without an emulator the program is Metal's, and runs as it is.
  Module(const Binary& binary, const std::string& emulator) : command_{folder_.path() + "/kernels"} {
    if (!posix::write_new_file(command_[0], binary.code) || chmod(command_[0].c_str(), S_IRWXU) != 0)
      fail<FileError>("cannot write {}", command_[0]);
    if (!emulator.empty()) command_.insert(command_.begin(), emulator);
  }

  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    return std::make_unique<Kernel>(admitted, command_, command_.size() == 1);
  }

 private:
  posix::TemporaryFolder folder_;
  std::vector<std::string> command_;
};

class Emulated final : public Backend, private Renderer {
 public:
  explicit Emulated(std::string_view target)
      : target_(target_named(target)), metal_(target_.language == Language::Metal) {
    if (metal_) {
      compiler_ = {required({"c++"}, "g++"), "-xc++",           "-std=c++17", "-O0",
                   "-U_FORTIFY_SOURCE",      "-Wno-attributes", "-I",         PELLUCID_METAL_HEADERS};
    } else {
      compiler_ = {required({"aarch64-linux-gnu-gcc", "aarch64-conda-linux-gnu-gcc"}, "gcc-aarch64-linux-gnu"), "-xc",
                   "-O2", "-static", "-fno-math-errno"};
      emulator_ = required({"qemu-aarch64", "qemu-aarch64-static"}, "qemu-user");
    }
    compiler_.insert(compiler_.end(), {"-ffp-contract=off", "-fno-strict-aliasing", "source", "-o", "kernels", "-lm"});
  }

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return allocator_; }
  std::vector<Renderer*> renderers() override { return {this}; }
  std::unique_ptr<LoadedModule> load(const Binary& binary) override {
    return std::make_unique<Module>(binary, emulator_);
  }
  void synchronize() override {}

 private:
  [[nodiscard]] std::string name() const override { return target_.name; }
  [[nodiscard]] Target target() const override { return target_; }
  [[nodiscard]] std::size_t batch_limit() const override { return 64; }

  [[nodiscard]] std::string identity() const override {
    const std::string header = posix::read_file(PELLUCID_METAL_HEADERS "/metal_stdlib").value_or("");
    return fmt::format("{} {}", compiler_[0], std::hash<std::string>()(header + std::string(kMain)));
  }

  [[nodiscard]] Binary compile(const std::string& source) const override {
    std::string names;
    const std::string opening = metal_ ? "\nkernel void " : "\nvoid ";
    for (std::size_t at = 0; (at = source.find(opening, at)) != std::string::npos;) {
      at += opening.size();
      names += fmt::format(" each({})", source.substr(at, source.find('(', at) - at));
    }
    const posix::TemporaryFolder folder;
    const std::string text = fmt::format(
        "{}{}\n#define KERNELS(each){}\n#define RUN(name) if (strcmp(arguments[1], #name) == 0) return {}, 0;{}",
        kHeaders, source, names, metal_ ? kMetalCall : kCCall, kMain);
    if (!posix::write_new_file(folder.path() + "/source", text)) fail<FileError>("cannot write to {}", folder.path());
    run(compiler_, folder.path());
    return {.code = posix::read_file(folder.path() + "/kernels").value_or("")};
  }

  Target target_;
  bool metal_;
  std::vector<std::string> compiler_;
  std::string emulator_;
  BackendTraits traits_{.description = "an emulation", .host_memory = true, .alignment = 16};
  HostAllocator allocator_;
};

}  // namespace

std::string emulated(const std::string& target) {
  [[maybe_unused]] static const bool registered =
      (register_backend("emulated", [](std::string_view name) { return std::make_unique<Emulated>(name); }), true);
  return "emulated:" + target;
}

}  // namespace pellucid::testing
