#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <set>

#include "command.h"
#include "files.h"
#include "model_options.h"
#include "output.h"
#include "pellucid/base/files.h"
#include "pellucid/device/host_allocator.h"
#include "pellucid/ir/text.h"
#include "pellucid/runtime/profile.h"

namespace pellucid::cli {
namespace {

constexpr int kListVersion = 1;

struct Arguments {
  ModelChoice model;
  std::string target;
  std::string output;
};

/// Has a target and no hardware: its kernels do nothing, so a model shows its launches and computes no value.
class Rehearsal final : public Backend, private Renderer {
 public:
  explicit Rehearsal(std::string_view target) : target_(target_named(target)) {}

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return allocator_; }
  std::vector<Renderer*> renderers() override { return {this}; }
  std::unique_ptr<LoadedModule> load(const Binary& /*binary*/) override { return std::make_unique<Module>(); }
  void synchronize() override {}

 private:
  struct Kernel final : LoadedKernel {
    void launch(const KernelCall& /*call*/) const override {}
  };
  struct Module final : LoadedModule {
    [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& /*admitted*/) const override {
      return std::make_unique<Kernel>();
    }
  };

  [[nodiscard]] std::string name() const override { return target_.name; }
  [[nodiscard]] Target target() const override { return target_; }

  Target target_;
  BackendTraits traits_{.description = "a rehearsal", .host_memory = true};
  HostAllocator allocator_;
};

std::string expression(const ir::Node& size) { return ir::summary(size, 32); }

JsonObject buffer_json(const Compiled& plan, int number, bool written) {
  const PlannedBuffer& buffer = plan.buffers[number];
  constexpr std::array kKinds = {"input", "result", "temporary", "error_word"};
  return JsonObject()
      .integer("buffer", number)
      .text("kind", kKinds.at(static_cast<std::size_t>(buffer.kind)))
      .integer("index", buffer.index)
      .text("dtype", name_of(buffer.dtype))
      .text("elements", expression(buffer.elements))
      .text("access", written ? "write" : "read");
}

JsonObject launch_json(const Compiled& plan, const Launch& launch) {
  const CompiledKernel& kernel = plan.kernels[launch.kernel];
  std::vector<JsonObject> buffers;
  for (int slot = 0; slot < std::ssize(launch.buffers); ++slot) {
    buffers.push_back(buffer_json(plan, launch.buffers[slot], std::ranges::count(launch.written, slot) != 0));
  }
  std::vector<JsonObject> scalars;
  for (const ir::Node& symbol : kernel.program.scalars) {
    scalars.emplace_back().text("name", symbol.as<ir::SymbolInfo>().name).text("dtype", name_of(symbol.dtype()));
  }
  std::vector<JsonObject> views;
  for (const ir::Node& view : kernel.program.views) views.emplace_back().text("view", expression(view));
  std::string ops;
  for (const std::string& op : launch.ops) ops += (ops.empty() ? "" : " ") + op;
  return JsonObject()
      .text("kernel", kernel.program.name)
      .text("ops", ops)
      .text("plan", kernel.plan)
      .text("blocks", expression(kernel.program.blocks))
      .integer("threads", kernel.program.threads)
      .integer("cluster", kernel.program.cluster)
      .integer("local_bytes", kernel.program.local_bytes)
      .objects("buffers", buffers)
      .objects("scalars", scalars)
      .objects("views", views);
}

int write_kernels(Arguments arguments) {
  make_folder(arguments.output);
  register_backend("rehearsal", [](std::string_view target) { return std::make_unique<Rehearsal>(target); });
  arguments.model.load.device = "rehearsal:" + arguments.target;
  constexpr std::array kSuffixes = {"c", "cu", "metal", "spv"};
  const std::string_view suffix = kSuffixes.at(static_cast<std::size_t>(target_named(arguments.target).language));

  std::set<std::string> written;
  std::vector<JsonObject> calls;
  for (const Workload& workload : workloads_of(arguments.model)) {
    {
      const Profiling profiling;
      eval(workload.function(workload.inputs));
    }
    for (const ProfiledCall& call : last_profile().calls) {
      const Compiled& plan = *call.executable->compiled();
      for (const CompiledKernel& kernel : plan.kernels) {
        if (!written.insert(kernel.program.name).second) continue;
        write_text(fmt::format("{}/{}.{}", arguments.output, kernel.program.name, suffix), kernel.source);
      }
      std::vector<JsonObject> launches;
      for (const Launch& launch : plan.launches) launches.push_back(launch_json(plan, launch));
      calls.emplace_back().text("workload", workload.name).objects("launches", launches);
    }
  }
  const std::string list =
      JsonObject().integer("version", kListVersion).text("target", arguments.target).objects("calls", calls).str() +
      "\n";
  write_text(arguments.output + "/launches.json", list);
  if (arguments.model.json) print(list);
  print_note(fmt::format("Wrote {} kernels and launches.json to {}", written.size(), arguments.output));
  return 0;
}

}  // namespace

Command compile_command() {
  const auto arguments = std::make_shared<Arguments>();
  std::string targets;
  for (const std::string& name : target_names()) targets += (targets.empty() ? "" : ", ") + name;
  const auto take_target = [arguments, targets](const std::string& text) {
    if (std::ranges::count(target_names(), text) == 0)
      throw UsageError(fmt::format("is one of {}, not \"{}\"", targets, text));
    arguments->target = text;
  };

  Options options = model_options(arguments->model);
  std::erase_if(options, [](const Option& option) { return option.name == "--device" || option.name == "--threads"; });
  options.insert(options.end(),
                 {shape_option(arguments->model),
                  {"--target", "NAME", "One of " + targets, take_target, Option::Use::Required},
                  {"--output", "DIR", "The folder to write to",
                   [arguments](const std::string& text) { arguments->output = text; }, Option::Use::Required}});
  return {"compile", "Write a model's kernels as source, with their launch list. Needs no device", std::move(options),
          [arguments] { return write_kernels(*arguments); }};
}

}  // namespace pellucid::cli
