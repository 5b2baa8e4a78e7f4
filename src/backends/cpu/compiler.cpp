#include "backends/cpu/compiler.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <charconv>

#include "base/fail.h"
#include "base/join.h"
#include "base/posix.h"

namespace pellucid::cpu {
namespace {

constexpr std::size_t kLongestMessage = 2000;
constexpr std::string_view kRemedy =
    "Install a C compiler and the C library's development files (apt install gcc libc6-dev, dnf install gcc, or conda "
    "install c-compiler), or set PELLUCID_CC to one.";

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

std::vector<InstructionSet> known_instruction_sets() {
  return {
#ifdef __x86_64__
      {"x86-avx512", {"-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mbmi2"}},
      {"x86-avx2", {"-mavx2", "-mfma", "-mf16c", "-mbmi2"}},
#elif defined(__aarch64__)
      {"arm-neon", {}},
#endif
      {"generic", {}}};
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets = known_instruction_sets();
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  std::erase_if(sets, [&](const InstructionSet& set) {
    return (set.target == "x86-avx512" && !avx512) || (set.target == "x86-avx2" && !avx2);
  });
  // It changes no result, so it needs no target of its own.
  if (avx512 && __builtin_cpu_supports("avx512vnni")) sets.front().flags.emplace_back("-mavx512vnni");
#endif
  return sets;
}

std::vector<std::string> code_flags() {
  return {"-O2", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"};
}

CCompiler::CCompiler(std::string program, InstructionSet instructions)
    : program_(std::move(program)), target_(target_named(instructions.target)), flags_(code_flags()) {
  flags_.insert(flags_.end(), {"-shared", "-fstack-usage"});
  flags_.insert(flags_.end(), instructions.flags.begin(), instructions.flags.end());
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE); bytes > 0) target_.l1_bytes = bytes;
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) target_.l2_bytes = bytes;
#endif
}

Target CCompiler::target() const {
  Target target = target_;
  target.processors = thread_count();
  return target;
}

CCompiler::Found CCompiler::find() const {
  if (const std::lock_guard lock(mutex_); !found_.path.empty()) return found_;
  const auto path = posix::find_program(program_);
  if (!path) return {.problem = program_ + " was not found"};
  const posix::Finished run = posix::run_program({*path, "--version"});
  if (run.failed || run.output.empty())
    return {.problem = fmt::format("{} --version failed: {}", *path, first_line(run.output))};
  const std::lock_guard lock(mutex_);
  return found_ = {.path = *path, .version = first_line(run.output)};
}

Verdict CCompiler::probe() const {
  const Found found = find();
  const bool works = found.problem.empty();
  return {.status = works ? Verdict::Status::Available : Verdict::Status::Unavailable,
          .capability = "a C compiler",
          .kind = Verdict::Kind::HostToolchain,
          .reason = works ? found.version : found.problem,
          .evidence = Verdict::Evidence::Measured,
          .remedy = std::string(works ? "" : kRemedy)};
}

std::string CCompiler::identity() const {
  // Machines of any kind may share a cache folder, and a library is linked against its machine's C library.
  utsname system{};
  uname(&system);
  std::string c_library(64, '\0');
#ifdef _CS_GNU_LIBC_VERSION
  confstr(_CS_GNU_LIBC_VERSION, c_library.data(), c_library.size());
#endif
  return fmt::format("{}; {}; {}; {}", find().version, system.machine, c_library.c_str(), joined(flags_, " "));
}

Binary CCompiler::compile(const std::string& source) const {
  const Found found = find();
  if (!found.problem.empty()) fail<DeviceError>("{}. {}", found.problem, kRemedy);
  const posix::TemporaryFolder folder;
  if (!posix::write_new_file(folder.path() + "/kernels.c", source)) {
    fail<FileError>("cannot write to {}: {}. Free some room, or set TMPDIR.", folder.path(), posix::last_error());
  }

  std::vector<std::string> arguments = {found.path, "kernels.c", "-o", "kernels.so", "-lm"};
  arguments.insert(arguments.begin() + 1, flags_.begin(), flags_.end());
  const posix::Finished run = posix::run_program(arguments, folder.path());
  Binary binary{.code = posix::read_file(folder.path() + "/kernels.so").value_or("")};
  if (run.failed || binary.code.empty()) {
    const bool lacks_libraries = run.output.find("cannot find") != std::string::npos;
    fail<DeviceError>("{} failed to compile kernels: {}{}", found.path, run.output.substr(0, kLongestMessage),
                      lacks_libraries ? kRemedy : "");
  }
  // Compilers differ on the name of this file.
  for (const std::string& name : posix::list_folder(folder.path())) {
    if (name.ends_with(".su")) binary.report += posix::read_file(folder.path() + "/" + name).value_or("");
  }
  return binary;
}

KernelStats CCompiler::stats(std::string_view report, std::string_view entry) const {
  // A line is "file:line[:column]:function<tab>bytes<tab>kind".
  const std::string label = fmt::format(":{}\t", entry);
  const std::size_t at = report.find(label);
  if (at == std::string_view::npos) return {};
  std::int64_t bytes = 0;
  std::from_chars(report.data() + at + label.size(), report.data() + report.size(), bytes);
  return {.stack_bytes = bytes};
}

}  // namespace pellucid::cpu
