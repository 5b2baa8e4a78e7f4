#pragma once

#include <concepts>
#include <type_traits>

#include "pellucid/tensor/tensor.h"

/// Elementwise functions, as the Python Array API standard defines them. They broadcast and promote.
namespace pellucid {

/// The type of the result when the two meet. An integer that meets a float takes the float's type.
DType result_type(DType a, DType b);
DType result_type(const Tensors& tensors);
/// Whether promotion leads from `from` to `to` without changing the kind of number.
bool can_cast(DType from, DType to);

/// Converts. A float becomes an integer by truncating and saturating, and NaN becomes 0.
Tensor astype(const Tensor& x, DType dtype);
/// The same bits as another type of the same width.
Tensor bitcast(const Tensor& x, DType dtype);

Tensor abs(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor acosh(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor asinh(const Tensor& x);
Tensor atan(const Tensor& x);
Tensor atanh(const Tensor& x);
Tensor bitwise_invert(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor conj(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor cosh(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor exp2(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor imag(const Tensor& x);
Tensor isfinite(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isnan(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log10(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor logical_not(const Tensor& x);
Tensor negative(const Tensor& x);
Tensor positive(const Tensor& x);
Tensor real(const Tensor& x);
Tensor reciprocal(const Tensor& x);
Tensor round(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor signbit(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor sinh(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor square(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor trunc(const Tensor& x);

Tensor add(const Tensor& a, const Tensor& b);
Tensor atan2(const Tensor& a, const Tensor& b);
Tensor bitwise_and(const Tensor& a, const Tensor& b);
Tensor bitwise_left_shift(const Tensor& a, const Tensor& b);
Tensor bitwise_or(const Tensor& a, const Tensor& b);
Tensor bitwise_right_shift(const Tensor& a, const Tensor& b);
Tensor bitwise_xor(const Tensor& a, const Tensor& b);
Tensor copysign(const Tensor& a, const Tensor& b);
Tensor divide(const Tensor& a, const Tensor& b);
Tensor equal(const Tensor& a, const Tensor& b);
Tensor floor_divide(const Tensor& a, const Tensor& b);
Tensor greater(const Tensor& a, const Tensor& b);
Tensor greater_equal(const Tensor& a, const Tensor& b);
Tensor hypot(const Tensor& a, const Tensor& b);
Tensor less(const Tensor& a, const Tensor& b);
Tensor less_equal(const Tensor& a, const Tensor& b);
Tensor logaddexp(const Tensor& a, const Tensor& b);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_xor(const Tensor& a, const Tensor& b);
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);
Tensor multiply(const Tensor& a, const Tensor& b);
Tensor nextafter(const Tensor& a, const Tensor& b);
Tensor not_equal(const Tensor& a, const Tensor& b);
Tensor pow(const Tensor& a, const Tensor& b);
Tensor remainder(const Tensor& a, const Tensor& b);
Tensor subtract(const Tensor& a, const Tensor& b);

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
/// Either limit may be absent.
Tensor clip(const Tensor& x, const Tensor& min = {}, const Tensor& max = {});
/// a * b + c, rounded once where the hardware can.
Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c);

/// Two operands of which one is a tensor, and the other a tensor, a number or a Size.
template <class A, class B>
concept TensorOperands = (std::same_as<A, Tensor> && std::convertible_to<B, Tensor>) ||
                         (std::same_as<B, Tensor> && std::convertible_to<A, Tensor>);

template <class A, TensorOperands<A> B>
Tensor operator+(const A& a, const B& b) {
  return add(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator-(const A& a, const B& b) {
  return subtract(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator*(const A& a, const B& b) {
  return multiply(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator/(const A& a, const B& b) {
  return divide(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator%(const A& a, const B& b) {
  return remainder(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator&(const A& a, const B& b) {
  return bitwise_and(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator|(const A& a, const B& b) {
  return bitwise_or(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator^(const A& a, const B& b) {
  return bitwise_xor(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator<<(const A& a, const B& b) {
  return bitwise_left_shift(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator>>(const A& a, const B& b) {
  return bitwise_right_shift(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator==(const A& a, const B& b) {
  return equal(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator!=(const A& a, const B& b) {
  return not_equal(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator<(const A& a, const B& b) {
  return less(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator<=(const A& a, const B& b) {
  return less_equal(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator>(const A& a, const B& b) {
  return greater(a, b);
}
template <class A, TensorOperands<A> B>
Tensor operator>=(const A& a, const B& b) {
  return greater_equal(a, b);
}
Tensor operator-(const std::same_as<Tensor> auto& x) { return negative(x); }
Tensor operator~(const std::same_as<Tensor> auto& x) { return bitwise_invert(x); }

/// Assigns the result of a compound assignment, which keeps the type and the shape of `x`.
Tensor& assign_result(Tensor& x, const Tensor& result);
inline Tensor& operator+=(Tensor& a, const Tensor& b) { return assign_result(a, add(a, b)); }
inline Tensor& operator-=(Tensor& a, const Tensor& b) { return assign_result(a, subtract(a, b)); }
inline Tensor& operator*=(Tensor& a, const Tensor& b) { return assign_result(a, multiply(a, b)); }
inline Tensor& operator/=(Tensor& a, const Tensor& b) { return assign_result(a, divide(a, b)); }
inline Tensor& operator%=(Tensor& a, const Tensor& b) { return assign_result(a, remainder(a, b)); }
inline Tensor& operator&=(Tensor& a, const Tensor& b) { return assign_result(a, bitwise_and(a, b)); }
inline Tensor& operator|=(Tensor& a, const Tensor& b) { return assign_result(a, bitwise_or(a, b)); }
inline Tensor& operator^=(Tensor& a, const Tensor& b) { return assign_result(a, bitwise_xor(a, b)); }
inline Tensor& operator<<=(Tensor& a, const Tensor& b) { return assign_result(a, bitwise_left_shift(a, b)); }
inline Tensor& operator>>=(Tensor& a, const Tensor& b) { return assign_result(a, bitwise_right_shift(a, b)); }

}  // namespace pellucid
