#include "pellucid/base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace pellucid {
namespace {

struct Facts {
  std::string_view name;
  int size;
};

constexpr std::array<Facts, 15> kFacts = {{
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"index", 8},
    {"void", 0},
}};

struct HalfFormat {
  int fraction_bits;
  int bias;
  [[nodiscard]] int infinity() const { return (2 * bias + 1) << fraction_bits; }
};

HalfFormat format_of(DType type) { return type == DType::Float16 ? HalfFormat{10, 15} : HalfFormat{7, 127}; }

}  // namespace

int size_of(DType type) { return kFacts.at(static_cast<std::size_t>(type)).size; }

std::string_view name_of(DType type) { return kFacts.at(static_cast<std::size_t>(type)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kFacts.size(); ++i) {
    if (kFacts[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::int64_t wrap_to(DType type, std::int64_t value) {
  if (type == DType::Bool) return value != 0 ? 1 : 0;
  const int unused = 64 - 8 * size_of(type);
  const std::uint64_t top = static_cast<std::uint64_t>(value) << unused;
  return is_signed(type) ? static_cast<std::int64_t>(top) >> unused : static_cast<std::int64_t>(top >> unused);
}

double round_to(DType type, double value) {
  if (is_half(type)) return half_value(type, half_bits(type, value));
  return type == DType::Float32 ? static_cast<float>(value) : value;
}

std::uint16_t half_bits(DType type, double value) {
  const HalfFormat format = format_of(type);
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | format.infinity() | 1 << (format.fraction_bits - 1);
  if (std::isinf(value)) return sign | format.infinity();
  if (value == 0) return sign;
  const int exponent = std::clamp(std::ilogb(value), 1 - format.bias, format.bias + 1);
  const double steps = std::nearbyint(std::ldexp(std::fabs(value), format.fraction_bits - exponent));
  // The leading one of `steps` lands in the exponent field, which also carries a rounding overflow upwards.
  const double magnitude = std::ldexp(exponent + format.bias - 1, format.fraction_bits) + steps;
  return sign | static_cast<int>(std::min<double>(magnitude, format.infinity()));
}

float half_value(DType type, std::uint16_t bits) {
  if (type == DType::BFloat16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float magnitude =
      std::ldexp(static_cast<float>(exponent == 0 ? fraction : fraction + 1024), std::max(exponent, 1) - 25);
  if (exponent == 31) {
    magnitude = fraction == 0 ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

}  // namespace pellucid
