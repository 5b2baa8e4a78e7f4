#include "pellucid/symbolic/simplify.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "pellucid/base/error.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/symbolic/linear.h"

namespace pellucid::ir {
namespace {

TEST(Nodes, EqualStructureIsOneNodeAlsoAcrossThreads) {
  const auto build = [] { return symbol("n", 1, 9) * 3 + 1; };
  const Node first = build();
  const auto rebuild = [&] {
    for (int i = 0; i < 2000; ++i) EXPECT_EQ((build() + i)[0], first);
  };
  const std::jthread other(rebuild);
  rebuild();
  EXPECT_NE(constant(DType::Float32, 0.0), constant(DType::Float32, -0.0));
}

TEST(Nodes, ADeepChainIsWalkedRewrittenAndFreed) {
  const Node x = param(0, DType::Float32, {});
  Node chain = x;
  for (int i = 0; i < 100000; ++i) chain = chain * 1;
  EXPECT_EQ(simplify(chain), x);
}

TEST(Rewriting, NamesTheRulesThatLoop) {
  const Pattern x = Pattern::variable(0);
  const RuleSet rules({{"to-sum", x * 2, Fidelity::Exact, [=](const Match& m) { return m[x] + m[x]; }},
                       {"to-product", x + x, Fidelity::Exact, [=](const Match& m) { return m[x] * 2; }}});
  try {
    rewrite(symbol("n", 0, 9) * 2, rules);
    FAIL() << "the loop went unnoticed";
  } catch (const InternalError& error) {
    EXPECT_NE(std::string(error.what()).find("to-product, to-sum"), std::string::npos) << error.what();
  }
}

TEST(Simplify, UndoesReshapes) {
  const Node n = symbol("n", 1, 512);
  const Node i = range(0, n * 24);
  EXPECT_EQ(simplify(i / 4 / 6 * 24 + i / 4 % 6 * 4 + i % 4), i);
  EXPECT_EQ(simplify(i / n * n + i % n), i);
  const Node row = range(1, index(7));
  const Node column = range(2, n);
  EXPECT_EQ(simplify((row * n + column) / n), row);
  EXPECT_EQ(simplify((row * n + column) % n), column);
}

TEST(Simplify, FindsTheSlidingWindowInARepeatedAxis) {
  const Node tap = range(0, index(3));
  const Node output = range(1, index(13));
  EXPECT_EQ(simplify((tap * (30 + 2) + output * 2) % 30), simplify(tap * 2 + output * 2));
}

TEST(Simplify, SeesThatAGateIsTheSameForAWholeVector) {
  const Node lane = range(0, index(8));
  const Node i = range(1, index(100));
  EXPECT_EQ(simplify(lt(i * 8 + lane, 400)).ranges(), i.ranges());
  EXPECT_EQ(simplify(lt(i * 8 + lane, symbol("n", 0, 800, 16))).ranges(), i.ranges());
  EXPECT_NE(simplify(lt(i * 8 + lane, 401)).ranges(), i.ranges());
}

TEST(Simplify, KeepsTheValueAndTheBoundsOfRandomIndexExpressions) {
  std::mt19937 random(7);
  const auto below = [&](std::size_t count) { return static_cast<int>(random() % count); };
  const Nodes symbols{symbol("a", 0, 7), symbol("b", -5, 40), symbol("c", 1, 6), symbol("d", 0, 64, 8)};
  for (int round = 0; round < 1500; ++round) {
    Nodes pool = symbols;
    for (int step = 0; step < 7; ++step) {
      const Node a = pool[pool.size() - 1 - below(3)];
      const Node b = pool[below(pool.size())];
      const Node c = index(std::array{2, 3, 4, 6, 8, 16}.at(below(6)));
      const Nodes choices{a + b,
                          a - b,
                          a * c + b,
                          a * symbols[2],
                          a / c,
                          a % c,
                          a / symbols[2],
                          a % symbols[2],
                          a - c,
                          minimum(a, b),
                          maximum(a, c),
                          a / c * c + a % c,
                          cast(lt(a, b), DType::Index),
                          cast(le(c, a), DType::Index)};
      pool.push_back(choices[below(choices.size())]);
    }
    const Node simple = simplify(pool.back());
    for (int sample = 0; sample < 6; ++sample) {
      const Bindings values{
          {"a", {below(8)}}, {"b", {below(46) - 5}}, {"c", {below(6) + 1}}, {"d", {std::int64_t{8} * below(9)}}};
      const std::int64_t expected = evaluate(pool.back(), values).integer();
      ASSERT_EQ(evaluate(simple, values).integer(), expected) << "round " << round;
      ASSERT_TRUE(Bounds({expected, expected}).within(simple.bounds())) << "round " << round;
      const std::int64_t divisor = known_divisor(simple);
      ASSERT_EQ(divisor == 0 ? expected : expected % divisor, 0) << "round " << round;
    }
  }
}

}  // namespace
}  // namespace pellucid::ir
