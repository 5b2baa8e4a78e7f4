#include "export/toolchain.h"

#include <algorithm>

#include "backends/cpu/compiler.h"
#include "backends/cuda/driver.h"
#include "backends/cuda/nvrtc.h"
#include "base/fail.h"
#include "base/join.h"
#include "base/lasting.h"
#include "base/posix.h"
#include "export/c_text.h"
#include "formats/file.h"
#include "pellucid/base/threads.h"
#include "pellucid/runtime/plans.h"

namespace pellucid::exporting {
namespace {

using Words = std::vector<std::string>;

constexpr std::size_t kKernelsInAFile = 12;
constexpr std::size_t kLongestMessage = 2000;
constexpr std::size_t kBytesInALine = 64;

Words common_flags() {
  Words flags = cpu::code_flags();
  flags.emplace_back("-fvisibility=hidden");
  return flags;
}

Words link_flags(const std::string& name) {
  return {"-shared", "-s", fmt::format("-Wl,-soname,lib{}.so", name), "-Wl,--as-needed", "-lm", "-lpthread", "-ldl"};
}

bool is_compiled(const SourceFile& file) { return file.name.ends_with(".c"); }
std::string object_of(const SourceFile& file) { return file.name.substr(0, file.name.size() - 1) + "o"; }

const cpu::InstructionSet* instructions_of(const std::string& target) {
  const auto& known = lasting([] { return cpu::known_instruction_sets(); });
  const auto found = std::ranges::find(known, target, &cpu::InstructionSet::target);
  return found == known.end() ? nullptr : &*found;
}

/// A driver cannot load what a later NVRTC compiles, so where there is one, the library is made for it.
cuda::Nvrtc open_nvrtc() {
  int version = 0;
  try {
    const cuda::Driver driver = cuda::Driver::open();
    driver.call(driver.cuDriverGetVersion, &version);
  } catch (const DeviceError&) {
    return cuda::Nvrtc::open();
  }
  return cuda::Nvrtc::open(version / 1000);
}

KernelCode processor_code(const Compiled& compiled, const cpu::InstructionSet& instructions,
                          const std::string& prefix) {
  KernelCode code{.runs_here = prefix + "_runs_here"};
  std::string tests;
  for (const std::string& flag : instructions.flags) {
    if (!flag.starts_with("-m") || flag.find('=') != std::string::npos) continue;
    tests += " &&\n      ";
    tests += flag == "-mf16c" ? "pel_has_f16c()" : fmt::format("__builtin_cpu_supports(\"{}\")", flag.substr(2));
  }
  code.declarations = fmt::format("static int {}(void) {{\n{}  return 1{};\n}}\n", code.runs_here,
                                  tests.empty() ? "" : "  __builtin_cpu_init();\n", tests);
  for (std::size_t i = 0; i < compiled.kernels.size(); ++i) {
    if (i % kKernelsInAFile == 0)
      code.files.push_back({fmt::format("{}_{}.c", prefix, i / kKernelsInAFile), "", instructions.flags});
    // Two targets may have a kernel of one name.
    const std::string& name = compiled.kernels[i].program.name;
    const std::string symbol = fmt::format("{}_{}", prefix, name);
    code.files.back().text += fmt::format("#define {} {}\n{}\n", name, symbol, compiled.kernels[i].source);
    code.declarations += fmt::format("pel_entry {};\n", symbol);
    code.fields.push_back(symbol + ", {NULL, NULL}");
  }
  return code;
}

std::string embedded(const std::string& symbol, std::string_view bytes) {
  std::string text = fmt::format("_Alignas(16) const char {}[] =", symbol);
  for (std::size_t at = 0; at < bytes.size(); at += kBytesInALine)
    text += "\n    " + c_string(bytes.substr(at, kBytesInALine));
  return text + ";\n";
}

KernelCode gpu_code(const Compiled& compiled, const Target& target, const std::string& prefix) {
  // A cubin runs on one generation. The driver compiles PTX for later ones, unless it uses what only its own has.
  Words architectures{target.name};
  if (!target.name.ends_with('a')) architectures.push_back("compute" + target.name.substr(target.name.find('_')));
  const cuda::Nvrtc nvrtc = open_nvrtc();
  Words images(compiled.kernels.size() * architectures.size());
  run_in_parallel(images.size(), available_processors(), [&](std::size_t i) {
    images[i] =
        nvrtc.compile(compiled.kernels[i / architectures.size()].source, architectures[i % architectures.size()]).code;
  });

  KernelCode code{.files = {{prefix + ".cu"}, {prefix + ".c", "// What NVRTC made of " + prefix + ".cu.\n"}},
                  .runs_here = "NULL"};
  for (std::size_t i = 0; i < compiled.kernels.size(); ++i) {
    code.files[0].text += compiled.kernels[i].source + "\n";
    Words symbols{"NULL", "NULL"};
    for (std::size_t j = 0; j < architectures.size(); ++j) {
      symbols[j] = fmt::format("{}_{}_{}", prefix, compiled.kernels[i].program.name, j == 0 ? "cubin" : "ptx");
      code.files[1].text += embedded(symbols[j], images[i * architectures.size() + j]);
      code.declarations += fmt::format("extern const char {}[];\n", symbols[j]);
    }
    code.fields.push_back(fmt::format("NULL, {{{}}}", joined(symbols)));
  }
  return code;
}

}  // namespace

Machine machine_for(const std::string& name, const Device& own, const Numerics& numerics) {
  const auto of = [&](const Device& device) { return Machine{device.target(), plans_for(device, numerics)}; };
  const auto is_built = [](const std::string& each) {
    return instructions_of(each) != nullptr || target_named(each).language == Language::Cuda;
  };
  const Words names = target_names();
  if (std::ranges::count(names, name) == 0 || !is_built(name)) {
    Words built;
    std::ranges::copy_if(names, std::back_inserter(built), is_built);
    fail<ValueError>("export: this machine builds for {}, and not for {}", joined(built), formats::quoted(name));
  }
  if (own.target().name == name) return of(own);
  if (std::ranges::count(cpu::instruction_sets(), name, &cpu::InstructionSet::target) != 0)
    return of(device("CPU:" + name));
  Target target = target_named(name);
  if (target.language == Language::C) target.processors = thread_count();
  return {std::move(target), plans_for_target(name, numerics)};
}

KernelCode kernel_code(const Compiled& compiled, const Target& target, const std::string& prefix) {
  return target.language == Language::Cuda ? gpu_code(compiled, target, prefix)
                                           : processor_code(compiled, *instructions_of(target.name), prefix);
}

std::string build_library(const std::string& name, const std::vector<SourceFile>& files) {
  const std::string compiler = posix::find_program(device("CPU").renderer().name()).value_or("");
  const posix::TemporaryFolder folder;
  const auto run = [&](std::initializer_list<Words> parts) {
    Words arguments{compiler};
    for (const Words& part : parts) arguments.insert(arguments.end(), part.begin(), part.end());
    if (const posix::Finished finished = posix::run_program(arguments, folder.path()); finished.failed)
      fail<DeviceError>("export: {} failed: {}", joined(arguments, " "), finished.output.substr(0, kLongestMessage));
  };
  Words objects;
  for (const SourceFile& file : files) {
    formats::write_file(folder.path() + "/" + file.name, file.text);
    if (is_compiled(file)) objects.push_back(object_of(file));
  }
  run_in_parallel(files.size(), available_processors(), [&](std::size_t i) {
    if (is_compiled(files[i])) run({common_flags(), files[i].flags, {"-c", files[i].name}});
  });
  run({objects, link_flags(name), {"-o", "library.so"}});
  return formats::read_file(folder.path() + "/library.so", INT64_MAX);
}

SourceFile makefile_for(const std::string& name, const std::vector<SourceFile>& files) {
  Words objects;
  std::string rules;
  for (const SourceFile& file : files) {
    if (!is_compiled(file)) continue;
    objects.push_back(object_of(file));
    rules += fmt::format("{}: {}\n\t$(CC) $(CFLAGS) $(REQUIRED) {} -c $< -o $@\n", objects.back(), file.name,
                         joined(file.flags, " "));
  }
  return {name + ".mk",
          fmt::format("# make -f {0}.mk builds the library again.\nREQUIRED = {1}\n\nlib{0}.so: {2}\n\t$(CC) "
                      "$(LDFLAGS) $^ {3} -o $@\n{4}",
                      name, joined(common_flags(), " "), joined(objects, " "), joined(link_flags(name), " "), rules)};
}

}  // namespace pellucid::exporting
