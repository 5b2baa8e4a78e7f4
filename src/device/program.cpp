#include "pellucid/device/program.h"

#include "base/fail.h"
#include "base/lasting.h"
#include "base/lru_cache.h"
#include "device/counting.h"
#include "device/formulas.h"
#include "device/modules.h"

namespace pellucid {
namespace {

LruCache<std::string, PipelineStats>& loaded_kernels() {
  return lasting([] { return LruCache<std::string, PipelineStats>(4096); });
}

void check_argument(const AdmittedKernel& admitted, std::size_t slot, const BufferPtr& buffer,
                    const ir::Bindings& scalars) {
  const ir::Program& program = admitted.program();
  const ir::Node& param = program.buffers[slot];
  const Device& device = admitted.device();
  if (!buffer || &buffer->device() != &device) {
    fail<ValueError>("{}: buffer {} is not on {}", program.name, slot, device.name());
  }
  std::int64_t size = 1;
  for (const ir::Node& extent : param.shape()) size *= ir::evaluate(extent, scalars).integer();
  if (buffer->dtype() != param.dtype() || buffer->size() < size) {
    fail<ValueError>("{}: buffer {} has {} elements of {}, and needs {} of {}", program.name, slot, buffer->size(),
                     name_of(buffer->dtype()), size, name_of(param.dtype()));
  }
  const std::size_t alignment = device.backend().traits().alignment;
  if (reinterpret_cast<std::uintptr_t>(buffer->address()) % alignment != 0) {
    fail<ValueError>("{}: buffer {} does not start at a multiple of {} bytes", program.name, slot, alignment);
  }
  if (!buffer->spec().read_only) return;
  for (const ir::Node& node : program.instructions) {
    if (node.is(ir::Op::Store) ? node[0][0] == param : node.is(ir::Op::BulkStore) && node[1][0] == param) {
      fail<ValueError>("{}: buffer {} is read-only, and the kernel writes to it", program.name, slot);
    }
  }
}

}  // namespace

struct DeviceProgram::State {
  AdmittedKernel admitted;
  ModulePtr module;
  std::unique_ptr<LoadedKernel> loaded;
  KernelStats stats;
};

const AdmittedKernel& DeviceProgram::admitted() const { return state_->admitted; }
const LoadedKernel& DeviceProgram::loaded() const { return *state_->loaded; }
const KernelStats& DeviceProgram::stats() const { return state_->stats; }

std::optional<double> DeviceProgram::operator()(std::span<const BufferPtr> buffers, const ir::Bindings& scalars,
                                                const LaunchOptions& options) const {
  const ir::Program& program = admitted().program();
  if (buffers.size() != program.buffers.size()) {
    fail<ValueError>("{} takes {} buffers, not {}", program.name, program.buffers.size(), buffers.size());
  }
  if (options.threads.value_or(program.threads) != program.threads) {
    fail<ValueError>("{} is compiled for {} threads, not {}", program.name, program.threads, *options.threads);
  }

  KernelCall call;
  for (const ir::Node& symbol : admitted().symbols()) call.scalars.push_back(checked_value(symbol, scalars).bits);
  const std::int64_t blocks = ir::evaluate(program.blocks, scalars).integer();
  call.blocks = options.blocks.value_or(blocks);
  if (call.blocks < 0 || call.blocks > blocks || call.blocks % program.cluster != 0) {
    fail<ValueError>("{} runs up to {} blocks in clusters of {}, not {}", program.name, blocks, program.cluster,
                     call.blocks);
  }
  for (std::size_t slot = 0; slot < buffers.size(); ++slot) {
    check_argument(admitted(), slot, buffers[slot], scalars);
    call.buffers.push_back(buffers[slot]->address());
    call.bytes.push_back(buffers[slot]->bytes());
  }

  const auto launch = [&] {
    if (call.blocks == 0) return;
    loaded().launch(call);
    ++counting::kernels_launched;
  };
  if (options.wait) return admitted().device().backend().time(launch, options.timeout_seconds);
  launch();
  return std::nullopt;
}

std::vector<DeviceProgram> compile_programs(std::span<const AdmittedKernel> kernels) {
  if (kernels.empty()) return {};
  Device& device = kernels.front().device();
  for (const AdmittedKernel& each : kernels) {
    if (&each.device() != &device) fail<ValueError>("compile_programs: the kernels were admitted to different devices");
  }

  const std::vector<ModulePtr> modules = modules_for(kernels, device);
  std::vector<DeviceProgram> programs;
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    const ir::Program& program = kernels[i].program();
    std::unique_ptr<LoadedKernel> loaded = modules[i]->loaded->kernel(kernels[i]);
    device.backend().prepare(kernels[i], *loaded);
    KernelStats stats = device.renderer().stats(modules[i]->report, program.name);
    loaded->add_stats(stats);
    loaded_kernels().insert(device.name() + " " + program.name,
                            {device.name(), program.name, program.local_bytes, stats});
    programs.push_back(DeviceProgram(std::make_shared<DeviceProgram::State>(
        DeviceProgram::State{kernels[i], modules[i], std::move(loaded), std::move(stats)})));
  }
  return programs;
}

std::vector<PipelineStats> pipeline_stats() { return loaded_kernels().values(); }

}  // namespace pellucid
