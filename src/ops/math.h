#pragma once

#include "ops/check.h"

/// The definitions of elementwise functions. Operands have one type, which is never a 16-bit float, and one shape
/// or none. `stored` is the type that the result will be rounded to.
namespace pellucid::ops {

/// A primitive function, marked with the accuracy that is enough for `stored`.
Node approximate(Op op, Nodes sources, DType stored);

// ---- Of any type

Node add(const Node& a, const Node& b);
Node multiply(const Node& a, const Node& b);
Node maximum(const Node& a, const Node& b);
Node minimum(const Node& a, const Node& b);
Node less(const Node& a, const Node& b);
Node less_equal(const Node& a, const Node& b);
Node isnan(const Node& x);
Node isinf(const Node& x);
Node isfinite(const Node& x);
Node abs(const Node& x);
Node floor(const Node& x);
Node ceil(const Node& x);
Node trunc(const Node& x);
Node round(const Node& x);

// ---- Of integers and floats

Node sign(const Node& x);
Node floor_divide(const Node& a, const Node& b);
Node pow(const Node& base, const Node& exponent);

// ---- Of integers and bools

Node invert(const Node& x);

// ---- Of floats

inline Node exp(const Node& x) { return ir::apply(Op::Exp, {x}); }
inline Node exp2(const Node& x) { return ir::apply(Op::Exp2, {x}); }
inline Node log(const Node& x) { return ir::apply(Op::Log, {x}); }
inline Node sqrt(const Node& x) { return ir::apply(Op::Sqrt, {x}); }
inline Node sin(const Node& x) { return ir::apply(Op::Sin, {x}); }
inline Node cos(const Node& x) { return ir::apply(Op::Cos, {x}); }
inline Node erf(const Node& x) { return ir::apply(Op::Erf, {x}); }
inline Node tan(const Node& x) { return sin(x) / cos(x); }
inline Node rsqrt(const Node& x) { return 1 / sqrt(x); }
Node signbit(const Node& x);
Node copysign(const Node& magnitude, const Node& sign);
Node expm1(const Node& x);
Node log1p(const Node& x);
Node log2(const Node& x);
Node log10(const Node& x);
Node logaddexp(const Node& a, const Node& b);
Node hypot(const Node& a, const Node& b);
Node sinh(const Node& x);
Node cosh(const Node& x);
Node asinh(const Node& x);
Node acosh(const Node& x);
Node atanh(const Node& x);
Node atan2(const Node& y, const Node& x);
Node atan(const Node& x);
Node asin(const Node& x);
Node acos(const Node& x);

/// These two also take 16-bit floats, since they work on the stored bits.
Node nextafter(const Node& from, const Node& to);
/// The bits of a float, as a signed integer.
Node bits_of(const Node& x);

/// A constant of the type of `x`.
inline Node like(const Node& x, double value) { return ir::constant(x.dtype(), value); }

}  // namespace pellucid::ops
