#include "pellucid/target/tables.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "interp/graphs.h"
#include "pellucid/compile/compile.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid {
namespace {

using enum DType;
using Route = OperandFacts::Route;
using Memory = OperandPlace::Memory;

constexpr Numerics kNarrow{.fp16_accumulate = Accumulate::Narrow, .bf16_accumulate = Accumulate::Narrow};

std::vector<Numerics> every_policy() {
  std::vector<Numerics> policies;
  for (int bits = 0; bits < 32; ++bits) {
    const auto width = [&](int bit) { return (bits & bit) != 0 ? Accumulate::Narrow : Accumulate::Wide; };
    policies.push_back({(bits & 1) != 0, width(2), width(4), (bits & 8) != 0, (bits & 16) != 0});
  }
  return policies;
}

std::vector<MatrixTypes> every_triple() {
  constexpr int kTypes = static_cast<int>(Index);
  std::vector<MatrixTypes> triples;
  for (int i = 0; i < kTypes * kTypes * kTypes; ++i)
    triples.push_back({DType(i % kTypes), DType(i / kTypes % kTypes), DType(i / kTypes / kTypes)});
  return triples;
}

std::string text_of(const MatrixTypes& types) {
  return std::string(name_of(types.a)) + " " + std::string(name_of(types.b)) + " " +
         std::string(name_of(types.destination));
}

TEST(MatrixTables, DescriptorAndResolverAgreeBothWaysUnderEveryPolicy) {
  for (const std::string& name : target_names()) {
    const Target target = target_named(name);
    for (const Numerics& policy : every_policy()) {
      const MatrixDescriptor descriptor = matrix_descriptor(target, policy);
      EXPECT_EQ(descriptor.subgroup, target.subgroup);
      std::vector<MatrixShape> unused = descriptor.shapes;
      for (const MatrixTypes& types : every_triple()) {
        const std::optional<DType> accumulator = resolve_accumulator(target, types, policy);
        ASSERT_EQ(std::ranges::count(descriptor.types, types), accumulator ? 1 : 0) << name << ": " << text_of(types);
        for (const Emission emission : {Emission::Statement, Emission::KeptFragment}) {
          if (!accumulator && types.a != types.b) continue;
          const std::optional<MatrixArm> arm = matrix_arm(target, types, policy, emission);
          ASSERT_EQ(arm.has_value(), accumulator.has_value()) << name << ": " << text_of(types);
          if (!arm) continue;
          const MatrixShape shape{arm->row.m, arm->row.n, arm->row.k};
          EXPECT_EQ(arm->row.accumulator, accumulator);
          EXPECT_EQ(arm->converts_result, types.destination != accumulator);
          EXPECT_EQ(std::ranges::count(descriptor.shapes, shape), 1);
          std::erase(unused, shape);
        }
      }
      EXPECT_TRUE(unused.empty()) << name;
    }
  }
}

TEST(MatrixTables, MetalHasFiveTriplesAndOneArmForBothScopes) {
  const Target metal = target_named("metal");
  for (const Numerics& policy : every_policy()) {
    const auto own_if = [](Accumulate width, DType type) { return width == Accumulate::Narrow ? type : Float32; };
    const std::vector<std::pair<MatrixTypes, DType>> expected{
        {{Float32, Float32, Float32}, Float32},
        {{Float16, Float16, Float32}, Float32},
        {{BFloat16, BFloat16, Float32}, Float32},
        {{Float16, Float16, Float16}, own_if(policy.fp16_accumulate, Float16)},
        {{BFloat16, BFloat16, BFloat16}, own_if(policy.bf16_accumulate, BFloat16)}};
    const MatrixDescriptor descriptor = matrix_descriptor(metal, policy);
    EXPECT_EQ(descriptor.subgroup, 32);
    EXPECT_EQ(descriptor.shapes, (std::vector<MatrixShape>{{8, 8, 8}}));
    EXPECT_EQ(descriptor.types.size(), expected.size());
    for (const auto& [types, accumulator] : expected) {
      EXPECT_EQ(resolve_accumulator(metal, types, policy), accumulator) << text_of(types);
      const std::optional<MatrixArm> arm = matrix_arm(metal, types, policy, Emission::Statement);
      EXPECT_EQ(arm, matrix_arm(metal, types, policy, Emission::KeptFragment));
      EXPECT_EQ(arm.value().row.since, 0);
    }
  }
  EXPECT_EQ(metal.architecture, 7);
}

TEST(MatrixTables, NvidiaRoundsOnlyWhereThePolicyAllows) {
  const Target ampere = target_named("sm_80");
  EXPECT_EQ(resolve_accumulator(ampere, {Float32, Float32, Float32}, {}), std::nullopt);
  EXPECT_EQ(resolve_accumulator(ampere, {Float32, Float32, Float32}, {.tf32 = true}), Float32);
  EXPECT_EQ(resolve_accumulator(ampere, {Float32, Float32, Float64}, {.tf32 = true}), std::nullopt);
  EXPECT_EQ(resolve_accumulator(ampere, {Float16, Float16, Float16}, {}), Float32);
  EXPECT_EQ(resolve_accumulator(ampere, {Float16, Float16, Float16}, kNarrow), Float16);
  EXPECT_EQ(resolve_accumulator(ampere, {Float16, Float16, Float32}, kNarrow), Float32);
  EXPECT_EQ(resolve_accumulator(ampere, {BFloat16, BFloat16, BFloat16}, kNarrow), Float32);
  EXPECT_EQ(resolve_accumulator(ampere, {Float16, BFloat16, Float32}, {}), std::nullopt);
  EXPECT_EQ(resolve_accumulator(ampere, {Int8, Int8, Int32}, {}), Int32);
  EXPECT_NE(why_scalar(ampere, {Float32, Float32, Float32}).find("policy"), std::string::npos);
  EXPECT_NE(why_scalar(ampere, {Float64, Float64, Float64}).find("these types"), std::string::npos);
  EXPECT_NE(why_scalar(target_named("arm-neon"), {}).find("no matrix unit"), std::string::npos);
}

TEST(MatrixTables, OnlyAKeptFragmentOnHopperRunsInTheBackground) {
  Target hopper = target_named("sm_90a");
  const auto arm = [&](Emission emission) {
    const MatrixRow row = matrix_arm(hopper, {BFloat16, BFloat16, BFloat16}, {}, emission).value().row;
    return row.name + " " + std::to_string(row.since);
  };
  EXPECT_EQ(arm(Emission::KeptFragment), "wgmma 90");
  EXPECT_EQ(arm(Emission::Statement), "mma.sync 80");
  hopper.architecture = 89;
  EXPECT_EQ(arm(Emission::KeptFragment), "mma.sync 80");
}

OperandFacts facts_of(std::string_view name, DType type, MatrixOperand operand, const OperandPlace& place) {
  const Target target = target_named(name);
  const MatrixRow row = matrix_arm(target, {type, type, type}, {.tf32 = true}, Emission::KeptFragment).value().row;
  return operand_facts(target, row, operand, place, 64);
}

TEST(OperandFacts, FollowFromWhereAndHowTheOperandLies) {
  using enum MatrixOperand;
  EXPECT_EQ(facts_of("metal", Float16, A, {}).route, Route::Whole);
  EXPECT_EQ(facts_of("metal", Float16, B, {Memory::Global}).loads, 8);
  EXPECT_FALSE(facts_of("metal", Float16, A, {}).transposing);
  EXPECT_TRUE(facts_of("metal", Float16, A, {.transposed = true}).transposing);
  EXPECT_EQ(facts_of("metal", Float16, A, {.swizzle = 128}).route, Route::Declined);
  EXPECT_EQ(facts_of("metal", Float16, A, {Memory::Registers}).route, Route::Declined);

  EXPECT_EQ(facts_of("sm_80", Float16, B, {.transposed = true, .swizzle = 128}).route, Route::SpecialLoad);
  EXPECT_EQ(facts_of("sm_80", Float16, B, {}).fragments_per_load, 2);
  EXPECT_EQ(facts_of("sm_80", Float16, A, {Memory::Global}).route, Route::ByElement);
  EXPECT_EQ(facts_of("sm_80", Float16, A, {.aligned = false}).route, Route::ByElement);
  EXPECT_EQ(facts_of("sm_80", Float16, A, {Memory::Registers}).route, Route::InPlace);
  EXPECT_EQ(facts_of("sm_80", Int8, B, {}).route, Route::SpecialLoad);
  EXPECT_EQ(facts_of("sm_80", Int8, B, {.transposed = true}).route, Route::ByElement);

  EXPECT_EQ(facts_of("sm_90a", Float16, B, {.swizzle = 128}).route, Route::InPlace);
  EXPECT_EQ(facts_of("sm_90a", Float16, B, {}).route, Route::Declined);
}

int occurrences(std::string_view text, std::string_view word) {
  int count = 0;
  for (std::size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

/// The body of a kernel's one loop.
std::string_view loop_of(std::string_view source) {
  const std::size_t start = source.find("\n  for (");
  return source.substr(start, source.find("\n  }", start) - start);
}

CompiledKernel product_kernel(const Target& target, const MatrixTypes& types, const Numerics& policy, bool a_transposed,
                              bool b_transposed) {
  using namespace graphs;
  const DType wide = is_float(types.a) ? Float32 : Int32;
  const ir::Node a = ir::cast(input(0, {512, 512}, types.a), wide);
  const ir::Node b = ir::cast(input(1, {512, 512}, types.b), wide);
  const ir::Node product = matmul(a_transposed ? transposed(a) : a, b_transposed ? b : transposed(b));
  return compile(ir::tuple({ir::cast(product, types.destination)}), target, {.numerics = policy}).kernels.at(0);
}

struct Rendered {
  std::string target;
  MatrixTypes types;
  Numerics policy;
  std::string multiply;
};

TEST(RenderedLoop, HasTheLoadsAndProductsThatTheTableStates) {
  const std::vector<Rendered> cases{
      {"metal", {Float32, Float32, Float32}, {}, "simdgroup_multiply_accumulate("},
      {"metal", {Float16, Float16, Float16}, kNarrow, "simdgroup_multiply_accumulate("},
      {"sm_80", {BFloat16, BFloat16, BFloat16}, {}, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"},
      {"sm_80", {Float16, Float16, Float16}, kNarrow, "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16"},
      {"sm_80", {Float32, Float32, Float32}, {.tf32 = true}, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"},
      {"sm_80", {Int8, Int8, Int32}, {}, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"}};
  for (const auto& [name, types, policy, multiply] : cases) {
    for (const bool turned : {false, true}) {
      const Target target = target_named(name);
      const CompiledKernel kernel = product_kernel(target, types, policy, turned, turned);
      SCOPED_TRACE(name + " " + text_of(types) + ", " + kernel.plan);
      const MatrixRow row = matrix_arm(target, types, policy, Emission::KeptFragment).value().row;
      const ir::Node product = ir::find_all(kernel.tile, ir::Op::Mma).at(0);
      const Layout& layout = product[0].as<ir::TileInfo>().layout;
      const int rows = layout.threads.back().place;
      const int columns = layout.threads.end()[-2].place;
      const int steps = product.as<ir::MmaInfo>().k / row.k;
      const OperandFacts a = operand_facts(target, row, MatrixOperand::A, {.transposed = turned}, rows);
      const OperandFacts b = operand_facts(target, row, MatrixOperand::B, {.transposed = turned}, columns);
      const auto loads = [&](Route route) {
        return steps * ((a.route == route ? a.loads : 0) + (b.route == route ? b.loads : 0));
      };

      const std::string_view loop = loop_of(kernel.source);
      EXPECT_EQ(product[0].dtype(), row.accumulator);
      EXPECT_EQ(occurrences(loop, multiply), steps * (rows / row.m) * (columns / row.n));
      EXPECT_EQ(occurrences(loop, "simdgroup_load("), loads(Route::Whole));
      EXPECT_EQ(occurrences(loop, "ldmatrix"), loads(Route::SpecialLoad));
      EXPECT_EQ(occurrences(loop, " = l"), loads(Route::ByElement));
      EXPECT_EQ(occurrences(loop, ".trans") + occurrences(loop, ", true);"),
                steps * ((a.transposing ? a.loads : 0) + (b.transposing ? b.loads : 0)));
      EXPECT_EQ(occurrences(loop, "cp.async.cg") > 0, name == "sm_80");
    }
  }
}

TEST(RenderedLoop, WithoutAnArmIsScalarAndADecisionSaysWhy) {
  const auto reason = [](std::string_view name, const MatrixTypes& types) {
    const CompiledKernel kernel = product_kernel(target_named(name), types, {}, false, false);
    EXPECT_EQ(std::ranges::count(kernel.program.instructions, ir::Op::FragmentMma, &ir::Node::op), 0);
    const Decision& decision = *std::ranges::find(kernel.decisions, "matrix", &Decision::site);
    EXPECT_EQ(decision.chose, "fma");
    return decision.because;
  };
  EXPECT_NE(reason("metal", {Float16, Float16, BFloat16}).find("these types"), std::string::npos);
  EXPECT_NE(reason("sm_80", {Float32, Float32, Float32}).find("policy"), std::string::npos);
}

TEST(MatrixTables, ANewRowNeedsNoChangeToAnyPass) {
  Target target = target_named("metal");
  target.matrix.insert(target.matrix.begin(), *find_row(target, "simdgroup_matrix", Float16, Float16, Float32));
  target.matrix.front().name = "mixed";
  target.matrix.front().second_operand = BFloat16;
  EXPECT_NE(product_kernel(target, {Float16, BFloat16, Float32}, {}, false, false).plan.find("mixed"),
            std::string::npos);
}

}  // namespace
}  // namespace pellucid
