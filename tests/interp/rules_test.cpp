// Instantiates the pattern of every rewrite rule at random, and has the interpreter compare both sides.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "interp/support.h"
#include "lower/math.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/stages.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;
using ir::Pattern;

constexpr int kPoints = 7 * 5 * 4;
constexpr int kTypes = static_cast<int>(DType::Index);  // Slot t holds data of type t, and slot kTypes the result.

const Node kN = ir::symbol("n", 1, 4);
const Node kEven = ir::symbol("even", 0, 12, 2);
const Nodes kRanges{ir::range(0, ir::index(7)), ir::range(1, ir::index(5)), ir::range(2, kN)};
const Node kPoint = (kRanges[2] * 5 + kRanges[1]) * 7 + kRanges[0];

Node buffer_of(DType dtype, int slot) { return ir::param(slot, dtype, {ir::index(kPoints)}); }

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : random_(seed) {}

  int below(std::size_t count) { return static_cast<int>(random_() % count); }

  /// A node that the pattern may fit. It need not be legal.
  Node instance(const Pattern& pattern) {
    bound_ = {};
    favourite_ = below(2) == 0 ? DType::Index : any_type();
    return instance(pattern, std::nullopt);
  }

  ir::Scalar value(DType dtype) {
    static const Reals kEdges{0,     -0.0, 1,     -1,    0.5,      88.7,      -104, 1e-40,
                              1e-30, 3e38, -3e38, 65504, HUGE_VAL, -HUGE_VAL, NAN};
    const double spread = std::ldexp(static_cast<double>(below(2000001) - 1000000), below(12) - 24);
    const int kind = below(4);
    ir::Scalar x = ir::Scalar::of(kind == 0 ? pick(kEdges) : (kind == 1 ? below(9) - 2 : spread));
    if (dtype == DType::Bool) return {below(2)};
    if (dtype == DType::Index) return {below(2) == 0 ? 1 << below(5) : below(16) - 3};
    if (is_integer(dtype) && kind == 2) return {wrap_to(dtype, static_cast<std::int64_t>(random_()))};
    return ir::compute(Op::Cast, dtype, DType::Float64, {&x, 1});
  }

 private:
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  DType any_type() { return static_cast<DType>(below(kTypes + 1)); }

  /// The type of a source, for an op that works on `dtype`.
  static DType source_type(Op op, DType dtype, std::size_t source) {
    if ((op == Op::Where && source == 0) || ((op == Op::Load || op == Op::Store) && source == 2)) return DType::Bool;
    return op == Op::Narrow ? DType::Float32 : dtype;
  }

  // The recursion is as deep as the pattern.
  Node instance(const Pattern& pattern, std::optional<DType> wanted, bool address = false) {
    if (pattern->variable >= 0 && bound_.at(pattern->variable)) return bound_.at(pattern->variable);
    const auto choose_type = [&](const Pattern& p) {
      return !p->dtypes.empty() ? pick(p->dtypes) : (below(2) == 0 ? favourite_ : any_type());
    };
    const DType dtype = wanted.value_or(choose_type(pattern));
    Node node;
    if (pattern->value) {
      node = ir::constant(dtype, *pattern->value * (*pattern->value == 0 && below(2) == 0 ? -1 : 1));
    } else if (pattern->ops.empty()) {
      node = address ? address_of(dtype) : expression(dtype);
    } else if (const Op op = pick(pattern->ops); op == Op::Const) {
      node = ir::constant(dtype, value(dtype));
    } else {
      const std::vector<Pattern> sources = pattern->sources.value_or(std::vector<Pattern>(arity(op)));
      const bool converts = op == Op::Cast || op == Op::Bitcast || is_comparison(op);
      const DType operand = converts && !sources.empty() ? choose_type(sources[0]) : dtype;
      Nodes nodes;
      for (std::size_t i = 0; i < sources.size(); ++i) {
        nodes.push_back(
            instance(sources[i], source_type(op, operand, i), i == 0 && (op == Op::Load || op == Op::Store)));
      }
      const bool rough = ((op >= Op::Exp && op <= Op::Erf) || op == Op::Div) && below(3) == 0;
      const DType result = op == Op::Store ? DType::Void : (is_comparison(op) ? DType::Bool : dtype);
      node = Node(op, result, nodes, rough ? ir::Argument(ir::Accuracy::Half) : ir::Argument());
    }
    if (pattern->variable >= 0) bound_.at(pattern->variable) = node;
    return node;
  }

  static std::size_t arity(Op op) {
    if (op == Op::Fma || op == Op::Where) return 3;
    return (op >= Op::Add && op <= Op::Eq) || op == Op::Store ? 2 : 1;
  }

  Node address_of(DType dtype) {
    return address(buffer_of(dtype, static_cast<int>(dtype)), (kPoint * (1 + 2 * below(3)) + below(kPoints)) % kPoints);
  }

  Node index_term() {
    const Node atom =
        pick(Nodes{pick(kRanges), pick(kRanges), kN, kEven, ir::constant(DType::Index, value(DType::Index))});
    return below(2) == 0 ? atom : atom * pick(Nodes{kN, ir::index(below(9) - 2), ir::index(1 << below(5))});
  }

  Node index_expression() {
    Node x = index_term();
    for (int steps = below(4); steps > 0; --steps) {
      const Node divisor = below(3) == 0 ? kN : ir::index(pick(Ints{2, 3, 4, 6, 8, 16}));
      const Node other = index_term();
      x = pick(Nodes{x + other, x + other, x - other, x / divisor, x % divisor, x / divisor * divisor + x % divisor,
                     minimum(x, other)});
    }
    return x;
  }

  Node expression(DType dtype) {
    const int kind = below(6);
    if (kind == 0) return ir::constant(dtype, value(dtype));
    if (dtype == DType::Index) return index_expression();
    if (kind == 1 && dtype == DType::Bool) return lt(index_expression(), index_expression());
    return kind == 2 ? cast(index_expression(), dtype) : load(address_of(dtype));
  }

  std::mt19937_64 random_;
  DType favourite_ = DType::Index;
  std::array<Node, Pattern::kMaxVariables> bound_;
};

/// Every buffer after `node` is evaluated at each point.
std::vector<Data> outcome(const Node& node, std::vector<Data> data, const ir::Bindings& bindings) {
  const DType dtype = node.dtype() == DType::Index || node.is(Op::Store) ? DType::Int64 : node.dtype();
  data.emplace_back(dtype, Reals(kPoints));
  const Node write = node.is(Op::Store) ? node : store(address(buffer_of(dtype, kTypes), kPoint), cast(node, dtype));
  Nodes sources = kRanges;
  sources.insert(sources.begin(), ir::statement(Op::Group, {write}));
  run_kernel(ir::statement(Op::Kernel, sources, "rule"), Buffers(data.begin(), data.end()), bindings);
  return data;
}

bool agree(const ir::Rule& rule, const Node& before, DType dtype, ir::Scalar expected, ir::Scalar actual) {
  if (expected == actual) return true;
  if (!is_float(dtype)) return false;
  const double x = expected.real();
  const double y = actual.real();
  if (std::isnan(x) || std::isnan(y)) return std::isnan(x) && std::isnan(y);
  if (rule.fidelity == ir::Fidelity::Exact) return false;
  if (x == y) return true;
  // The bound that `verify` allows a function: 8 units in the last place, or zero for a subnormal.
  const bool wide = dtype == DType::Float64;
  double allowed = std::max(8 * (wide ? 0x1p-52 : 0x1p-23) * std::fabs(x), wide ? 0x1p-1022 : 0x1p-126);
  if (std::holds_alternative<ir::Accuracy>(before.argument())) {
    allowed += 0x1p-10 * (before.is(Op::Log) || before.is(Op::Erf) ? std::max(std::fabs(x), 1.0) : std::fabs(x));
  }
  return std::isfinite(x) && std::fabs(x - y) <= allowed;
}

/// What is wrong with the rule, or nothing.
std::string flaw_of(const ir::Rule& rule) {
  constexpr int kInstances = 40;
  constexpr int kAttempts = 4000;
  Generator generator(1);
  std::vector<Data> data;
  for (int type = 0; type < kTypes; ++type) {
    Data& buffer = data.emplace_back(static_cast<DType>(type), Reals(kPoints));
    for (int i = 0; i < kPoints; ++i)
      write_scalar(buffer.dtype, generator.value(buffer.dtype), &buffer.bytes[i * size_of(buffer.dtype)]);
  }
  const ir::RuleSet alone({rule});
  int fired = 0;
  for (int attempt = 0; attempt < kAttempts && fired < kInstances; ++attempt) {
    const Node before = generator.instance(rule.pattern);
    const Nodes parts = toposort(before);
    if (!std::ranges::all_of(parts, [](const Node& part) { return accepts(ir::shared_spec(), part); })) continue;
    const ir::Rule* used = nullptr;
    const Node after = alone.apply(before, used);
    if (!after) continue;
    ++fired;
    type_verify(ir::shared_spec(), after, rule.name);
    const std::string both = to_text(before) + "became\n" + to_text(after);
    if (after.type() != before.type()) return "it changes the type:\n" + both;
    const ir::Bindings bindings{{"n", {1 + generator.below(4)}}, {"even", {2 * generator.below(7)}}};
    const std::vector<Data> expected = outcome(before, data, bindings);
    const std::vector<Data> actual = outcome(after, data, bindings);
    for (std::size_t slot = 0; slot < expected.size(); ++slot) {
      const DType dtype = expected[slot].dtype;
      for (int i = 0; i < kPoints && expected[slot].bytes != actual[slot].bytes; ++i) {
        const auto at = [&](const Data& side) { return ir::read_scalar(dtype, &side.bytes[i * size_of(dtype)]); };
        if (agree(rule, before, dtype, at(expected[slot]), at(actual[slot]))) continue;
        return "it turns " + summary(ir::constant(dtype, at(expected[slot]))) + " into " +
               summary(ir::constant(dtype, at(actual[slot]))) + ":\n" + both;
      }
    }
  }
  return fired == 0 ? "it never fired" : "";
}

TEST(RewriteRules, EveryRuleKeepsTheValueOfItsOwnPattern) {
  for (const ir::RuleSet* rules :
       {&ir::simplify_rules(), &lower::half_route_rules(), &lower::single_route_rules(),
        &lower::half_conversion_rules(), &lower::polynomial_rules(), &lower::approximation_rules()}) {
    for (const ir::Rule& rule : rules->rules()) EXPECT_EQ(flaw_of(rule), "") << rule.name;
  }
}

TEST(RewriteRules, TheTestCatchesARuleThatIsWrongOrNeverFires) {
  const Pattern x = Pattern::variable(0);
  const Pattern y = Pattern::variable(1);
  const auto flaw = [](Pattern pattern, std::function<Node(const ir::Match&)> replace) {
    return flaw_of({"planted", std::move(pattern), ir::Fidelity::Exact, std::move(replace)}).substr(0, 8);
  };
  EXPECT_EQ(flaw(x - x, [=](const ir::Match& m) { return ir::constant(m[x].dtype(), 0); }), "it turns");
  EXPECT_EQ(flaw(x + 0, [=](const ir::Match& m) { return m[x]; }), "it turns");
  EXPECT_EQ(flaw(x.of({DType::Index}) / y * y, [=](const ir::Match& m) { return m[x]; }), "it turns");
  EXPECT_EQ(flaw(x + y, [](const ir::Match&) { return ir::keep; }), "it never");
}

}  // namespace
}  // namespace pellucid::interp
