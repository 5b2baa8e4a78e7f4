#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "interp/support.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/stages.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Op;

/// The last line of `text`, where %x is [[1, 2, 3], [4, 5, 6]] and %i holds `indices`.
Data evaluate(const std::string& text, const Reals& indices = {2, -3}, Mode mode = Mode::Strict) {
  const Node root = ir::parse_node("%x = param float32 ([2, 3]) {0}\n%i = param int32 ([2]) {1}\n" + text);
  type_verify(ir::tensor_spec(), root);
  Data x(DType::Float32, {1, 2, 3, 4, 5, 6});
  Data i(DType::Int32, indices);
  return run_tensor(root, Buffers{x, i}, {{"n", {2}}}, {mode})[0];
}

TEST(TensorStage, GivesWhatNumPyGives) {
  const std::string transposed = "%t = permute float32 (%x) {[1, 0]}\n";
  const std::vector<std::pair<std::string, Reals>> cases{
      {transposed + "reshape float32 (%t, [6])", {1, 4, 2, 5, 3, 6}},
      {transposed + "reshape float32 (%t, [3, 1, 2, 1])", {1, 4, 2, 5, 3, 6}},
      {"%r = reshape int32 (%i, [2, 1])\n%e = expand int32 (%r, [2, 2])\nreshape int32 (%e, [4])", {2, 2, -3, -3}},
      {"slice float32 (%x, [1, 2], [2, 2]) {[-1, -2]}", {6, 4, 3, 1}},
      {"%n = symbol index {symbol name=\"n\" max=2}\nslice float32 (%x, [0, %n], [%n, 1]) {[1, 1]}", {3, 6}},
      {"%s = slice float32 (%x, [0, 1], [2, 1]) {[1, 1]}\nconcat float32 ([2, 4], %s, %x) {1}",
       {2, 1, 2, 3, 5, 4, 5, 6}},
      {"%r = reshape int32 (%i, [2, 1])\ngather float32 (%x, %r) {1}", {3, 4}},
      {"%s = slice float32 (%x, [0, 0], [2, 2]) {[1, 1]}\nupdate float32 (%x, %s, [0, 1]) {[1, 1]}",
       {1, 1, 2, 4, 4, 5}},
      {transposed + "%s = slice float32 (%x, [0, 0], [2, 2]) {[1, 1]}\nscatter float32 (%t, %i, %s) {reduce op=add}",
       {5, 9, 2, 5, 4, 8}},
      {"reduce float32 (%x, [1, 3]) {reduce op=mul axes=[0]}", {4, 10, 18}},
      {"%m = mul float32 (%x, %x)\nreduce float32 (%m, [1, 1]) {reduce axes=[0, 1]}", {91}},
      {"%m = mul int32 (%i, 3:int32)\nreduce int32 (%m, [1]) {reduce axes=[0]}", {-3}},
      {"%s = slice float32 (%x, [0, 0], [2, 0]) {[1, 1]}\nreduce float32 (%s, [2, 1]) {reduce op=max axes=[1]}",
       {-HUGE_VAL, -HUGE_VAL}},
      {transposed + "scan float32 (%t) {reduce}", {1, 5, 2, 7, 3, 9}},
      {"%k = iota index ([5])\n%m = mod index (%k, 2)\nsort int64 (%m)", {0, 2, 4, 1, 3}},
      {"%m = mul float32 (%x, 129.5:float32)\ncast bfloat16 (%m)", {130, 260, 388, 520, 648, 776}},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(evaluate(text).reals(), expected) << text;
    EXPECT_EQ(evaluate(text, {2, -3}, Mode::Bounded).reals(), expected) << text;
  }
}

TEST(TensorStage, AnIndexOutsideItsAxisIsAnIndexError) {
  const std::string gather = "%r = reshape int32 (%i, [2, 1])\ngather float32 (%x, %r) {1}";
  EXPECT_THROW(evaluate(gather, {0, 3}), IndexError);
  EXPECT_THROW(evaluate(gather, {-4, 0}), IndexError);
  EXPECT_THROW(evaluate("scatter float32 (%x, %i, %x) {reduce op=store}", {0, 2}), IndexError);
}

TEST(TensorStage, RefusesAnInputThatIsMissingOrTooSmall) {
  EXPECT_THROW(evaluate("neg int32 (%i)", {1}), ValueError);
  EXPECT_THROW(evaluate("param int32 ([1]) {2}"), ValueError);
}

TEST(TensorStage, StoresNoExpandedTensor) {
  EXPECT_EQ(evaluate("%r = reshape float32 (%x, [1, 6])\n%e = expand float32 (%r, [1000000000000, 6])\n"
                     "%m = mul float32 (%e, %e)\nslice float32 (%m, [999999999999, 4], [1, 2]) {[1, 1]}")
                .reals(),
            (Reals{25, 36}));
}

Node sum_of(const Node& x, int axis) {
  ir::Nodes shape = x.shape();
  shape[axis] = ir::index(1);
  return {Op::Reduce, x.dtype(), {x, ir::tuple(shape)}, ir::ReduceInfo{Op::Add, {axis}}};
}

TEST(TensorStage, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Node x = ir::param(0, DType::Float64, {ir::index(400), ir::index(400)});
  const Node waves = ir::apply(Op::Sin, {x});
  const Node sums = ir::tuple({sum_of(waves * x, 0), sum_of(waves, 1)});
  Data data(DType::Float64, small_integers(160000, 1000, 1));
  const std::vector<Array> one = run_tensor(sums, Buffers{data}, {});
  const std::vector<Array> many = run_tensor(sums, Buffers{data}, {}, {.threads = 3});
  EXPECT_EQ(one[0].bytes, many[0].bytes);
  EXPECT_EQ(one[1].bytes, many[1].bytes);
}

TEST(BoundedOracle, CoversEveryOrderOfASumAndLittleMore) {
  Reals terms = small_integers(300, 1000, 2);
  for (double& term : terms) term = static_cast<float>(term / 7);
  Data data(DType::Float32, terms);
  const Array sum =
      run_tensor(sum_of(ir::param(0, DType::Float32, {ir::index(300)}), 0), Buffers{data}, {}, {Mode::Bounded})[0];
  for (int order = 0; order < 3; ++order) {
    float total = 0;
    for (const double term : terms) total += static_cast<float>(term);
    EXPECT_LE(std::fabs(total - sum.at(0).real()), sum.radii[0]);
    if (order == 0) std::ranges::sort(terms);
    if (order == 1) std::ranges::reverse(terms);
  }
  EXPECT_LT(sum.radii[0], 1.0);
}

TEST(BoundedOracle, CoversEveryOrderOfAProductThatMayLeaveTheRangeOfItsType) {
  const auto radius_of = [](const Reals& factors) {
    Data data(DType::Float32, factors);
    const Node product(Op::Reduce, DType::Float32,
                       {ir::param(0, DType::Float32, {ir::index(3)}), ir::tuple({ir::index(1)})},
                       ir::ReduceInfo{Op::Mul, {0}});
    return run_tensor(product, Buffers{data}, {}, {Mode::Bounded})[0].radii[0];
  };
  EXPECT_EQ(radius_of({0x1p100, 0x1p100, 0x1p-100}), HUGE_VAL);
  EXPECT_EQ(radius_of({0x1p100, 0x1p-100, 0x1p100}), HUGE_VAL);
  EXPECT_GE(radius_of({0x1p-100, 0x1p100, 0x1p-100}), 0x1p-100);
  EXPECT_EQ(radius_of({0x1p100, 0x1p100, 0.5}), 0) << "infinite in every order";
  EXPECT_EQ(radius_of({3, 0.5, 7}), 0);
}

TEST(BoundedOracle, ASumOfSmallIntegersAndAWrittenCastAreExact) {
  EXPECT_EQ(
      evaluate("%m = mul float32 (%x, %x)\nreduce float32 (%m, [2, 1]) {reduce axes=[1]}", {0, 0}, Mode::Bounded).radii,
      (Reals{0, 0}));
  EXPECT_EQ(evaluate("cast bfloat16 (1.003:float32)", {0, 0}, Mode::Bounded).radii, Reals{0});
}

TEST(BoundedOracle, ANarrowMayBeLeftOut) {
  const Data result = evaluate("narrow bfloat16 (1.003:float32)", {0, 0}, Mode::Bounded);
  EXPECT_EQ(result.reals()[0], 1.003F);
  EXPECT_GE(result.radii[0], 0.003);
  EXPECT_LT(result.radii[0], 0x1p-7);
}

TEST(BoundedOracle, AnUncertainComparisonAdmitsEitherBranch) {
  const std::string third = "%t = div float32 (1.0:float32, 3.0:float32)\n%u = mul float32 (%t, 3.0:float32)\n";
  const Data result =
      evaluate(third + "%c = lt bool (%u, %x)\nwhere int32 (%c, 10:int32, 17:int32)", {0, 0}, Mode::Bounded);
  EXPECT_EQ(result.radii, (Reals{7, 0, 0, 0, 0, 0}));
  const Data pole = evaluate(third + "%d = sub float32 (%u, %x)\ndiv float32 (%x, %d)", {0, 0}, Mode::Bounded);
  EXPECT_EQ(pole.radii[0], HUGE_VAL);
  EXPECT_LT(pole.radii[1], 1e-5);
}

TEST(BoundedOracle, TheSignBitOfAValueAwayFromZeroIsCertain) {
  const Data signs =
      evaluate("%s = sin float32 (%x)\n%b = bitcast int32 (%s)\nlt bool (%b, 0:int32)", {0, 0}, Mode::Bounded);
  EXPECT_EQ(signs.reals(), (Reals{0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(signs.radii, Reals(6, 0));
}

TEST(BoundedOracle, TheSortingKeyOfARoundedValueIsKnownToAStep) {
  const Data key =
      evaluate("%h = narrow bfloat16 (-1.003:float32)\n%b = bitcast int16 (%h)\nxor int16 (%b, 32767:int16)", {0, 0},
               Mode::Bounded);
  EXPECT_EQ(key.reals(), Reals{-16257});
  EXPECT_EQ(key.radii, Reals{1});
}

TEST(BoundedOracle, AValueWithAFiniteRadiusIsCertainlyNoNan) {
  EXPECT_EQ(evaluate("%s = sin float32 (%x)\neq bool (%s, %s)", {0, 0}, Mode::Bounded).radii, Reals(6, 0));
}

TEST(BoundedOracle, ATripThroughTheBitsKeepsARadiusSmall) {
  const Data back = evaluate("%h = narrow bfloat16 (-1.003:float32)\n%b = bitcast uint16 (%h)\nbitcast bfloat16 (%b)",
                             {0, 0}, Mode::Bounded);
  EXPECT_EQ(back.reals(), Reals{-1});
  EXPECT_EQ(back.radii, Reals{0x1p-7});
}

TEST(BoundedOracle, AMaskOfMinusInfinityIsCertain) {
  const Data result = evaluate("%s = sin float32 (%x)\nadd float32 (%s, -inf:float32)", {0, 0}, Mode::Bounded);
  EXPECT_EQ(result.reals(), Reals(6, -HUGE_VAL));
  EXPECT_EQ(result.radii, Reals(6, 0));
}

}  // namespace
}  // namespace pellucid::interp
