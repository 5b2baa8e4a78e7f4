// What the targets with a matrix unit of subgroup scope are given, at sizes that are too large to interpret.

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/cuda/nvrtc.h"
#include "grad/backward.h"
#include "ops/attention.h"
#include "ops/calls.h"
#include "ops/contraction.h"
#include "pellucid/base/error.h"
#include "pellucid/compile/compile.h"
#include "pellucid/ir/build.h"

namespace pellucid {
namespace {

using namespace ir;
using enum DType;

Node input(int slot, DType dtype, const std::vector<Operand>& extents) {
  Nodes shape;
  for (const Operand& extent : extents) shape.push_back(extent.beside(0));
  return param(slot, dtype, shape);
}

Node square_product(DType dtype, DType result) {
  return ops::matmul(cast(input(0, dtype, {4096, 4096}), result), cast(input(1, dtype, {4096, 4096}), result));
}

/// Causal attention, and the gradients of its three operands.
Nodes attention_both_ways(const Operand& length, int size) {
  const ops::Differentiating differentiating;
  Nodes operands;
  for (int slot = 0; slot < 3; ++slot)
    operands.push_back(gradient::variable(input(slot, BFloat16, {4, 32, length, size})));
  const Node output = ops::attention(operands[0], operands[1], operands[2], {}, true, {});
  const Node terms = cast(output, Float32) * cast(input(3, BFloat16, {4, 32, length, size}), Float32);
  const Node total(Op::Reduce, Float32, {terms, tuple(Nodes(4, index(1)))}, ReduceInfo{Op::Add, {0, 1, 2, 3}});
  Nodes results = gradient::gradients(Node(Op::Reshape, Float32, {total, tuple({})}), operands, {});
  results.push_back(output);
  return results;
}

struct Case {
  std::string name;
  std::function<Nodes()> graph;
  int kernels = 1;  ///< That multiply matrices.
  Numerics policy;
};

void PrintTo(const Case& each, std::ostream* out) { *out << each.name; }  // NOLINT(readability-identifier-naming)

std::vector<Case> cases() {
  return {{"BFloat16", [] { return Nodes{square_product(BFloat16, BFloat16)}; }, 1, {}},
          {"Int8", [] { return Nodes{square_product(Int8, Int32)}; }, 1, {}},
          {"Tf32", [] { return Nodes{square_product(Float32, Float32)}; }, 1, {.tf32 = true}},
          {"Attention64", [] { return attention_both_ways(4096, 64); }, 3, {}},
          {"Attention128", [] { return attention_both_ways(4096, 128); }, 3, {}}};
}

class Sm80 : public ::testing::TestWithParam<Case> {};

INSTANTIATE_TEST_SUITE_P(, Sm80, ::testing::ValuesIn(cases()), [](const auto& info) { return info.param.name; });

TEST_P(Sm80, ProductsAreFedInTheBackgroundAndSpillNothing) {
  const Target target = target_named("sm_80");
  std::vector<CompiledKernel> kernels = compile(tuple(GetParam().graph()), target, {GetParam().policy}).kernels;
  const auto has = [](const CompiledKernel& kernel, const char* word) {
    return kernel.source.find(word) != std::string::npos;
  };
  std::erase_if(kernels, [&](const CompiledKernel& kernel) { return !has(kernel, "mma.sync"); });
  ASSERT_EQ(std::ssize(kernels), GetParam().kernels);
  for (const CompiledKernel& kernel : kernels) {
    EXPECT_TRUE(has(kernel, "ldmatrix") && has(kernel, "cp.async.cg")) << kernel.plan;
    EXPECT_LE(kernel.program.local_bytes, target.local_bytes);
  }

  std::optional<cuda::Nvrtc> nvrtc;
  try {
    nvrtc = cuda::Nvrtc::open();
  } catch (const DeviceError& error) {
    GTEST_SKIP() << error.what();
  }
  for (const CompiledKernel& kernel : kernels) {
    const KernelStats stats = cuda::stats_in_report(nvrtc->compile(kernel.source, "sm_80").report, kernel.program.name);
    EXPECT_EQ(stats.spill_bytes, 0) << kernel.plan;
    EXPECT_EQ(stats.stack_bytes, 0) << kernel.plan;
  }
}

TEST(Subgroups, EveryShareOfADeepProductRunsOnTheUnit) {
  for (const char* name : {"sm_80", "metal", "vulkan"}) {
    const Node product = ops::matmul(input(0, Float16, {64, 65536}), input(1, Float16, {65536, 96}));
    const Compiled compiled = compile(tuple({product}), target_named(name));
    ASSERT_EQ(compiled.launches.size(), 2) << name;
    const Program& shares = compiled.kernels[compiled.launches[0].kernel].program;
    EXPECT_GT(std::ranges::count(shares.instructions, Op::FragmentMma, &Node::op), 0) << name;
    EXPECT_GE(shares.blocks.number(), target_named(name).processors / 2) << name;
  }
}

std::size_t most_buffers(const Nodes& outputs, const Target& target) {
  std::size_t most = 0;
  for (const CompiledKernel& kernel : compile(tuple(outputs), target).kernels)
    most = std::max(most, kernel.program.buffers.size());
  return most;
}

TEST(Metal, NeitherFusingNorMergingPassesItsBuffers) {
  int slot = 0;
  const auto next = [&] { return input(slot++, Float32, {16, 16}); };
  const Node shared = next();
  Nodes neighbours;
  Nodes parts{tuple({index(48 * 16), index(16)})};
  Node epilogue = ops::matmul(next(), next());
  for (int i = 0; i < 48; ++i) {
    neighbours.push_back(shared + next());
    epilogue = epilogue * next();
    parts.push_back(next() * next() - next());
  }
  const Target metal = target_named("metal");
  Target unlimited = metal;
  unlimited.max_buffers = 0;
  for (const Nodes& outputs : {neighbours, {epilogue}, {Node(Op::Concat, Float32, parts, std::int64_t{0})}}) {
    // The scalars take the last of its 31.
    EXPECT_LE(most_buffers(outputs, metal), 30);
    EXPECT_GT(most_buffers(outputs, unlimited), 30);
  }
}

TEST(Metal, RefusesAttentionInFloat64) {
  const Node x = input(0, Float64, {1, 8, 8});
  const Node mixed = ops::attention(x, x, x, {}, false, constant(Float64, 1));
  EXPECT_THROW(std::ignore = compile(tuple({mixed}), target_named("metal")), ValueError);
}

}  // namespace
}  // namespace pellucid
