#include "backends/vulkan/launch.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/fail.h"
#include "render/spirv.h"

namespace pellucid::vulkan {
namespace {

using render::spirv::ArgumentBlock;
using Slot = std::uint64_t;

void add_barrier(const Driver& driver, VkCommandBuffer commands, VkPipelineStageFlags after,
                 VkPipelineStageFlags before, VkAccessFlags written, VkAccessFlags used) {
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, written, used};
  driver.CmdPipelineBarrier(commands, after, before, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

/// The most rounds that one thread's loops may make in all.
double most_rounds(const ir::Program& program) {
  constexpr double kRemainderRounds = 4400;
  std::vector<double> repeats{1};
  double rounds = 0;
  for (const ir::Node& node : program.instructions) {
    if (node.is(ir::Op::Range))
      rounds += repeats.emplace_back(repeats.back() * (static_cast<double>(node[0].max()) + 1));
    if (node.is(ir::Op::End)) repeats.pop_back();
    if (node.is(ir::Op::Mod) && is_float(node.dtype())) rounds += repeats.back() * kRemainderRounds;
  }
  return rounds;
}

class Kernel final : public LoadedKernel {
 public:
  Kernel(std::shared_ptr<const Pipeline> pipeline, const ir::Program& program)
      : pipeline_(std::move(pipeline)), name_(program.name), block_(program) {
    if (block_.slots * sizeof(Slot) > ArgumentBlock::kMostBytes)
      fail<DeviceError>("{} has more arguments than a uniform buffer holds", name_);
    if (pipeline_->queue().context().hardware().cuts_loops_short && most_rounds(program) > UINT16_MAX)
      fail<DeviceError>("{} may loop over 65535 times, where this lavapipe may stop. Use Mesa 26 or later.", name_);
    for (const ir::Node& scalar : program.scalars) scalar_types_.push_back(scalar.dtype());
  }

  void launch(const KernelCall& call) const override {
    thread_local std::vector<Slot> arguments;
    arguments.resize(slots());
    const VkDispatchIndirectCommand grid = write_arguments(call, arguments);
    const Queue::Recorder record = [&](VkCommandBuffer commands) {
      bind(commands);
      driver().CmdDispatch(commands, grid.x, grid.y, grid.z);
    };
    pipeline_->queue().run(record, std::as_bytes(std::span(arguments)));
  }

  [[nodiscard]] void* native_handle() const override { return pipeline_->handle(); }
  void add_stats(KernelStats& stats) const override { pipeline_->add_stats(stats); }

  [[nodiscard]] std::size_t slots() const { return block_.slots; }
  void bind(VkCommandBuffer commands) const {
    driver().CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline_->handle());
  }

  VkDispatchIndirectCommand write_arguments(const KernelCall& call, std::span<Slot> to) const {
    constexpr std::int64_t kMost = ArgumentBlock::kMostGroups;
    if (call.blocks > INT32_MAX) fail<DeviceError>("{} needs {} blocks, more than a grid can have", name_, call.blocks);
    const auto blocks = static_cast<std::uint32_t>(call.blocks);
    const auto rows = static_cast<std::uint32_t>(std::max<std::int64_t>((blocks + kMost - 1) / kMost, 1));
    const std::array<std::uint32_t, 4> grid{(blocks + rows - 1) / rows, rows, 1, blocks};
    std::memcpy(to.data(), grid.data(), sizeof grid);
    for (std::size_t i = 0; i < call.buffers.size(); ++i)
      to[ArgumentBlock::kFirstBuffer + i] = reinterpret_cast<std::uintptr_t>(call.buffers[i]);
    for (std::size_t i = 0; i < scalar_types_.size(); ++i) {
      const ir::Scalar value{call.scalars[i]};
      const DType type = scalar_types_[i];
      to[block_.first_scalar + i] = is_float(type) && type != DType::Float64
                                        ? std::bit_cast<std::uint32_t>(static_cast<float>(round_to(type, value.real())))
                                        : value.bits;
    }
    return {grid[0], grid[1], grid[2]};
  }

 private:
  [[nodiscard]] const Driver& driver() const { return pipeline_->queue().context().driver(); }

  std::shared_ptr<const Pipeline> pipeline_;
  std::string name_;
  ArgumentBlock block_;
  std::vector<DType> scalar_types_;
};

class Module final : public LoadedModule {
 public:
  explicit Module(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}
  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    return std::make_unique<Kernel>(pipeline_, admitted.program());
  }

 private:
  std::shared_ptr<const Pipeline> pipeline_;
};

class Graph final : public NativeGraph {
 public:
  Graph(Queue& queue, Memory& memory)
      : queue_(&queue), memory_(&memory), commands_(queue.context(), VK_COMMAND_BUFFER_LEVEL_SECONDARY, 1) {}
  ~Graph() override {
    queue_->wait_quietly(last_run_);
    if (room_.handle != nullptr) memory_->free(room_);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void build(std::span<const Node> nodes) {
    for (const Node& node : nodes) {
      const auto* kernel = static_cast<const Kernel*>(node.kernel);
      steps_.push_back({kernel, arguments_.size()});
      arguments_.resize(arguments_.size() + ArgumentSet::aligned(kernel->slots() * sizeof(Slot)) / sizeof(Slot));
      update(steps_.size() - 1, *node.call);
    }
    room_ = memory_->allocate(arguments_.size() * sizeof(Slot) + ArgumentBlock::kMostBytes, {});
    place_ = memory_->locate(room_);
    set_.emplace(queue_->context(), place_.buffer, place_.offset);
    record();
  }

  void update(std::size_t node, const KernelCall& call) override {
    const auto& [kernel, first] = steps_[node];
    kernel->write_arguments(call, std::span(arguments_).subspan(first, kernel->slots()));
    first_changed_ = std::min(first_changed_, first);
    end_of_changes_ = std::max(end_of_changes_, first + kernel->slots());
  }

  void launch() override {
    const Driver& driver = queue_->context().driver();
    last_run_ = queue_->run([&](VkCommandBuffer commands) {
      constexpr std::size_t kSlotsAtOnce = 65536 / sizeof(Slot);
      for (std::size_t at = first_changed_; at < end_of_changes_; at += kSlotsAtOnce) {
        driver.CmdUpdateBuffer(commands, place_.buffer, place_.offset + at * sizeof(Slot),
                               std::min(end_of_changes_ - at, kSlotsAtOnce) * sizeof(Slot), &arguments_[at]);
      }
      if (first_changed_ < end_of_changes_) {
        add_barrier(driver, commands, VK_PIPELINE_STAGE_TRANSFER_BIT,
                    VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT | VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                    VK_ACCESS_TRANSFER_WRITE_BIT, VK_ACCESS_INDIRECT_COMMAND_READ_BIT | VK_ACCESS_UNIFORM_READ_BIT);
      }
      VkCommandBuffer recorded = commands_[0];
      driver.CmdExecuteCommands(commands, 1, &recorded);
    });
    first_changed_ = SIZE_MAX;
    end_of_changes_ = 0;
  }

 private:
  struct Step {
    const Kernel* kernel;
    std::size_t first_slot;
  };

  void record() {
    const Context& context = queue_->context();
    const Driver& driver = context.driver();
    VkCommandBuffer commands = commands_[0];
    const VkCommandBufferInheritanceInfo nothing{VK_STRUCTURE_TYPE_COMMAND_BUFFER_INHERITANCE_INFO};
    const VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
                                        VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, &nothing};
    context.check(driver.BeginCommandBuffer(commands, &info), "vkBeginCommandBuffer");
    for (const auto& [kernel, first] : steps_) {
      if (first != 0) {
        add_barrier(driver, commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                    VK_ACCESS_SHADER_WRITE_BIT, VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
      }
      kernel->bind(commands);
      set_->bind(commands, first * sizeof(Slot));
      driver.CmdDispatchIndirect(commands, place_.buffer, place_.offset + first * sizeof(Slot));
    }
    context.check(driver.EndCommandBuffer(commands), "vkEndCommandBuffer");
  }

  Queue* queue_;
  Memory* memory_;
  std::vector<Step> steps_;
  std::vector<Slot> arguments_;  ///< As the next launch is to find them.
  std::size_t first_changed_ = SIZE_MAX;
  std::size_t end_of_changes_ = 0;
  Allocation room_;
  Memory::Place place_;
  std::optional<ArgumentSet> set_;
  CommandPool commands_;
  Queue::Ticket last_run_ = 0;
};

}  // namespace

std::unique_ptr<LoadedModule> module_of(std::shared_ptr<const Pipeline> pipeline) {
  return std::make_unique<Module>(std::move(pipeline));
}

std::unique_ptr<NativeGraph> record_graph(Queue& queue, Memory& memory, std::span<const NativeGraph::Node> nodes) {
  auto graph = std::make_unique<Graph>(queue, memory);
  graph->build(nodes);
  return graph;
}

}  // namespace pellucid::vulkan
