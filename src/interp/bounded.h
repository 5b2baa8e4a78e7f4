#pragma once

#include <limits>
#include <span>

#include "pellucid/ir/scalar.h"

namespace pellucid::interp {

/// A value, and how far from it a correct device may be. An infinite radius admits anything, NaN too. A NaN or an
/// infinity with a radius of 0 is certain, and a bool with a radius may be either.
struct Value {
  ir::Scalar scalar;
  double radius = 0;

  [[nodiscard]] double real() const { return scalar.real(); }
  [[nodiscard]] std::int64_t integer() const { return scalar.bits; }
};

inline constexpr double kUnknown = std::numeric_limits<double>::infinity();

/// An arithmetic node without its sources.
struct Operation {
  ir::Op op = ir::Op::Add;
  DType result = DType::Float32;
  DType operand = DType::Float32;  ///< The type of the last source.
  bool half_accuracy = false;
  bool tests_for_nan = false;  ///< It is x == x, which no finite radius leaves open.

  static Operation of(const ir::Node& node);
};

Value compute_strict(const Operation& operation, std::span<const Value> sources);

/// The result in float64, with a radius that covers everything that the compiler may make of a tensor-stage op:
/// fusing it with its neighbour, leaving a Narrow out, or approximating a function.
Value compute_bounded(const Operation& operation, std::span<const Value> sources);

/// The strict result, with a radius that covers what a device may do with an op that is already scheduled.
Value compute_tracked(const Operation& operation, std::span<const Value> sources);

/// Rounds a float64 value to `dtype`, and widens its radius by as much as that moves it.
Value rounded(DType dtype, const Value& value);

/// Rounds a float32 to 10 bits of fraction, with ties away from zero, and widens its radius by as much as that may move
/// it.
Value as_tf32(const Value& value);

/// A sum of floats whose order is open.
struct Sum {
  double total = 0;
  double magnitude = 0;  ///< The sum of the terms' absolute values.
  double radius = 0;     ///< The sum of their radii.
  double rises = 0;      ///< The sum of the finite terms above zero.
  double falls = 0;      ///< The same for the absolute values of those below.
  bool whole = true;     ///< Every term is an integer.

  void add(const Value& term) { add(term.real(), term.radius); }
  void add_product(const Value& a, const Value& b);

  /// The float64 total, with a radius that covers every order of adding `terms` terms in `dtype`.
  [[nodiscard]] Value result(DType dtype, std::int64_t terms) const;

 private:
  void add(double term, double term_radius);
};

/// How far the partial results of a product of floats can stray, whose order is open.
struct PartialProducts {
  double highest = 0;  ///< The sum of log2 of the finite factors above 1 in magnitude.
  double lowest = 0;   ///< The same for those below 1, which is -inf after a zero.
  bool has_infinity = false;

  void add(const Value& factor);
  /// The product in one order, with a radius that also covers what overflows or underflows in another.
  [[nodiscard]] Value cover(DType dtype, std::int64_t terms, Value product) const;
};

/// The distance from 1 to the next value of a float type.
double epsilon_of(DType dtype);

}  // namespace pellucid::interp
