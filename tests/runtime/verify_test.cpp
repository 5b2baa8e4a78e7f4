#include "pellucid/runtime/verify.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <regex>

#include "interp/graphs.h"
#include "interp/support.h"
#include "pellucid/compile/compile.h"
#include "pellucid/ir/graph.h"
#include "runtime/executables.h"

namespace pellucid::graphs {
namespace {

using Status = KernelCheck::Status;

/// Seeded inputs from -2 to 2 that are not integers.
std::vector<BufferPtr> inputs_of(const Node& outputs, Device& device) {
  std::vector<BufferPtr> inputs;
  for (const Node& param : find_all(outputs, Op::Param)) {
    const std::int64_t count = ir::product(param.shape()).number();
    interp::Reals values = interp::small_integers(count, 1000, param.number());
    for (double& value : values) value /= 499;
    const interp::Data data(param.dtype(), values);
    inputs.resize(std::max<std::size_t>(inputs.size(), param.number() + 1));
    inputs[param.number()] = device.create_buffer(count, param.dtype());
    inputs[param.number()]->copy_in(data.bytes.data(), data.bytes.size());
  }
  return inputs;
}

VerifyReport report_of(const ExecutablePtr& executable, const Node& outputs, const VerifyOptions& options = {}) {
  const std::vector<BufferPtr> inputs = inputs_of(outputs, executable->device());
  return verify([&] { static_cast<void>(executable->run(inputs)); }, options);
}

VerifyReport report_of(const Node& output, const char* name = "cpu", const ExecutableOptions& options = {}) {
  return report_of(make_executable(ir::tuple({output}), device(name), options), ir::tuple({output}));
}

/// Verifies `meant`, where launch `at` runs the kernel that `faulty` has there.
VerifyReport report_with_fault(const Node& meant, const Node& faulty, int at, const VerifyOptions& options = {}) {
  Device& cpu = device("cpu");
  Compiled compiled = compile(ir::tuple({meant}), cpu.target());
  const Compiled other = compile(ir::tuple({faulty}), cpu.target());
  EXPECT_EQ(other.launches.size(), compiled.launches.size());
  compiled.kernels.at(compiled.launches.at(at).kernel) = other.kernels.at(other.launches.at(at).kernel);
  return report_of(make_replay(std::move(compiled), ir::tuple({meant}), cpu), ir::tuple({meant}), options);
}

void expect_all_right(const VerifyReport& report) {
  EXPECT_FALSE(report.kernels.empty());
  for (const KernelCheck& check : report.kernels) EXPECT_EQ(check.status, Status::Right) << to_text(report);
}

TEST(Verify, AcceptsEachFamily) {
  const Node x = input(0, {2, 24, 64}, DType::BFloat16);
  const Node cache = input(0, {40, 9});
  const Node update(Op::Update, cache.type(), {cache, exp(input(1, {3, 9})), ir::tuple(shape({5, 0}))}, Ints{1, 1});
  for (const char* name : {"cpu", "interp:sm_90a"}) {
    expect_all_right(report_of(softmax(matmul(input(0, {20, 33}), input(1, {33, 21}))), name));
    expect_all_right(report_of(
        narrow(matmul(input(0, {70, 21}, DType::Float16), input(1, {21, 35}, DType::Float16)), DType::Float16), name));
    expect_all_right(report_of(attention(x, input(1, {2, 24, 64}, DType::BFloat16), x, true), name));
    expect_all_right(report_of(update, name));
    expect_all_right(report_of(update, name, {.donated = {0}}));
  }
}

/// With a cache so small that any temporary is worth writing over.
Compiled compile_in_place(const Node& output) {
  Target target = device("cpu").target();
  target.l2_bytes = 8 << 10;
  return compile(ir::tuple({output}), target);
}

TEST(Verify, FollowsAKernelThatWritesOverItsOperand) {
  const auto graph = [](const Node& logits, double shift) {
    const Node centred = logits - expand(reduce(Op::Add, logits, 1), logits.shape()) * shift;
    return matmul(centred, input(2, {96, 40}));
  };
  const Node logits = matmul(input(0, {80, 40}), input(1, {40, 96}));
  const auto check = [](Compiled compiled, const Node& output) {
    EXPECT_EQ(std::ranges::count(compiled.kernels.at(1).decisions, "in_place", &Decision::site), 1);
    return report_of(make_replay(std::move(compiled), ir::tuple({output}), device("cpu")), ir::tuple({output}));
  };
  const Node meant = graph(logits, 0.25);
  const VerifyReport right = check(compile_in_place(meant), meant);
  expect_all_right(right);
  EXPECT_EQ(right.kernels.at(1).mode, "bounded + integers");

  Compiled faulty = compile_in_place(meant);
  faulty.kernels.at(1) = compile_in_place(graph(logits, 0.5)).kernels.at(1);
  const VerifyReport wrong = check(faulty, meant);
  EXPECT_EQ(wrong.first_wrong(), &wrong.kernels.at(1));

  const Node with_nan = graph(ir::apply(Op::Log, {logits}), 0.25);
  const VerifyReport spoiled = check(compile_in_place(with_nan), with_nan);
  EXPECT_EQ(std::ranges::count(spoiled.kernels, true, &KernelCheck::makes_nan), 1);
}

/// Checks a few of the plans that the tuner may pick for each kernel, from the best to the worst by the cost model.
void expect_other_plans_right(const Node& output, Device& on) {
  constexpr std::size_t kTried = 3;
  const Compiled usual = compile(ir::tuple({output}), on.target());
  for (std::size_t kernel = 0; kernel < usual.kernels.size(); ++kernel) {
    const std::vector<std::string> plans = plans_of(usual.kernels[kernel], on.target());
    EXPECT_EQ(plans.at(0), usual.kernels[kernel].plan);
    for (std::size_t rank = 1; rank < plans.size(); rank += plans.size() / kTried + 1) {
      SCOPED_TRACE(plans[rank]);
      Compiled other = compile(ir::tuple({output}), on.target(), {.plans = {{usual.kernels[kernel].key, plans[rank]}}});
      EXPECT_EQ(other.kernels.at(kernel).plan, plans[rank]);
      expect_all_right(report_of(make_replay(std::move(other), ir::tuple({output}), on), ir::tuple({output}), {1e5}));
    }
  }
}

TEST(Verify, AcceptsThePlansThatEachFamilyOffers) {
  const Node x = input(0, {1, 72, 64}, DType::BFloat16);
  for (const char* name : {"cpu", "interp:sm_90a"}) {
    expect_other_plans_right(softmax(input(0, {9, 300})), device(name));
    expect_other_plans_right(
        narrow(matmul(input(0, {72, 72}, DType::BFloat16), input(1, {72, 88}, DType::BFloat16)), DType::BFloat16),
        device(name));
    expect_other_plans_right(attention(x, input(1, {1, 72, 64}, DType::BFloat16), x, true), device(name));
  }
}

TEST(Verify, AcceptsEachWayOfStagingAProduct) {
  const auto check_plans = [](const char* name, DType dtype, const std::vector<std::string>& wanted) {
    // The sides end inside a tile, and one operand lies along k.
    const Node outputs = ir::tuple({matmul(input(0, {100, 44}, dtype), input(1, {44, 124}, dtype))});
    Device& on = device(name);
    const CompiledKernel usual = compile(outputs, on.target()).kernels.at(0);
    const std::vector<std::string> plans = plans_of(usual, on.target());
    for (const std::string& pattern : wanted) {
      SCOPED_TRACE(pattern);
      const auto plan = std::ranges::find_if(
          plans, [regex = std::regex(pattern)](const std::string& each) { return std::regex_search(each, regex); });
      ASSERT_NE(plan, plans.end());
      Compiled other = compile(outputs, on.target(), {.plans = {{usual.key, *plan}}});
      expect_all_right(report_of(make_replay(std::move(other), outputs, on), outputs, {1e5}));
    }
  };
  check_plans("interp:sm_80", DType::Float32,
              {"128x128x16.*2x4 stages=2", "128x128x8.*4x2 stages=3", "16x64x32.*1x1 band"});
  check_plans("interp:vulkan", DType::Float32, {"128x128x16.*ahead=1"});
  check_plans("interp:vulkan", DType::Float16, {"128x128x32.*ahead=1"});
}

TEST(Verify, DemandsEqualValuesOfAKernelThatOnlyMovesThem) {
  const KernelCheck check = report_of(transposed(input(0, {30, 20}))).kernels.at(0);
  EXPECT_EQ(check.mode, "exact");
  EXPECT_EQ(check.compared, 600);
}

TEST(Verify, NamesAWrongIndexAtTheEdgeOfATile) {
  const Node product = matmul(input(0, {301, 64}), input(1, {64, 203}));
  const Node bias = expand(input(2, {1, 203}), product.shape());
  const Node column = iota(product.shape(), 1);
  const Node faulty = where(
      eq(column, 202),
      expand(Node(Op::Slice, bias.type(), {bias, ir::tuple(shape({0, 201})), ir::tuple(shape({301, 1}))}, Ints{1, 1}),
             bias.shape()),
      bias);
  const Node weights = input(3, {203, 20});
  const VerifyReport report =
      report_with_fault(matmul(product + bias, weights), matmul(product + faulty, weights), 0, {.budget = 1});
  ASSERT_EQ(report.kernels.size(), 2);
  EXPECT_EQ(report.first_wrong(), &report.kernels[0]);
  EXPECT_LT(report.kernels[0].compared, 1000);
  EXPECT_NE(report.kernels[0].detail.find(", 202] of buffer"), std::string::npos) << to_text(report);
  EXPECT_EQ(report.kernels[1].status, Status::Right);
  EXPECT_NE(to_text(report).find("The first that is wrong is launch 1, " + report.kernels[0].kernel),
            std::string::npos);
}

TEST(Verify, NamesOneTermDroppedFromASumOf16384) {
  const Node x = input(0, {2, 16384});
  const Node terms = x * input(1, {2, 16384});
  const Node dropped = where(eq(iota(x.shape(), 1), 9000), ir::constant(x.dtype(), 0), terms);
  expect_all_right(report_of(reduce(Op::Add, terms, 1)));
  const VerifyReport report = report_with_fault(reduce(Op::Add, terms, 1), reduce(Op::Add, dropped, 1), 0);
  ASSERT_FALSE(report.ok());
  EXPECT_TRUE(report.first_wrong()->detail.starts_with("on small integers")) << to_text(report);
}

TEST(Verify, SaysWhenARadiusIsTooWideToMeanAnything) {
  const Node x = input(0, {50});
  const Node noise = ir::apply(Op::Sin, {exp(x * x + 30.0)});
  const VerifyReport report = report_of(noise);
  EXPECT_TRUE(report.ok());
  EXPECT_EQ(report.kernels.at(0).status, Status::Unchecked);
}

TEST(Verify, NamesTheKernelThatFirstMakesANan) {
  const Node logs = ir::apply(Op::Log, {matmul(matmul(input(0, {20, 20}), input(1, {20, 20})), input(1, {20, 20}))});
  const Node output = matmul(logs, input(1, {20, 20}));
  const VerifyReport report = report_of(output);
  EXPECT_TRUE(report.ok());
  ASSERT_EQ(report.kernels.size(), 3);
  ASSERT_NE(report.first_nan(), nullptr);
  EXPECT_EQ(std::ranges::count(report.first_nan()->ops, "log"), 1);
  EXPECT_EQ(std::ranges::count(report.kernels, true, &KernelCheck::makes_nan), 1);

  const ExecutablePtr executable = make_executable(ir::tuple({output}), device("cpu"));
  const std::vector<BufferPtr> inputs = inputs_of(output, device("cpu"));
  {
    const CheckNans checking;
    EXPECT_THROW(static_cast<void>(executable->run(inputs)), NanError);
  }
  EXPECT_NO_THROW(static_cast<void>(executable->run(inputs)));
}

}  // namespace
}  // namespace pellucid::graphs
