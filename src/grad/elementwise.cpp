#include <cmath>
#include <map>
#include <numbers>

#include "base/fail.h"
#include "base/lasting.h"
#include "grad/rules.h"
#include "ops/calls.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/neural.h"

namespace pellucid::gradient {
namespace {

using ir::eq;
using ir::lt;
using ops::like;

/// What a rule sees of y = f(a, b), or of y = f(a).
struct Point {
  Node y;
  Node a;
  Node b;
  Node seed;
  bool first = true;  ///< The gradient of a is wanted, and not that of b.

  [[nodiscard]] const Node& own() const { return first ? a : b; }
  [[nodiscard]] const Node& other() const { return first ? b : a; }
};

Node except_where(const Node& condition, const Node& x) { return ir::where(condition, like(x, 0), x); }

Node sigmoid(const Node& x) { return ops::named("sigmoid", ops::sigmoid(x, x.dtype()), {x}); }
Node hypot(const Node& a, const Node& b) { return ops::named("hypot", ops::hypot(a, b), {a, b}); }
Node one_minus_square(const Node& x) { return (1 - x) * (1 + x); }

Node power_gradient(const Point& p) {
  if (p.first) return except_where(eq(p.b, 0), p.seed * p.b * ir::apply(Op::Pow, {p.a, p.b - 1}));
  return except_where(eq(p.a, 0) & ir::le(0, p.b), p.seed * p.y * ops::log(p.a));
}

/// Equal operands share the gradient.
Node extreme_gradient(const Point& p, const Node& loses) {
  return except_where(loses, ir::where(eq(p.a, p.b), p.seed * 0.5, p.seed));
}

Node silu_gradient(const Point& p) {
  const Node share = sigmoid(p.a);
  return p.seed * share * (1 + p.a * (1 - share));
}

Node atan2_gradient(const Point& p) {
  const Node length = hypot(p.a, p.b);
  return except_where(eq(length, 0), p.seed * ((p.first ? p.b : -p.a) / length / length));
}

/// Of the logarithm of a row's sum of exponentials. It shares no node with that sum, which is therefore never stored.
Node log_total_gradient(const Point& p) {
  const auto spread = [&](const Node& rows) { return ops::broadcast_to("grad", rows, p.a.shape()); };
  return spread(p.seed) * ops::exp_for(p.a, p.a - spread(p.y));
}

using Rule = Node (*)(const Point&);

const std::map<std::string_view, Rule>& function_rules() {
  using P = const Point&;
  return lasting([] {
    return std::map<std::string_view, Rule>{
        {"abs", [](P p) { return p.seed * ops::detached(ops::sign(p.a)); }},
        {"acos", [](P p) { return -p.seed / ops::sqrt(one_minus_square(p.a)); }},
        {"acosh", [](P p) { return p.seed / (ops::sqrt(p.a - 1) * ops::sqrt(p.a + 1)); }},
        {"asin", [](P p) { return p.seed / ops::sqrt(one_minus_square(p.a)); }},
        {"asinh", [](P p) { return p.seed / hypot(p.a, like(p.a, 1)); }},
        {"atan", [](P p) { return p.seed / (1 + p.a * p.a); }},
        {"atan2", atan2_gradient},
        {"atanh", [](P p) { return p.seed / one_minus_square(p.a); }},
        {"clip", [](P p) { return p.first ? only_where(eq(p.y, p.a), p.seed) : except_where(eq(p.y, p.a), p.seed); }},
        {"copysign", [](P p) { return p.first ? p.seed * ops::detached(ops::sign(p.a) * ops::sign(p.y)) : Node(); }},
        {"cosh", [](P p) { return p.seed * ops::named("sinh", ops::sinh(p.a), {p.a}); }},
        {"expm1", [](P p) { return p.seed * ops::exp(p.a); }},
        {"floor_divide", [](P /*p*/) { return Node(); }},
        {"gelu_tanh", [](P p) { return p.seed * ops::gelu_tanh_slope(p.a); }},
        {"hypot", [](P p) { return p.seed * (p.own() / p.y); }},
        {"log10", [](P p) { return p.seed * std::numbers::log10e / p.a; }},
        {"log1p", [](P p) { return p.seed / (1 + p.a); }},
        {"log2", [](P p) { return p.seed * std::numbers::log2e / p.a; }},
        {"log_total", log_total_gradient},
        {"logaddexp", [](P p) { return p.seed * sigmoid(p.own() - p.other()); }},
        {"nextafter", [](P p) { return p.first ? p.seed : Node(); }},
        {"relu", [](P p) { return except_where(ir::le(p.y, 0), p.seed); }},
        {"sigmoid", [](P p) { return p.seed * p.y * (1 - p.y); }},
        {"sign", [](P /*p*/) { return Node(); }},
        {"silu", silu_gradient},
        {"sinh", [](P p) { return p.seed * ops::named("cosh", ops::cosh(p.a), {p.a}); }},
        {"softplus", [](P p) { return p.seed * sigmoid(p.a); }},
    };
  });
}

}  // namespace

Node arithmetic_gradient(const Node& node, std::size_t source, const Node& seed) {
  const Point p{node, node[0], node.size() > 1 ? node[1] : Node(), seed, source == 0};
  switch (node.op()) {
    case Op::Neg: return -seed;
    case Op::Floor: return {};
    case Op::Sqrt: return seed * 0.5 / p.y;
    case Op::Exp: return seed * p.y;
    case Op::Exp2: return seed * p.y * std::numbers::ln2;
    case Op::Log: return seed / p.a;
    case Op::Sin: return seed * ops::cos(p.a);
    case Op::Cos: return -seed * ops::sin(p.a);
    case Op::Tanh: return seed * one_minus_square(p.y);
    case Op::Erf: return seed * ir::apply(Op::Exp, {-(p.a * p.a)}, node.argument()) * (2 * std::numbers::inv_sqrtpi);
    case Op::Add: return seed;
    case Op::Sub: return p.first ? seed : -seed;
    case Op::Mul: return seed * p.other();
    case Op::Div: return p.first ? seed / p.b : -seed * (p.y / p.b);
    case Op::Mod: return p.first ? seed : -seed * ops::detached(ops::floor_divide(p.a, p.b));
    case Op::Pow: return power_gradient(p);
    case Op::Max: return extreme_gradient(p, lt(p.own(), p.other()));
    case Op::Min: return extreme_gradient(p, lt(p.other(), p.own()));
    case Op::Fma: return source == 2 ? seed : seed * p.other();
    case Op::Where: return source == 1 ? only_where(node[0], seed) : except_where(node[0], seed);
    case Op::Cast:
    case Op::Narrow: return ops::convert(seed, p.a.dtype());
    case Op::Bitcast: return {};
    default: fail<TypeError>("grad: {} has no gradient", ir::name_of(node.op()));
  }
}

bool has_function_rule(std::string_view name) { return function_rules().contains(name); }

Node function_gradient(const Node& call, std::size_t source, const Node& seed) {
  return function_rules().at(call.as<std::string>())(
      {call, call[1], call.size() > 2 ? call[2] : Node(), seed, source == 1});
}

}  // namespace pellucid::gradient
