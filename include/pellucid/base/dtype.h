#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace pellucid {

/// An element type. `Index` and `Void` exist only inside the compiler: an index is an integer that never
/// wraps, whose width is chosen from its bounds, and `Void` is the type of a statement.
enum class DType : std::uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Index,
  Void,
};

constexpr bool is_float(DType type) { return type >= DType::Float16 && type <= DType::Float64; }
constexpr bool is_half(DType type) { return type == DType::Float16 || type == DType::BFloat16; }
constexpr bool is_unsigned(DType type) { return type >= DType::UInt8 && type <= DType::UInt64; }
constexpr bool is_signed(DType type) { return (type >= DType::Int8 && type <= DType::Int64) || type == DType::Index; }
constexpr bool is_integer(DType type) { return is_signed(type) || is_unsigned(type); }

/// The type in which arithmetic on `type` is carried out: float32 for the 16-bit floats.
constexpr DType widened(DType type) { return is_half(type) ? DType::Float32 : type; }

/// Bytes of one element.
int size_of(DType type);

/// The NumPy name, such as "bfloat16".
std::string_view name_of(DType type);
std::optional<DType> dtype_named(std::string_view name);

/// Reduces `value` modulo the width of an integer or bool type. A uint64 keeps its bits.
std::int64_t wrap_to(DType type, std::int64_t value);

/// Rounds `value` to a float type, to nearest with ties to even.
double round_to(DType type, double value);

/// Converts between a value and the bits of a float16 or bfloat16, rounding once.
std::uint16_t half_bits(DType type, double value);
float half_value(DType type, std::uint16_t bits);

}  // namespace pellucid
