#include "interp/bounded.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace pellucid::interp {
namespace {

using ir::Op;
using ir::Scalar;

// Errors in units in the last place. CUDA documents at most 4 for these functions, and glibc fewer. A quotient may be
// taken as a product with the reciprocal.
constexpr double kFunctionUlps = 8;
constexpr double kQuotientUlps = 2;
constexpr double kMostValuesToTry = 64;
constexpr double kHalfAccuracy = 0x1p-10;

struct Format {
  double epsilon;
  double least_normal;
  double greatest;
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::Float16: return {0x1p-10, 0x1p-14, 65504};
    case DType::BFloat16: return {0x1p-7, 0x1p-126, 0x1.fep127};
    case DType::Float32: return {0x1p-23, 0x1p-126, 0x1.fffffep127};
    default: return {0x1p-52, 0x1p-1022, std::numeric_limits<double>::max()};
  }
}

bool is_function(Op op) { return (op >= Op::Exp && op <= Op::Erf) || op == Op::Pow; }

bool is_certain(std::span<const Value> values) {
  return std::ranges::all_of(values, [](const Value& value) { return value.radius == 0; });
}

double as_real(DType dtype, Scalar value) {
  if (is_float(dtype)) return value.real();
  return dtype == DType::UInt64 ? static_cast<double>(static_cast<std::uint64_t>(value.bits))
                                : static_cast<double>(value.bits);
}

double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a) && std::isfinite(b) ? std::fabs(a - b) : kUnknown;
}

/// The least and the greatest that a value may be.
std::array<double, 2> ends_of(DType dtype, const Value& value) {
  if (dtype == DType::Bool && value.radius != 0) return {0, 1};
  const double centre = as_real(dtype, value.scalar);
  return {centre - value.radius, centre + value.radius};
}

/// The op on real numbers, as far as it is one that takes its extremes at the corners of a box of operands.
double on_reals(const Operation& operation, std::span<const Scalar> x) {
  switch (operation.op) {
    case Op::Narrow: return x[0].real();
    case Op::Bitcast: {
      const Scalar source = ir::compute(Op::Cast, operation.operand, DType::Float64, x);
      return as_real(operation.result, ir::compute(Op::Bitcast, operation.result, operation.operand, {&source, 1}));
    }
    case Op::Cast:
      if (!is_float(operation.operand) && is_integer(operation.result)) return x[0].real();
      return as_real(operation.result, ir::compute(Op::Cast, operation.result, DType::Float64, x));
    case Op::Lt: return x[0].real() < x[1].real() ? 1 : 0;
    case Op::Le: return x[0].real() <= x[1].real() ? 1 : 0;
    case Op::And: return std::min(x[0].real(), x[1].real());
    case Op::Or: return std::max(x[0].real(), x[1].real());
    case Op::Xor: return x[0].real() != x[1].real() ? 1 : 0;
    default: return ir::compute(operation.op, DType::Float64, DType::Float64, x).real();
  }
}

/// Whether a Bitcast is monotonic between two ends. On one side of zero, the bits of floats are in order.
bool keeps_order(const Operation& operation, const std::array<double, 2>& ends) {
  if (is_float(operation.operand) == is_float(operation.result)) return false;
  if (is_float(operation.operand)) return ends[0] > 0 || ends[1] < 0;
  const double half = std::ldexp(1, 8 * size_of(operation.operand) - 1);
  const double side = std::floor(ends[0] / half);
  return side == std::floor(ends[1] / half) && (side == 0 || side == (is_signed(operation.operand) ? -1 : 1));
}

/// For an integer op that is not monotonic: tries each value of its first source, if the second is certain.
double spread_by_trying(const Operation& operation, std::span<const Value> sources, double centre) {
  if (sources[1].radius != 0 || sources[0].radius > kMostValuesToTry) return kUnknown;
  const auto reach = static_cast<std::int64_t>(sources[0].radius);
  double widest = 0;
  for (std::int64_t x = sources[0].integer() - reach; x <= sources[0].integer() + reach; ++x) {
    const Value pair[] = {{{wrap_to(operation.operand, x)}}, sources[1]};
    widest = std::max(widest, distance(centre, as_real(operation.result, compute_strict(operation, pair).scalar)));
  }
  return widest;
}

/// How far the uncertainty of the sources can move the result from `centre`.
double spread(const Operation& operation, std::span<const Value> sources, double centre) {
  if (operation.op == Op::Where) {
    if (sources[0].radius == 0) return sources[sources[0].integer() != 0 ? 1 : 2].radius;
    const auto reach = [&](const Value& v) { return distance(centre, as_real(operation.result, v.scalar)) + v.radius; };
    return std::max(reach(sources[1]), reach(sources[2]));
  }
  std::array<std::array<double, 2>, 3> ends{};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    ends.at(i) = ends_of(operation.operand, sources[i]);
    const bool exact_in_double = is_float(operation.operand) || std::fabs(ends[i][0]) + std::fabs(ends[i][1]) < 0x1p53;
    if (!exact_in_double || (sources[i].radius == kUnknown && operation.operand != DType::Bool)) return kUnknown;
  }
  const auto holds_zero = [&](int i) { return ends.at(i)[0] <= 0 && ends.at(i)[1] >= 0; };
  switch (operation.op) {
    case Op::Sin:
    case Op::Cos: return std::min(sources[0].radius, 2.0);
    case Op::Eq: return !operation.tests_for_nan && ends[0][0] <= ends[1][1] && ends[1][0] <= ends[0][1] ? 1 : 0;
    case Op::Cast:
      if (operation.result == DType::Bool) return holds_zero(0) ? 1 : 0;
      break;
    case Op::Div:
      if (holds_zero(1) && sources[1].radius != 0) return kUnknown;
      break;
    case Op::Pow:
      if (ends[0][0] <= 0 && (holds_zero(0) || sources[1].radius != 0)) return kUnknown;
      break;
    case Op::And:
    case Op::Or:
    case Op::Xor:
      if (operation.result != DType::Bool) return spread_by_trying(operation, sources, centre);
      break;
    case Op::FloorDiv:
    case Op::Mod:
    case Op::Shl:
    case Op::Shr: return is_float(operation.result) ? kUnknown : spread_by_trying(operation, sources, centre);
    case Op::Bitcast:
      if (!keeps_order(operation, ends[0])) return kUnknown;
      break;
    default: break;
  }
  const ir::Bounds limits = ir::bounds_of(operation.result);
  double widest = 0;
  for (unsigned corner = 0; corner < 1U << sources.size(); ++corner) {
    std::array<Scalar, 3> x{};
    for (std::size_t i = 0; i < sources.size(); ++i) x.at(i) = Scalar::of(ends.at(i).at(corner >> i & 1));
    const double y = on_reals(operation, {x.data(), sources.size()});
    const bool wraps = y < static_cast<double>(limits.min) || y > static_cast<double>(limits.max);
    if (!is_float(operation.result) && wraps) return kUnknown;
    widest = std::max(widest, distance(centre, y));
  }
  return widest;
}

/// Adds an error of that many units in the last place, and overflow.
Value with_error(DType dtype, Value value, double ulps) {
  if (!std::isfinite(value.real())) return value;
  const Format format = format_of(dtype);
  const double size = std::fabs(value.real());
  value.radius += ulps * format.epsilon * std::max(size + value.radius, format.least_normal);
  if (size + value.radius > format.greatest) {
    // A 16-bit intermediate may stay wide instead of overflowing.
    const bool overflows = size - value.radius > format.greatest && !is_half(dtype);
    return overflows ? Value{Scalar::of(std::copysign(kUnknown, value.real()))} : Value{value.scalar, kUnknown};
  }
  return value;
}

Value with_own_error(const Operation& operation, Value value) {
  const Op op = operation.op;
  if (operation.half_accuracy && std::isfinite(value.real())) {
    const double size = std::fabs(value.real()) + value.radius;
    value.radius += kHalfAccuracy * (op == Op::Log || op == Op::Erf ? std::max(size, 1.0) : size);
  }
  if (is_function(op) || op == Op::Div) {
    // A function may give zero in place of a subnormal result.
    const double least = format_of(widened(operation.result)).least_normal;
    if (is_function(op) && std::fabs(value.real()) < least) value.radius += least;
    value = with_error(widened(operation.result), value, op == Op::Div ? kQuotientUlps : kFunctionUlps);
    return is_half(operation.result) ? with_error(operation.result, value, 0.5) : value;
  }
  const bool rounds = op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Fma || op == Op::Sqrt ||
                      op == Op::Mod || op == Op::Narrow;
  if (!rounds) return value;
  // The centre of a float64 is rounded itself, so it says nothing of whether the result is exact.
  if (operation.result == DType::Float64) return with_error(DType::Float64, value, 1);
  const bool exact = value.radius == 0 && round_to(operation.result, value.real()) == value.real();
  return exact ? value : with_error(operation.result, value, 0.5);
}

}  // namespace

double epsilon_of(DType dtype) { return format_of(dtype).epsilon; }

Operation Operation::of(const ir::Node& node) {
  const bool approximates = (node.op() >= Op::Exp && node.op() <= Op::Erf) || node.is(Op::Div);
  const bool rough = std::holds_alternative<ir::Accuracy>(node.argument()) || (approximates && is_half(node.dtype()));
  return {node.op(), node.dtype(), node.sources().back().dtype(), rough, node.is(Op::Eq) && node[0] == node[1]};
}

Value compute_strict(const Operation& operation, std::span<const Value> sources) {
  const Value* x = sources.data();
  const std::size_t count = sources.size();
  const Scalar scalars[3] = {x[0].scalar, x[count > 1 ? 1 : 0].scalar, x[count - 1].scalar};
  return {ir::compute(operation.op, operation.result, operation.operand, {scalars, count})};
}

Value compute_bounded(const Operation& operation, std::span<const Value> sources) {
  Operation wide = operation;
  if (is_float(operation.result) && operation.op != Op::Cast && operation.op != Op::Bitcast) {
    wide.result = DType::Float64;
  }
  Value value = compute_strict(wide, sources);
  if (!is_certain(sources)) {
    const double centre = as_real(operation.result, value.scalar);
    // Past 2^53 a float64 cannot tell neighbouring integers apart.
    const bool too_long = !is_float(operation.result) && operation.op != Op::Where && std::fabs(centre) >= 0x1p53;
    value.radius = too_long ? kUnknown : spread(operation, sources, centre);
  }
  return is_float(operation.result) ? with_own_error(operation, value) : value;
}

Value compute_tracked(const Operation& operation, std::span<const Value> sources) {
  Value value = compute_strict(operation, sources);
  if (is_certain(sources) && !is_function(operation.op) && !operation.half_accuracy) return value;
  const Value bounded = compute_bounded(operation, sources);
  value.radius = bounded.radius + (is_float(operation.result) ? distance(value.real(), bounded.real()) : 0);
  return value;
}

Value rounded(DType dtype, const Value& value) {
  const double nearest = round_to(dtype, value.real());
  return {Scalar::of(nearest), value.radius + distance(nearest, value.real())};
}

Value as_tf32(const Value& value) {
  if (!std::isfinite(value.real())) return value;
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value.real()));
  const double kept = std::bit_cast<float>((bits + 0x1000) & ~0x1fffU);
  if (value.radius == 0 && kept == value.real()) return value;
  const double step = 0x1p-10 * (std::fabs(kept) + value.radius + format_of(DType::Float32).least_normal);
  return {Scalar::of(kept), value.radius + step};
}

void Sum::add(double term, double term_radius) {
  total += term;
  magnitude += std::fabs(term);
  radius += term_radius;
  if (std::isfinite(term)) {
    rises += std::max(term, 0.0);
    falls += std::max(-term, 0.0);
  }
  whole = whole && term == std::floor(term);
}

void Sum::add_product(const Value& a, const Value& b) {
  const double x = a.real();
  const double y = b.real();
  const bool certain = a.radius == 0 && b.radius == 0;
  add(x * y, certain ? 0 : std::fabs(x) * b.radius + std::fabs(y) * a.radius + a.radius * b.radius);
}

Value Sum::result(DType dtype, std::int64_t terms) const {
  const Format format = format_of(dtype);
  const Scalar centre = Scalar::of(total);
  if (!std::isfinite(radius)) return {centre, kUnknown};
  if (std::isnan(total)) return {centre};
  if (whole && radius == 0 && magnitude <= 2 / format.epsilon) return {centre};
  // A whole epsilon for each term, since matrix units truncate, and the term itself may be a rounded product.
  const double growth = std::expm1(static_cast<double>(terms) * format.epsilon);
  if (std::isinf(total)) {
    // In some order the finite terms may reach the other infinity, and the two make a NaN.
    const double opposed = ((total > 0 ? falls : rises) + radius) * (1 + growth);
    return {centre, opposed > format.greatest ? kUnknown : 0};
  }
  const double error = radius + growth * (magnitude + radius + format.least_normal);
  return {centre, magnitude + error > format.greatest ? kUnknown : error};
}

void PartialProducts::add(const Value& factor) {
  const double size = std::fabs(factor.real());
  has_infinity = has_infinity || std::isinf(size);
  if (std::isfinite(size)) (size > 1 ? highest : lowest) += std::log2(size);
}

Value PartialProducts::cover(DType dtype, std::int64_t terms, Value product) const {
  const Format format = format_of(dtype);
  const double top = std::log2(format.greatest);
  const bool may_underflow = std::isfinite(lowest) && lowest < std::log2(format.least_normal);
  const bool may_be_finite = !has_infinity && highest + lowest < top + 1;
  if ((highest > top - 1 && may_be_finite) || (may_underflow && (has_infinity || highest > top - 1))) {
    product.radius = kUnknown;
  } else if (may_underflow) {
    product.radius += static_cast<double>(terms) * format.epsilon * format.least_normal * std::exp2(highest);
  }
  return product;
}

}  // namespace pellucid::interp
