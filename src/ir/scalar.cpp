#include "pellucid/ir/scalar.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/fail.h"
#include "pellucid/ir/graph.h"

namespace pellucid::ir {
namespace {

double remainder_of(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

double real_result(Op op, DType type, double a, double b, double c) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Floor: return std::floor(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Exp2: return std::exp2(a);
    case Op::Log: return std::log(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Mod: return remainder_of(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Max: return a > b || std::isnan(a) ? a : b;
    case Op::Min: return a < b || std::isnan(a) ? a : b;
    case Op::Fma:
      if (type == DType::Float32) return std::fma(static_cast<float>(a), static_cast<float>(b), static_cast<float>(c));
      return std::fma(a, b, c);
    default: fail<InternalError>("{} is not defined for {}", name_of(op), name_of(type));
  }
}

std::uint64_t integer_result(Op op, DType type, std::int64_t a, std::int64_t b, std::int64_t c) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  const bool sign = is_signed(type);
  const bool less = sign ? a < b : x < y;
  const bool shifts_out = y >= static_cast<std::uint64_t>(size_of(type)) * 8;
  const auto rounds_up = [&] { return a % b != 0 && (a < 0) != (b < 0); };
  switch (op) {
    case Op::Neg: return -x;
    case Op::Floor: return x;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Fma: return x * y + static_cast<std::uint64_t>(c);
    case Op::FloorDiv:
      if (b == 0) return 0;
      if (!sign) return x / y;
      return b == -1 ? -x : a / b - (rounds_up() ? 1 : 0);
    case Op::Mod:
      if (b == 0 || (sign && b == -1)) return 0;
      return sign ? a % b + (rounds_up() ? b : 0) : x % y;
    case Op::Max: return less ? y : x;
    case Op::Min: return less ? x : y;
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::Shl: return shifts_out ? 0 : x << y;
    case Op::Shr:
      if (sign) return a >> (shifts_out ? 63 : b);
      return shifts_out ? 0 : x >> y;
    default: fail<InternalError>("{} is not defined for {}", name_of(op), name_of(type));
  }
}

template <class T>
bool compare(Op op, T a, T b) {
  if (op == Op::Eq) return a == b;
  return op == Op::Lt ? a < b : a <= b;
}

std::int64_t saturate(DType type, double value) {
  if (std::isnan(value)) return 0;
  if (type == DType::UInt64) {
    if (value <= 0) return 0;
    return value >= 0x1p64 ? -1 : static_cast<std::int64_t>(static_cast<std::uint64_t>(value));
  }
  const Bounds limits = bounds_of(type);
  if (value <= static_cast<double>(limits.min)) return limits.min;
  return value >= static_cast<double>(limits.max) ? limits.max : static_cast<std::int64_t>(value);
}

double integer_to_real(DType to, DType from, std::int64_t value) {
  const bool negative = is_signed(from) && value < 0;
  std::uint64_t magnitude = negative ? -static_cast<std::uint64_t>(value) : value;
  // Rounding to odd first keeps the later rounding to a narrower type from being a second one.
  if (to != DType::Float64 && magnitude >> 53 != 0 && (magnitude & 0x7ff) != 0)
    magnitude = (magnitude & ~0x7ffULL) | 0x800;
  return round_to(to, negative ? -static_cast<double>(magnitude) : static_cast<double>(magnitude));
}

Scalar convert(DType to, DType from, Scalar x) {
  if (!is_float(from))
    return is_float(to) ? Scalar::of(integer_to_real(to, from, x.integer())) : Scalar::of(wrap_to(to, x.integer()));
  if (is_float(to)) return Scalar::of(round_to(to, x.real()));
  return Scalar::of(to == DType::Bool ? std::int64_t{x.real() != 0} : saturate(to, x.real()));
}

}  // namespace

Scalar compute(Op op, DType result, DType operand, std::span<const Scalar> sources) {
  const Scalar a = sources[0];
  const Scalar b = sources.size() > 1 ? sources[1] : Scalar{};
  const Scalar c = sources.size() > 2 ? sources[2] : Scalar{};
  if (op == Op::Where) return a.integer() != 0 ? b : c;
  if (op == Op::Cast || op == Op::Narrow) return convert(result, operand, a);
  if (op == Op::Bitcast) {
    std::array<char, 8> bytes{};
    write_scalar(operand, a, bytes.data());
    return read_scalar(result, bytes.data());
  }
  if (is_comparison(op)) {
    if (is_float(operand)) return {compare(op, a.real(), b.real()) ? 1 : 0};
    return {(operand == DType::UInt64 ? compare<std::uint64_t>(op, a.bits, b.bits) : compare(op, a.bits, b.bits)) ? 1
                                                                                                                  : 0};
  }
  if (is_float(result)) return Scalar::of(round_to(result, real_result(op, result, a.real(), b.real(), c.real())));
  return {wrap_to(result, static_cast<std::int64_t>(integer_result(op, result, a.bits, b.bits, c.bits)))};
}

Scalar scalar_of(const Node& constant) {
  return is_float(constant.dtype()) ? Scalar::of(constant.as<double>()) : Scalar::of(constant.number());
}

Node constant(DType dtype, Scalar value) {
  return {Op::Const, dtype, {}, is_float(dtype) ? Argument(value.real()) : Argument(value.integer())};
}

static_assert(std::endian::native == std::endian::little);

Scalar read_scalar(DType dtype, const void* from) {
  std::int64_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (is_half(dtype)) return Scalar::of(double{half_value(dtype, static_cast<std::uint16_t>(bits))});
  if (dtype == DType::Float32) return Scalar::of(double{std::bit_cast<float>(static_cast<std::uint32_t>(bits))});
  return {dtype == DType::Float64 ? bits : wrap_to(dtype, bits)};
}

void write_scalar(DType dtype, Scalar value, void* to) {
  std::int64_t bits = value.bits;
  if (is_half(dtype)) bits = half_bits(dtype, value.real());
  if (dtype == DType::Float32) bits = std::bit_cast<std::uint32_t>(static_cast<float>(value.real()));
  std::memcpy(to, &bits, size_of(dtype));
}

Scalar evaluate(const Node& expression, const Bindings& bindings) {
  if (expression.is(Op::Const)) return scalar_of(expression);
  NodeMap<Scalar> values;
  for (const Node& node : toposort(expression, [](const Node& node) { return is_arithmetic(node.op()); })) {
    Scalar& value = values[node];
    if (node.is(Op::Const) || node.is(Op::Bind)) {
      value = scalar_of(node.is(Op::Bind) ? node[1] : node);
    } else if (node.is(Op::Symbol)) {
      const auto found = bindings.find(node.as<SymbolInfo>().name);
      if (found == bindings.end()) fail<ValueError>("the symbol '{}' has no value", node.as<SymbolInfo>().name);
      value = is_float(node.dtype()) ? Scalar::of(round_to(node.dtype(), found->second.real())) : found->second;
    } else if (is_arithmetic(node.op())) {
      std::array<Scalar, 3> sources{};
      for (std::size_t i = 0; i < node.size(); ++i) sources.at(i) = values.at(node[i]);
      value = compute(node.op(), node.dtype(), node.sources().back().dtype(), {sources.data(), node.size()});
    } else {
      fail<InternalError>("cannot evaluate a {} on the host", name_of(node.op()));
    }
  }
  return values.at(expression);
}

}  // namespace pellucid::ir
