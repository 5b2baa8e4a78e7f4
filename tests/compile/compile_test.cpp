#include "pellucid/compile/compile.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "ops/attention.h"
#include "ops/contraction.h"
#include "ops/movement.h"
#include "ops/neural.h"
#include "ops/reduce.h"
#include "pellucid/base/error.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/spec/stages.h"

namespace pellucid {
namespace {

using namespace ir;

constexpr DType kF32 = DType::Float32;
constexpr DType kBF16 = DType::BFloat16;

Node input(int slot, DType dtype, const std::vector<Operand>& extents) {
  Nodes shape;
  for (const Operand& extent : extents) shape.push_back(extent.beside(0));
  return param(slot, dtype, shape);
}

Node transposed(const Node& x) { return ops::swap_axes("test", x, -1, -2); }
Node gelu(const Node& x) { return ops::convert(ops::gelu_tanh(ops::widen(x), x.dtype()), x.dtype()); }

Compiled compiled(Nodes outputs, std::string_view target = "x86-avx512", std::vector<int> donated = {}) {
  return compile(tuple(std::move(outputs)), target_named(target), {.donated = std::move(donated)});
}

bool decided(const Compiled& result, std::string_view site, std::string_view chose) {
  std::vector<Decision> all = result.decisions;
  for (const CompiledKernel& kernel : result.kernels)
    all.insert(all.end(), kernel.decisions.begin(), kernel.decisions.end());
  return std::ranges::any_of(
      all, [&](const Decision& d) { return d.site == site && d.chose.find(chose) != std::string::npos; });
}

std::int64_t scratch_bytes(const Compiled& result) {
  std::int64_t total = 0;
  for (const Node& bytes : result.scratch_bytes) total += evaluate(bytes, {}).integer();
  return total;
}

class OnEveryTarget : public ::testing::TestWithParam<std::string> {
 protected:
  static std::size_t launches(Nodes outputs, std::vector<int> donated = {}) {
    return compiled(std::move(outputs), GetParam(), std::move(donated)).launches.size();
  }
};

INSTANTIATE_TEST_SUITE_P(Fusion, OnEveryTarget, ::testing::Values("x86-avx2", "sm_90a"));

TEST_P(OnEveryTarget, RowOpsAreOneKernel) {
  const Node x = input(0, kBF16, {64, 1000});
  const Node weight = input(1, kBF16, {1000});
  EXPECT_EQ(launches({ops::softmax(x, -1)}), 1);
  EXPECT_EQ(launches({ops::softmax(x, 0)}), 1);
  EXPECT_EQ(launches({ops::layer_norm(x, weight, weight, 1e-5)}), 1);
  EXPECT_EQ(launches({ops::arg_extreme("argmax", Op::Max, x, -1, false)}), 1);
}

TEST_P(OnEveryTarget, ASumIsStoredByTheNormThatUsesIt) {
  const Node sum = input(0, kBF16, {64, 512}) + input(1, kBF16, {64, 512});
  EXPECT_EQ(launches({sum, ops::rms_norm(sum, {}, 1e-5)}), 1);
}

TEST_P(OnEveryTarget, ANormBeforeAProductKeepsItsReductions) {
  const Node normal = ops::layer_norm(input(0, kF32, {96, 64}), input(1, kF32, {64}), {}, 1e-5);
  EXPECT_EQ(launches({ops::linear(normal, input(2, kF32, {128, 64}), {})}), 2);
}

TEST_P(OnEveryTarget, AProductTakesItsEpilogueThroughPermutations) {
  const Node y = gelu(ops::linear(input(0, kBF16, {96, 64}), input(1, kBF16, {128, 64}), input(2, kBF16, {128})));
  EXPECT_EQ(launches({y + input(3, kBF16, {96, 128})}), 1);
  EXPECT_EQ(launches({ops::permute(ops::reshape(y, {index(96), index(2), index(64)}), {1, 0, 2})}), 1);
}

TEST_P(OnEveryTarget, TwoProductsOfOneVectorShareAKernel) {
  const Node x = input(0, kF32, {1, 256});
  EXPECT_EQ(
      launches({gelu(ops::linear(x, input(1, kF32, {512, 256}), {})) * ops::linear(x, input(2, kF32, {512, 256}), {})}),
      1);
}

TEST_P(OnEveryTarget, AttentionStoresNoScores) {
  const auto heads = [](int slot, int count) { return input(slot, kBF16, {2, count, 300, 64}); };
  const Compiled result = compiled({ops::attention(heads(0, 4), heads(1, 2), heads(2, 2), {}, true, {})}, GetParam());
  EXPECT_EQ(result.launches.size(), 1);
  EXPECT_EQ(scratch_bytes(result), 0);
}

TEST(Fusion, EqualLayersCompileOnceAndShareMemory) {
  Node x = input(0, kF32, {32, 64});
  for (int layer = 1; layer <= 12; ++layer) x = gelu(ops::linear(x, input(layer, kF32, {64, 64}), {}));
  const Compiled result = compiled({x});
  EXPECT_EQ(result.launches.size(), 12);
  EXPECT_EQ(result.kernels.size(), 1);
  EXPECT_EQ(scratch_bytes(result), 2 * 32 * 64 * 4);
}

TEST(Fusion, SmallTemporariesDivideTheMemoryOfALargeOne) {
  auto next = [slot = 0](const Node& x, int width) mutable {
    return gelu(ops::linear(x, input(++slot, kF32, {width, x.shape()[1].number()}), {}));
  };
  const Node narrow = next(next(input(0, kF32, {32, 64}), 512), 64);
  const Node first = next(narrow, 128);
  const Node second = next(first, 128);
  EXPECT_EQ(scratch_bytes(compiled({next(second, 64)})), 32 * (512 + 64) * 4);
}

TEST(Fusion, ATemporaryNamesAllRegionsThatItLiesIn) {
  Node x = input(0, kF32, {32, 64});
  for (int slot = 1; const int width : {512, 64, 96, 128, 64, 64})
    x = ops::matmul(x, input(slot++, kF32, {x.shape()[1], width}));
  const Compiled result = compiled({x});
  int most = 0;
  for (const PlannedBuffer& buffer : result.buffers) {
    if (buffer.kind != PlannedBuffer::Kind::Temporary) continue;
    std::int64_t room = 0;
    for (int i = 0; i < buffer.regions; ++i) room += result.scratch_bytes.at(buffer.index + i).number();
    EXPECT_GE(room, 4 * buffer.elements.number());
    most = std::max(most, buffer.regions);
  }
  EXPECT_GT(most, 1);
}

TEST(Fusion, ALongChainIsCutIntoFewDistinctKernels) {
  Node x = input(0, kF32, {1});
  for (int i = 0; i < 20000; ++i) x = x + 1;
  const Compiled result = compiled({x});
  EXPECT_LE(result.kernels.size(), 2);
  EXPECT_TRUE(decided(result, "fusion", "store"));
}

TEST(Fusion, ALongSumIsSplit) {
  EXPECT_TRUE(decided(compiled({ops::reduce(Op::Add, input(0, kF32, {1 << 22}), {0})}), "split", "partial"));
}

TEST(Writes, AreInPlaceOnlyIfNothingCanTell) {
  const Node x = input(0, kF32, {100});
  const Node written = ops::update(x, input(1, kF32, {10}), {index(5)}, {1});
  const auto overwrites_input = [](const Compiled& result) {
    return result.buffers[result.outputs[0]].kind == PlannedBuffer::Kind::Input;
  };
  EXPECT_TRUE(overwrites_input(compiled({written}, "generic", {0})));
  EXPECT_FALSE(overwrites_input(compiled({written}, "generic")));
  EXPECT_FALSE(overwrites_input(compiled({written, written + x}, "generic", {0})));
  const Node shifted = ops::update(x, ops::slice(x, {index(0)}, {index(98)}), {index(2)}, {1});
  EXPECT_FALSE(overwrites_input(compiled({shifted}, "generic", {0})));
}

TEST(Writes, AtASymbolicPositionAreCheckedAtTheCall) {
  const Node written = ops::update(input(0, kF32, {100}), input(1, kF32, {10}), {symbol("at", 0, 99)}, {1});
  const Compiled result = compiled({written});
  ASSERT_EQ(result.requirements.size(), 1);
  EXPECT_EQ(evaluate(result.requirements[0].condition, {{"at", {90}}}).integer(), 1);
  EXPECT_EQ(evaluate(result.requirements[0].condition, {{"at", {91}}}).integer(), 0);
}

TEST(IndexWidth, FollowsFromTheBounds) {
  EXPECT_TRUE(decided(compiled({-input(0, kF32, {symbol("n", 1, 1 << 20)})}, "sm_80"), "index_width", "int32"));
  EXPECT_TRUE(
      decided(compiled({-input(0, kF32, {symbol("n", 1, std::int64_t{1} << 32)})}, "sm_80"), "index_width", "int64"));
}

TEST(Hopper, UnalignedOperandsAreCopiedAndStillReachTheMatrixUnit) {
  const Compiled result = compiled({ops::matmul(input(0, kBF16, {200, 77}), input(1, kBF16, {77, 131}))}, "sm_90a");
  EXPECT_TRUE(decided(result, "operand", "aligned copy"));
  EXPECT_TRUE(decided(result, "matrix", "wgmma"));
}

TEST(Hopper, AJoinedOperandIsReadInPlaceIfItsPartsStartAtSteps) {
  const auto product = [](int first) {
    const Node a = ops::concat("test", {input(0, kBF16, {4096, first}), input(1, kBF16, {4096, 256 - first})}, 1);
    return compiled({ops::matmul(a, input(2, kBF16, {256, 1024}))}, "sm_90a");
  };
  EXPECT_EQ(product(64).launches.size(), 1);
  EXPECT_TRUE(decided(product(64), "matrix", "wgmma"));
  EXPECT_EQ(product(72).launches.size(), 2);
  EXPECT_TRUE(decided(product(72), "matrix", "wgmma"));
}

TEST(Hopper, ASizeThatMayBeZeroStillMergesWithItsNeighbours) {
  const Node x = input(0, kBF16, {4, symbol("n", 0, 512), 64});
  const Compiled result = compiled({ops::linear(x, input(1, kBF16, {128, 64}), {})}, "sm_90a");
  ASSERT_EQ(result.kernels.size(), 1);
  EXPECT_TRUE(result.kernels[0].program.name.starts_with("matmul_n_128_64")) << result.kernels[0].program.name;
  EXPECT_TRUE(decided(result, "matrix", "wgmma"));
}

struct CudaCase {
  std::string name;
  std::function<Nodes()> graph;
  std::vector<std::string> instructions;
};

void PrintTo(const CudaCase& each, std::ostream* out) { *out << each.name; }  // NOLINT(readability-identifier-naming)

std::vector<CudaCase> cuda_cases() {
  const std::vector<std::string> pipeline{"wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.try_wait"};
  const auto attention = [](const Node& length, int size, DType dtype) {
    const auto heads = [&](int slot) { return input(slot, dtype, {4, 32, length, size}); };
    return Nodes{ops::attention(heads(0), heads(1), heads(2), {}, true, {})};
  };
  const auto rows = [](int slot) { return input(slot, kBF16, {32768, 4096}); };
  return {
      {"Matmul", [] { return Nodes{ops::matmul(input(0, kBF16, {4096, 4096}), input(1, kBF16, {4096, 4096}))}; },
       pipeline},
      {"RaggedTransposedMatmul",
       [] {
         return Nodes{
             ops::matmul(transposed(input(0, DType::Float16, {1000, 3000})), input(1, DType::Float16, {1000, 5000}))};
       },
       pipeline},
      {"GeluOfLinear",
       [] {
         return Nodes{
             gelu(ops::linear(input(0, kBF16, {16384, 768}), input(1, kBF16, {3072, 768}), input(2, kBF16, {3072})))};
       },
       pipeline},
      {"LinearWithResidual",
       [] {
         const Node y = ops::linear(input(0, kBF16, {16384, 3072}), input(1, kBF16, {768, 3072}), {});
         return Nodes{ops::widen(y) + input(2, kF32, {16384, 768})};
       },
       pipeline},
      {"LinearOfOddWidth",
       [] { return Nodes{ops::linear(input(0, kBF16, {271, 224}), input(1, kBF16, {65, 224}), {})}; },
       {"wgmma"}},
      {"ProductWithAFringe",
       [] {
         const Node joined = ops::concat("concat", {input(1, kBF16, {4096, 768}), input(2, kBF16, {4096, 8})}, 1);
         return Nodes{ops::matmul(input(0, kBF16, {6144, 4096}), joined)};
       },
       {"m64n200k16"}},
      {"Attention128", [=] { return attention(index(4096), 128, kBF16); }, pipeline},
      {"Attention64", [=] { return attention(index(4096), 64, kBF16); }, pipeline},
      {"AttentionOfAnyLength", [=] { return attention(symbol("length", 0, 8192), 128, kBF16); }, pipeline},
      {"Float32Attention", [=] { return attention(index(512), 64, kF32); }, {"fmaf"}},
      {"Float32Matmul",
       [] { return Nodes{ops::matmul(input(0, kF32, {4096, 4096}), input(1, kF32, {4096, 4096}))}; },
       {"fmaf", "words4"}},
      {"Softmax", [=] { return Nodes{ops::softmax(rows(0), -1)}; }, {"words4", "ex2.approx", "__shfl_xor_sync"}},
      {"AddAndNorm",
       [=] { return Nodes{rows(0) + rows(1), ops::rms_norm(rows(0) + rows(1), input(2, kBF16, {4096}), 1e-5)}; },
       {"words4"}},
      {"Transpose", [=] { return Nodes{transposed(rows(0))}; }, {"words4"}},
  };
}

class WithNvrtc : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      nvrtc_ = cuda::Nvrtc::open();
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  std::optional<cuda::Nvrtc> nvrtc_;
};

TEST_F(WithNvrtc, EveryArithmeticOpCompilesInEveryTypeThatItTakes) {
  for (int type = 0; type < static_cast<int>(DType::Index); ++type) {
    const auto dtype = static_cast<DType>(type);
    Nodes outputs;
    for (int op = static_cast<int>(Op::Neg); op <= static_cast<int>(Op::Fma); ++op) {
      for (Nodes sources; sources.size() < 3;) {
        sources.push_back(input(static_cast<int>(sources.size()), dtype, {2}));
        if (const Node node = ir::apply(static_cast<Op>(op), sources); accepts(tensor_spec(), node))
          outputs.push_back(node);
      }
    }
    for (int to = 0; to < static_cast<int>(DType::Index); ++to)
      outputs.push_back(cast(input(0, dtype, {2}), static_cast<DType>(to)));
    std::string source;
    for (const CompiledKernel& kernel : compiled(outputs, "sm_80").kernels) source += kernel.source;
    EXPECT_NO_THROW(std::ignore = nvrtc_->compile(source, "sm_80")) << name_of(dtype);
  }
}

class Nvrtc : public WithNvrtc, public ::testing::WithParamInterface<CudaCase> {};

INSTANTIATE_TEST_SUITE_P(Hopper, Nvrtc, ::testing::ValuesIn(cuda_cases()),
                         [](const auto& info) { return info.param.name; });

TEST_P(Nvrtc, CompilesOneKernelWithoutSpillsOrSerialisedProducts) {
  const Compiled result = compiled(GetParam().graph(), "sm_90a");
  ASSERT_EQ(result.kernels.size(), 1);
  const CompiledKernel& kernel = result.kernels[0];
  for (const std::string& instruction : GetParam().instructions)
    EXPECT_NE(kernel.source.find(instruction), std::string::npos) << instruction;

  const KernelStats stats = cuda::stats_in_report(nvrtc_->compile(kernel.source, "sm_90a").report, kernel.program.name);
  EXPECT_EQ(stats.spill_bytes, 0);
  EXPECT_EQ(stats.stack_bytes, 0);
  EXPECT_EQ(stats.warnings, "");
}

}  // namespace
}  // namespace pellucid
