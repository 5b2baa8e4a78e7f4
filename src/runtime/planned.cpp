// The executable of a compiled graph, which is compiled anew when a plan for one of its kernels changes.

#include <algorithm>
#include <atomic>

#include "base/fail.h"
#include "base/float_environment.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"
#include "pellucid/spec/accesses.h"
#include "runtime/executables.h"
#include "runtime/plan_table.h"
#include "runtime/schedules.h"

namespace pellucid {
namespace {

using PlanMap = std::map<std::string, std::string>;

void prove_accesses(const Compiled& compiled) {
  ir::Nodes assumptions;
  for (const Requirement& requirement : compiled.requirements) assumptions.push_back(requirement.condition);
  for (const CompiledKernel& kernel : compiled.kernels) {
    const std::vector<ir::AccessDoubt> doubts = ir::doubtful_accesses(kernel.program, assumptions);
    if (doubts.empty()) continue;
    const auto wrong = std::ranges::count(doubts, ir::AccessDoubt::Kind::Wrong, &ir::AccessDoubt::kind);
    fail<InternalError>("PELLUCID_CHECK_OOB: kernel {} has {} wrong and {} unproved accesses. One is {}",
                        kernel.program.name, wrong, std::ssize(doubts) - wrong,
                        std::ranges::max(doubts, {}, &ir::AccessDoubt::kind).message);
  }
}

class Planned final : public Executable {
 public:
  Planned(ir::Node outputs, Device& device, ExecutableOptions options)
      : outputs_(std::move(outputs)), device_(&device), options_(std::move(options)) {
    follow_plans();
  }

  [[nodiscard]] std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                           const ir::Bindings& bindings) const override {
    return current().run(inputs, bindings);
  }
  [[nodiscard]] Device& device() const override { return *device_; }
  [[nodiscard]] const Compiled* compiled() const override { return current().compiled(); }

 private:
  const Executable& current() const {
    if (version_.load(std::memory_order_acquire) != plans_version()) follow_plans();
    return *current_.load(std::memory_order_acquire);
  }

  /// Whether what was compiled with the plans `before` is what `now` would give.
  static bool agrees(const Compiled& compiled, const PlanMap& before, const PlanMap& now) {
    return std::ranges::all_of(compiled.kernels, [&](const CompiledKernel& kernel) {
      const auto was = before.find(kernel.key);
      const auto is = now.find(kernel.key);
      if (is == now.end()) return was == before.end();
      return is->second == kernel.plan || (was != before.end() && was->second == is->second);
    });
  }

  void follow_plans() const {
    const std::lock_guard lock(mutex_);
    const std::uint64_t version = plans_version();
    const CompileOptions how{.numerics = options_.numerics,
                             .donated = options_.donated,
                             .plans = plans_for(*device_, options_.numerics),
                             .threads = available_processors()};
    auto found = std::ranges::find_if(
        made_, [&](const Made& made) { return agrees(*made.replay->compiled(), made.plans, how.plans); });
    if (found == made_.end()) {
      if (!made_.empty()) check_compilation_allowed("a plan was tuned or pinned since");
      const StandardFloats floats;
      Compiled compiled = compile_or_load(outputs_, device_->target(), how);
      if (flag_switch("PELLUCID_CHECK_OOB")) prove_accesses(compiled);
      found = made_.insert(made_.end(),
                           {how.plans, make_replay(std::move(compiled), outputs_, *device_, options_.numerics)});
    }
    current_.store(found->replay.get(), std::memory_order_release);
    version_.store(version, std::memory_order_release);
  }

  struct Made {
    PlanMap plans;
    ExecutablePtr replay;
  };

  ir::Node outputs_;
  Device* device_;
  ExecutableOptions options_;

  mutable ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  mutable std::vector<Made> made_;  ///< Earlier ones stay, since other threads may be running them.
  mutable std::atomic<const Executable*> current_{nullptr};
  mutable std::atomic<std::uint64_t> version_{0};
};

}  // namespace

ExecutablePtr make_planned(const ir::Node& outputs, Device& device, const ExecutableOptions& options) {
  return std::make_shared<Planned>(outputs, device, options);
}

}  // namespace pellucid
