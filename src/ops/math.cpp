#include "ops/math.h"

#include <limits>
#include <numbers>

#include "base/fail.h"
#include "ops/promotion.h"

namespace pellucid::ops {
namespace {

using ir::eq;
using ir::le;
using ir::lt;
using std::numbers::ln2;
using std::numbers::pi;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
/// Past this, x * x + 1 is x * x in every float type.
constexpr double kLarge = 1e9;

bool is_bool(const Node& x) { return x.dtype() == DType::Bool; }

Node select(const Node& condition, const ir::Operand& a, const ir::Operand& b) {
  return ir::where(condition, a.beside(b), b.beside(a));
}

Node power_by_squaring(Node base, std::uint64_t exponent) {
  Node result;
  for (; exponent != 0; exponent >>= 1, base = base * base) {
    if ((exponent & 1) != 0) result = result ? result * base : base;
  }
  return result ? result : like(base, 1);
}

Node integer_power(const Node& base, const Node& exponent) {
  if (const auto value = ir::integer_of(exponent)) {
    if (*value < 0 && is_signed(base.dtype())) fail<ValueError>("pow: an integer has no negative power. Use floats.");
    return power_by_squaring(base, *value);
  }
  Node result = like(base, 1);
  Node square = base;
  for (int bit = 0; bit < 8 * size_of(base.dtype()); ++bit, square = square * square) {
    result = select(eq(exponent >> bit & 1, 0), result, result * square);
  }
  // A negative power rounds to 0 unless the base is 1 or -1, for which the loop is right.
  return is_signed(base.dtype()) ? select(le(0, exponent) | eq(base, 1) | eq(base, -1), result, 0) : result;
}

/// For t in [0, 1]. Past tan(pi / 8) the angle is measured from pi / 4, so Taylor's series gains 2.5 bits a term.
Node atan_of_fraction(const Node& t) {
  const Node upper = lt(std::numbers::sqrt2 - 1, t);
  const Node r = select(upper, (t - 1) / (t + 1), t);
  const int terms = t.dtype() == DType::Float64 ? 20 : 9;
  Node series = like(t, 1.0 / (2 * terms + 1));
  for (int k = terms - 1; k >= 0; --k) series = ir::fma(series, -(r * r), like(t, 1.0 / (2 * k + 1)));
  return select(upper, ir::fma(r, series, like(t, pi / 4)), r * series);
}

Node cosine_of_sine(const Node& x) { return sqrt((1 - x) * (1 + x)); }

}  // namespace

Node approximate(Op op, Nodes sources, DType stored) {
  return ir::apply(op, std::move(sources), is_half(stored) ? ir::Argument(ir::Accuracy::Half) : ir::Argument());
}

Node add(const Node& a, const Node& b) { return is_bool(a) ? a | b : a + b; }
Node multiply(const Node& a, const Node& b) { return is_bool(a) ? a & b : a * b; }
Node maximum(const Node& a, const Node& b) { return is_bool(a) ? a | b : ir::maximum(a, b); }
Node minimum(const Node& a, const Node& b) { return is_bool(a) ? a & b : ir::minimum(a, b); }
Node less(const Node& a, const Node& b) { return is_bool(a) ? ir::logical_not(a) & b : lt(a, b); }
Node less_equal(const Node& a, const Node& b) { return is_bool(a) ? ir::logical_not(a) | b : le(a, b); }

Node isnan(const Node& x) { return is_float(x.dtype()) ? ir::logical_not(eq(x, x)) : ir::boolean(false); }
Node isinf(const Node& x) { return is_float(x.dtype()) ? eq(abs(x), kInfinity) : ir::boolean(false); }
Node isfinite(const Node& x) { return is_float(x.dtype()) ? lt(abs(x), kInfinity) : ir::boolean(true); }

// Subtracting from 0 turns both zeros into +0.
Node abs(const Node& x) { return is_bool(x) || is_unsigned(x.dtype()) ? x : select(le(x, 0), 0 - x, x); }

Node floor(const Node& x) { return is_float(x.dtype()) ? ir::apply(Op::Floor, {x}) : x; }
Node ceil(const Node& x) { return is_float(x.dtype()) ? -floor(-x) : x; }
Node trunc(const Node& x) { return is_float(x.dtype()) ? select(lt(x, 0), ceil(x), floor(x)) : x; }

Node round(const Node& x) {
  if (!is_float(x.dtype())) return x;
  const Node below = floor(x);
  const Node odd = lt(floor(below * 0.5), below * 0.5);
  const Node up = lt(0.5, x - below) | (eq(x - below, 0.5) & odd);
  return select(up, -(-1 - below), below);  // Not below + 1, which would turn -0.25 into +0.
}

Node sign(const Node& x) { return select(lt(0, x), 1, is_unsigned(x.dtype()) ? x : select(lt(x, 0), -1, x)); }

Node floor_divide(const Node& a, const Node& b) {
  if (!is_float(a.dtype())) return a / b;
  // Going through the remainder keeps 1 // 0.1 at 9, where the rounded quotient is 10.
  const Node remainder = a % b;
  const Node whole = select(isinf(remainder), -1, round((a - remainder) / b));
  return select(eq(b, 0), a / b, select(eq(whole, 0), copysign(whole, a / b), whole));
}

Node pow(const Node& base, const Node& exponent) {
  if (!is_float(base.dtype())) return integer_power(base, exponent);
  for (int small = 0; small <= 4; ++small) {
    if (ir::is_constant(exponent, small)) return power_by_squaring(base, small);
  }
  if (ir::is_constant(exponent, -1)) return 1 / base;
  if (ir::is_constant(exponent, 0.5)) return select(eq(base, -kInfinity), kInfinity, sqrt(base) + 0.0);
  return ir::apply(Op::Pow, {base, exponent});
}

Node invert(const Node& x) { return x ^ -1; }

Node bits_of(const Node& x) {
  if (is_half(x.dtype())) return ir::bitcast(x, DType::Int16);
  return ir::bitcast(x, x.dtype() == DType::Float32 ? DType::Int32 : DType::Int64);
}

Node signbit(const Node& x) { return lt(bits_of(x), 0); }

Node copysign(const Node& magnitude, const Node& sign) {
  return select(signbit(magnitude) ^ signbit(sign), -magnitude, magnitude);
}

// In these two, the rounding error of u cancels between the two factors that depend on it.
Node expm1(const Node& x) {
  const Node u = exp(x);
  return select(lt(1, abs(x)), u - 1, select(eq(u, 1), x, (u - 1) * (x / log(u))));
}

Node log1p(const Node& x) {
  const Node u = 1 + x;
  return select(eq(u, 1) | eq(u, kInfinity), x, log(u) * (x / (u - 1)));
}

// Powers of the base have whole logarithms, which callers round down or compare.
Node log2(const Node& x) {
  const Node close = log(x) * std::numbers::log2e;
  return select(eq(exp2(round(close)), x) & lt(-100, close), round(close), close);
}

Node log10(const Node& x) {
  const Node close = log(x) * std::numbers::log10e;
  return select(eq(pow(like(x, 10), round(close)), x) & lt(-30, close), round(close), close);
}

Node logaddexp(const Node& a, const Node& b) {
  return select(eq(a, b), a + ln2, ir::maximum(a, b) + log1p(exp(-abs(a - b))));
}

Node hypot(const Node& a, const Node& b) {
  const Node longer = ir::maximum(abs(a), abs(b));
  const Node ratio = ir::minimum(abs(a), abs(b)) / longer;
  const Node length = select(eq(longer, 0), 0, longer * sqrt(ir::fma(ratio, ratio, like(a, 1))));
  return select(isinf(a) | isinf(b), kInfinity, length);
}

// exp(x) overflows before sinh(x) and cosh(x) do, so they go through its root.
Node sinh(const Node& x) {
  const Node small = expm1(abs(x));
  const Node root = exp(abs(x) * 0.5);
  return copysign(select(lt(abs(x), 1), (small + small / (small + 1)) * 0.5, root * 0.5 * root - 0.5 / root / root), x);
}

Node cosh(const Node& x) {
  const Node root = exp(abs(x) * 0.5);
  return root * 0.5 * root + 0.5 / root / root;
}

Node asinh(const Node& x) {
  const Node a = abs(x);
  return copysign(select(lt(kLarge, a), log(a) + ln2, log1p(a + a * a / (1 + sqrt(1 + a * a)))), x);
}

Node acosh(const Node& x) {
  const Node t = x - 1;
  return select(lt(x, 1), kNan, select(lt(kLarge, x), log(x) + ln2, log1p(t + sqrt(t * (t + 2)))));
}

Node atanh(const Node& x) { return copysign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x); }

Node atan2(const Node& y, const Node& x) {
  const Node shorter = ir::minimum(abs(x), abs(y));
  const Node longer = ir::maximum(abs(x), abs(y));
  Node angle = atan_of_fraction(select(eq(longer, 0), 0, select(eq(shorter, longer), 1, shorter / longer)));
  angle = select(lt(abs(x), abs(y)), pi / 2 - angle, angle);
  return copysign(select(signbit(x), pi - angle, angle), y);
}

Node atan(const Node& x) { return atan2(x, like(x, 1)); }
Node asin(const Node& x) { return atan2(x, cosine_of_sine(x)); }
Node acos(const Node& x) { return atan2(cosine_of_sine(x), x); }

Node nextafter(const Node& from, const Node& to) {
  const Node a = widen(settled(from));
  const Node b = widen(settled(to));
  const Node bits = bits_of(from);
  const Node least = (bits_of(to) & (like(bits, 1) << (8 * size_of(bits.dtype()) - 1))) | 1;
  const Node next = select(eq(a, 0), least, select(lt(a, b) ^ lt(a, 0), bits + 1, bits - 1));
  return select(isnan(a) | isnan(b), kNan, select(eq(a, b), to, ir::bitcast(next, from.dtype())));
}

}  // namespace pellucid::ops
