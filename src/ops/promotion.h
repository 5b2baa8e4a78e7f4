#pragma once

#include <functional>
#include <vector>

#include "ops/check.h"

namespace pellucid::ops {

/// An operand: a tensor, or a number, which takes the type of the tensors that it meets. A number is a bool, int64,
/// uint64 or float64 expression over constants and symbols.
struct Value {
  Node node;
  bool number = false;
};
using Values = std::vector<Value>;

DType promote(DType a, DType b);
/// The type that the operands meet in. Numbers alone keep their own wide types.
DType promote(const Values& values);
/// The type of a tensor that is made of this value alone.
DType own_type(const Value& value);

/// A conversion that the library makes, so that a rounding to 16 bits is one that a kernel may leave out.
Node convert(const Node& x, DType dtype);
/// Refuses a constant number that an integer type cannot hold.
Node convert(std::string_view op, const Value& value, DType dtype);
inline Node widen(const Node& x) { return convert(x, widened(x.dtype())); }
/// `x` with every rounding made, for ops that must see the same bits each time that they read an element.
Node settled(const Node& x);

/// The type of a float function's result: float32 for integers and bools.
constexpr DType float_type(DType dtype) { return is_float(dtype) ? dtype : DType::Float32; }
/// `x` in the type that such a function is computed in.
inline Node wide_float(const Node& x) { return convert(x, widened(float_type(x.dtype()))); }

/// Which types an elementwise op takes, and what its definition sees of them.
enum class Domain : std::uint8_t {
  Any,       ///< The promoted type, widened.
  Numeric,   ///< The same, but bools are refused.
  Float,     ///< The same, but integers and bools become floats.
  Integral,  ///< Integers and bools only.
  Integer,   ///< Integers only.
  Ordered,   ///< As Any, but a number compares as it would be stored, or by its value if that is out of range.
  Logical,   ///< Bools: whether an element is not zero.
  Stored,    ///< The promoted type itself.
};

/// Gets operands of one type that have one shape or none, and the type that its result will be stored in.
using Definition = std::function<Node(const Nodes& operands, DType stored)>;

/// Promotes, widens and broadcasts the operands, applies the definition, and narrows a float result.
Node elementwise(std::string_view op, Domain domain, const Values& values, const Definition& definition);

/// `x` as a source of arithmetic of that shape. Constants and symbols stay as they are.
Node source_for(std::string_view op, const Node& x, const Nodes& shape);

/// Whether each element is not zero.
Node truth(const Node& x);

Node where(const Value& condition, const Value& a, const Value& b);

}  // namespace pellucid::ops
