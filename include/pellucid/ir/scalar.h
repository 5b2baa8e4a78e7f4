#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "pellucid/ir/node.h"

/// The one definition of what arithmetic means, shared by constant folding and the interpreter.
namespace pellucid::ir {

/// A value whose type is known from elsewhere: an integer or bool as an int64, any float as a double.
struct Scalar {
  std::int64_t bits = 0;

  static Scalar of(std::int64_t value) { return {value}; }
  static Scalar of(double value) { return {std::bit_cast<std::int64_t>(value)}; }
  [[nodiscard]] std::int64_t integer() const { return bits; }
  [[nodiscard]] double real() const { return std::bit_cast<double>(bits); }
  bool operator==(const Scalar&) const = default;
};

/// Applies an arithmetic op. `operand` is the type of the last source. A float result is rounded to `result` once.
Scalar compute(Op op, DType result, DType operand, std::span<const Scalar> sources);

Scalar scalar_of(const Node& constant);
Node constant(DType dtype, Scalar value);

/// Reads and writes one element in its storage format, at any alignment.
Scalar read_scalar(DType dtype, const void* from);
void write_scalar(DType dtype, Scalar value, void* to);

/// The values of symbols, by name.
using Bindings = std::map<std::string, Scalar, std::less<>>;

/// Evaluates arithmetic over constants and symbols. Throws ValueError for a symbol without a value.
Scalar evaluate(const Node& expression, const Bindings& bindings);

}  // namespace pellucid::ir
