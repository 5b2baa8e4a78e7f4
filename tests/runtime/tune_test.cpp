#include "pellucid/runtime/tune.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "backends/cpu/backend.h"
#include "device/support.h"
#include "interp/graphs.h"
#include "pellucid/base/decisions.h"
#include "pellucid/runtime/executable.h"

namespace pellucid::graphs {
namespace {

using testing::has;

/// What the test says of each plan, by its text.
struct Script {
  std::map<std::string, double> seconds;  ///< Any other takes kUsualSeconds.
  std::string unloadable;
  std::string lazy;    ///< Writes nothing.
  std::string sloppy;  ///< Gets one element of its result wrong.
  std::int64_t sloppy_at = 0;
  int flushes = 0;
  double clock = 0;
};
constexpr double kUsualSeconds = 1e-3;

Script& script() {
  static Script instance;
  return instance;
}

class ScriptedKernel final : public LoadedKernel {
 public:
  ScriptedKernel(std::unique_ptr<LoadedKernel> real, const CompiledKernel& kernel)
      : real_(std::move(real)), plan_(kernel.plan), result_(kernel.kernel[0][0][0][0].number()) {}

  void launch(const KernelCall& call) const override {
    script().clock += script().seconds.contains(plan_) ? script().seconds.at(plan_) : kUsualSeconds;
    if (plan_ != script().lazy) real_->launch(call);
    if (plan_ == script().sloppy) static_cast<float*>(call.buffers.at(result_))[script().sloppy_at] += 100;
  }

 private:
  std::unique_ptr<LoadedKernel> real_;
  std::string plan_;
  std::int64_t result_;
};

class ScriptedModule final : public LoadedModule {
 public:
  explicit ScriptedModule(std::unique_ptr<LoadedModule> real) : real_(std::move(real)) {}

  [[nodiscard]] std::unique_ptr<LoadedKernel> kernel(const AdmittedKernel& admitted) const override {
    if (admitted.kernel().plan == script().unloadable) throw DeviceError("out of registers");
    return std::make_unique<ScriptedKernel>(real_->kernel(admitted), admitted.kernel());
  }

 private:
  std::unique_ptr<LoadedModule> real_;
};

/// The processor, with the script's clock and the script's faults.
class Scripted final : public Backend {
 public:
  [[nodiscard]] const BackendTraits& traits() const override { return real_->traits(); }
  Allocator& allocator() override { return real_->allocator(); }
  std::vector<Renderer*> renderers() override { return real_->renderers(); }
  std::unique_ptr<LoadedModule> load(const Binary& binary) override {
    return std::make_unique<ScriptedModule>(real_->load(binary));
  }
  void synchronize() override {}
  void invalidate_caches() override { ++script().flushes; }
  double time(const std::function<void()>& queue_work, std::optional<double> timeout_seconds) override {
    script().clock = 0;
    queue_work();
    if (timeout_seconds && script().clock > *timeout_seconds) throw DeviceError("it ran past its timeout");
    return script().clock;
  }

 private:
  std::unique_ptr<Backend> real_ = cpu::open_backend("");
};

Device& scripted() {
  static Device instance("SCRIPTED", std::make_unique<Scripted>());
  return instance;
}

class Tune : public ::testing::Test {
 protected:
  static constexpr int kSide = 200;

  void SetUp() override {
    script() = {};
    clear_plans();
    for (int slot = 0; slot < 2; ++slot) {
      std::vector<float> values(kSide * kSide);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((i * 7 + slot) % 11) - 5;
      inputs_.push_back(testing::floats(scripted(), values));
    }
    executable_ = make_executable(ir::tuple({matmul(input(0, {kSide, kSide}), input(1, {kSide, kSide}))}), scripted());
    plans_ = plans_of(executable_->compiled()->kernels.at(0), scripted().target());
    ASSERT_GE(plans_.size(), 5);
  }
  void TearDown() override { clear_plans(); }

  TunedKernel tuned(const TuneOptions& options = {}) {
    report_ = tune([&] { static_cast<void>(executable_->run(inputs_)); }, options);
    return report_.kernels.at(0);
  }
  [[nodiscard]] std::string plan_in_use() const { return executable_->compiled()->kernels.at(0).plan; }

  void expect_the_product() const {
    const std::vector<float> a = testing::download(inputs_[0]);
    const std::vector<float> b = testing::download(inputs_[1]);
    std::vector<float> wanted(a.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      for (std::size_t k = 0; k < kSide; ++k) wanted[i] += a[i / kSide * kSide + k] * b[k * kSide + i % kSide];
    }
    EXPECT_EQ(testing::download(executable_->run(inputs_).at(0)), wanted);
  }

  static std::string why_dropped(const TunedKernel& kernel, const std::string& plan) {
    const auto found = std::ranges::find(kernel.trials, plan, &Trial::plan);
    return found == kernel.trials.end() ? "(it was not tried)" : found->dropped;
  }

  std::vector<BufferPtr> inputs_;
  ExecutablePtr executable_;
  std::vector<std::string> plans_;
  TuneReport report_;
};

TEST_F(Tune, TheFastestPlanWinsAndIsUsedFromThenOn) {
  script().seconds = {{plans_[1], 8e-4}, {plans_[3], 5e-4}};
  const TunedKernel kernel = tuned();
  EXPECT_EQ(kernel.plan_before, plans_[0]);
  EXPECT_EQ(kernel.plan, plans_[3]);
  EXPECT_DOUBLE_EQ(report_.speedup(), 2);
  EXPECT_GE(script().flushes, std::ssize(kernel.trials));
  EXPECT_EQ(plan_in_use(), plans_[3]);
  expect_the_product();
  clear_plans();
  EXPECT_EQ(plan_in_use(), plans_[0]);
}

TEST_F(Tune, AGainWithinTheNoiseChangesNothing) {
  script().seconds = {{plans_[1], 0.995 * kUsualSeconds}};
  EXPECT_EQ(tuned().plan, plans_[0]);
}

TEST_F(Tune, ACandidateThatIsWrongOrBrokenOrSlowIsDroppedWithADecision) {
  script().seconds = {{plans_[1], 1e-5}, {plans_[2], 1e-5}, {plans_[3], 5}, {plans_[4], 5e-4}};
  script().lazy = plans_[1];
  script().unloadable = plans_[2];
  record_decisions(4096);
  const TunedKernel kernel = tuned();
  const std::vector<Decision> made = decisions();
  stop_recording_decisions();
  EXPECT_TRUE(has(why_dropped(kernel, plans_[1]), "it is wrong: element ["));
  EXPECT_TRUE(has(why_dropped(kernel, plans_[2]), "it failed to compile: out of registers"));
  EXPECT_TRUE(has(why_dropped(kernel, plans_[3]), "past its timeout"));
  EXPECT_EQ(std::ranges::count(made, "to drop a candidate", &Decision::chose), 3);
  EXPECT_EQ(kernel.plan, plans_[4]);
  expect_the_product();
}

TEST_F(Tune, OneWrongElementIsEnoughWhereverItLies) {
  script().seconds = {{plans_[1], 1e-5}};
  script().sloppy = plans_[1];
  for (const int at : {0, 77 * kSide + 131, 153 * kSide + 42, kSide * kSide - 1}) {
    script().sloppy_at = at;
    const TunedKernel kernel = tuned({.progress = [](double, const TunedKernel& now) { return now.trials.empty(); }});
    EXPECT_EQ(kernel.plan, plans_[0]) << at;
    EXPECT_TRUE(has(why_dropped(kernel, plans_[1]), "buffer")) << at;
  }
}

TEST_F(Tune, AnInterruptKeepsWhatWasFound) {
  script().seconds = {{plans_[1], 8e-4}, {plans_[3], 5e-4}};
  const TunedKernel kernel = tuned({.progress = [](double, const TunedKernel& now) { return now.trials.size() < 2; }});
  EXPECT_TRUE(report_.interrupted);
  EXPECT_EQ(kernel.trials.size(), 3);
  EXPECT_EQ(plan_in_use(), plans_[1]);
}

TEST_F(Tune, AnExceptionKeepsWhatWasFoundAndLetsTheCallFinish) {
  script().seconds = {{plans_[1], 8e-4}, {plans_[3], 5e-4}};
  int begun = 0;
  int finished = 0;
  const auto work = [&] {
    ++begun;
    static_cast<void>(executable_->run(inputs_));
    ++finished;
  };
  const auto progress = [](double, const TunedKernel& now) {
    return now.trials.size() < 2 ? true : throw std::logic_error("stop");
  };
  EXPECT_THROW(tune(work, {.progress = progress}), std::logic_error);
  EXPECT_EQ(finished, begun);
  EXPECT_EQ(plan_in_use(), plans_[1]);
}

TEST_F(Tune, AKernelThatWritesOverItsOperandIsTunedOnThatOperand) {
  const int rows = static_cast<int>(scripted().target().l2_bytes / 1024) + 8;
  const Node product = matmul(input(0, {rows, 16}), input(1, {16, 256}));
  const Node centred = product - expand(reduce(Op::Add, product, 1), product.shape());
  executable_ = make_executable(ir::tuple({matmul(centred, input(2, {256, 16}))}), scripted());
  inputs_.clear();
  for (const int count : {rows * 16, 4096, 4096}) {
    std::vector<float> values(count);
    for (int i = 0; i < count; ++i) values[i] = static_cast<float>(i % 7 - 3);
    inputs_.push_back(testing::floats(scripted(), values));
  }
  const CompiledKernel middle = executable_->compiled()->kernels.at(1);
  ASSERT_EQ(middle.slots, 1);
  const std::vector<float> before = testing::download(executable_->run(inputs_).at(0));
  const std::vector<std::string> plans = plans_of(middle, scripted().target());
  script().seconds = {{plans[0], 1e-2}, {plans[1], 1e-5}, {plans[2], 1e-4}};
  script().lazy = plans[1];
  const TunedKernel kernel = tuned({.progress = [](double, const TunedKernel& now) { return now.trials.size() < 2; }});
  EXPECT_TRUE(has(why_dropped(kernel, plans[1]), "it is wrong"));
  EXPECT_EQ(kernel.plan, plans[2]);
  EXPECT_EQ(testing::download(executable_->run(inputs_).at(0)), before);
}

TEST_F(Tune, PlansHoldForOneDeviceAndOnePolicy) {
  script().seconds = {{plans_[1], 5e-4}};
  tuned();
  EXPECT_EQ(plans_for(scripted(), {}).size(), 1);
  EXPECT_TRUE(plans_for(scripted(), {.tf32 = true}).empty());
  EXPECT_TRUE(plans_for(device("interp:sm_90a"), {}).empty());
}

TEST_F(Tune, SavedPlansComeBackWhenPinned) {
  script().seconds = {{plans_[2], 5e-4}};
  tuned();
  const posix::TemporaryFolder folder;
  const std::string path = folder.path() + "/plans";
  save_plans(path);
  clear_plans();
  pin_plans(path);
  std::remove(path.c_str());
  EXPECT_EQ(plan_in_use(), plans_[2]);
}

}  // namespace
}  // namespace pellucid::graphs
