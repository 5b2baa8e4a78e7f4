#include "pellucid/spec/accesses.h"

#include <gtest/gtest.h>

#include <random>

#include "pellucid/interp/interp.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/text.h"

namespace pellucid::ir {
namespace {

const Node kM = symbol("m", 1, 512);
const Node kN = symbol("n", 1, 512);

std::string verdict(const std::vector<AccessDoubt>& doubts) {
  if (doubts.empty()) return "proved";
  return doubts[0].kind == AccessDoubt::Kind::Wrong ? "wrong" : "unproved";
}

std::string verdict(const Node& size, const Node& offset, const Node& gate = {}, const Nodes& assumptions = {}) {
  return verdict(doubtful_accesses(load(address(param(0, DType::Float32, {size}), offset), gate), assumptions));
}

TEST(AccessProofs, UseBoundsAndGates) {
  const Node i = range(0, index(10));
  EXPECT_EQ(verdict(index(10), i), "proved");
  EXPECT_EQ(verdict(index(10), i + 1), "wrong");
  EXPECT_EQ(verdict(index(10), i - 1), "wrong");
  EXPECT_EQ(verdict(index(10), i + 1, lt(i, 9)), "proved");
  EXPECT_EQ(verdict(index(10), i + 2, le(i, 8) & le(8, i)), "unproved");
  EXPECT_EQ(verdict(index(10), i + 100, lt(i, 3) & lt(5, i)), "proved");
  EXPECT_EQ(verdict(index(10), i + 100, boolean(false)), "proved");
}

TEST(AccessProofs, HoldForEveryValueOfTheSymbols) {
  const Node tiles = ceil_div(kN, 8);
  const Node block = range(0, tiles * kM);
  const Node column = block % tiles * 8 + range(1, index(8));
  const Node offset = block / tiles * kN + column;
  EXPECT_EQ(verdict(kM * kN, offset, lt(column, kN)), "proved");
  EXPECT_EQ(verdict(kM * kN, offset), "wrong");
  EXPECT_EQ(verdict(kM * kN, block / tiles * kN + minimum(column, kN - 1)), "proved");
  const Node even = symbol("even", 0, 64, 8);
  EXPECT_EQ(verdict(even, range(0, ceil_div(even, 8)) * 8 + 7), "proved");
}

TEST(AccessProofs, TakeASymbolWithoutBounds) {
  const Node any = symbol("any", INT64_MIN, INT64_MAX);
  EXPECT_EQ(verdict(index(10), any, le(0, any) & lt(any, 10)), "proved");
  EXPECT_EQ(verdict(index(10), any, lt(any, 10)), "wrong");
}

TEST(AccessProofs, UseWhatTheCallChecks) {
  EXPECT_EQ(verdict(index(512), kM + range(0, kN)), "wrong");
  EXPECT_EQ(verdict(index(512), kM + range(0, kN), {}, {le(kM + kN, 512)}), "proved");
}

TEST(AccessProofs, AnIndexFromDataIsUnprovedUntilItIsGated) {
  const Node data = load(address(param(1, DType::Int32, {index(1)}), 0));
  EXPECT_EQ(verdict(index(10), data), "unproved");
  EXPECT_EQ(verdict(index(10), data, le(0, data) & lt(data, 10)), "proved");
  // The sum may wrap, so the gate says nothing of how large the data is.
  EXPECT_EQ(verdict(index(10), data, le(0, data) & lt(data + 5, 10)), "unproved");
}

TEST(AccessProofs, UseTheConditionsAroundAnAccessAndTheGateOfEachLane) {
  const auto verdict_of = [](const std::string& body) {
    return verdict(doubtful_accesses(parse_program(R"(blocks (1)
      instructions
      %p = param float32 ([6]) {0}
      const int32 {1}
      const int32 {6}
      const float32 {0.0}
      %t = launch int32 (8) {axis thread}
      %at = index float32 (%p, %t)
      %inside = lt bool (%t, 6:int32)
      %next = add int32 (%t, 1:int32)
      %also = lt bool (%next, 6:int32)
      %both = vector boolx2 (%inside, %also)
      %zeros = vector float32x2 (0.0:float32, 0.0:float32)
      )" + body)));
  };
  EXPECT_EQ(verdict_of("if (%inside)\nload float32 (%at)\nend_if"), "proved");
  EXPECT_EQ(verdict_of("if (%inside)\nelse\nload float32 (%at)\nend_if"), "wrong");
  EXPECT_EQ(verdict_of("if (%inside)\nend_if\nload float32 (%at)"), "wrong");
  EXPECT_EQ(verdict_of("store (%at, %zeros, %both)"), "proved");
  EXPECT_EQ(verdict_of("store (%at, %zeros, %inside)"), "unproved");
}

TEST(AccessProofs, AgreeWithTheInterpreterOnRandomIndices) {
  std::mt19937 random(1);
  const auto below = [&](std::size_t count) { return static_cast<int>(random() % count); };
  const Node n = symbol("n", 1, 5);
  const Node i = range(0, n);
  const Node j = range(1, index(4));
  const std::vector<Op> ops{Op::Add, Op::Add, Op::Sub, Op::Mul, Op::FloorDiv,
                            Op::Mod, Op::Min, Op::Max, Op::Xor, Op::And};
  std::map<std::string, int> seen;
  for (int trial = 0; trial < 600; ++trial) {
    Nodes terms{i, j, n, index(below(4)), index(1 + below(3))};
    const auto term = [&] { return terms[below(terms.size())]; };
    for (int k = 0; k < 3; ++k) terms.push_back(apply(ops[below(ops.size())], {terms.back(), term()}));
    terms.push_back(where(lt(term(), term()), terms.back(), term()) + term());
    const Node buffer = param(0, DType::Int8, {n * below(4) + below(4)});
    const Node write = store(address(buffer, terms.back()), constant(DType::Int8, 0), lt(term(), term()));
    const Node kernel = statement(Op::Kernel, {statement(Op::Group, {write}), i, j}, "random");
    bool strays = false;
    for (std::int64_t value = 1; value <= 5; ++value) {
      std::vector<std::byte> bytes(32);
      try {
        interp::run_kernel(kernel, std::vector<interp::Memory>{{bytes}}, {{"n", {value}}});
      } catch (const interp::Fault&) {
        strays = true;
      }
    }
    const std::string found = verdict(doubtful_accesses(kernel));
    ++seen[found];
    EXPECT_NE(found, strays ? "proved" : "wrong") << to_text(kernel);
  }
  EXPECT_GT(seen["proved"], 100);
  EXPECT_GT(seen["wrong"], 100);
}

}  // namespace
}  // namespace pellucid::ir
