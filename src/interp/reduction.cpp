#include "interp/reduction.h"

#include <algorithm>
#include <cmath>

#include "pellucid/ir/build.h"

namespace pellucid::interp {

using ir::Op;
using ir::Scalar;

Accumulator::Accumulator(Op op, DType dtype, Mode mode)
    : operation_{op, dtype, dtype}, mode_(mode), value_{ir::scalar_of(ir::identity_of(op, dtype))} {}

void Accumulator::add(const Value& term) {
  const bool first = terms_++ == 0;
  if (is_float(operation_.result) && operation_.op == Op::Add) return sum_.add(term);
  if (mode_ == Mode::Bounded && is_float(operation_.result) && operation_.op == Op::Mul) partials_.add(term);
  const Value both[] = {value_, term};
  if (first) {
    value_ = term;
  } else if (mode_ == Mode::Bounded) {
    value_ = compute_bounded(operation_, both);
  } else if (is_float(operation_.result)) {
    value_ = compute_strict({operation_.op, DType::Float64, DType::Float64}, both);
  } else {
    value_ = compute_strict(operation_, both);
  }
}

Value Accumulator::result() const {
  const DType dtype = operation_.result;
  if (!is_float(dtype)) return value_;
  Value value = operation_.op == Op::Add ? sum_.result(dtype, terms_) : value_;
  // Two factors have one order.
  if (operation_.op == Op::Mul && terms_ > 2) value = partials_.cover(dtype, terms_, value);
  return mode_ == Mode::Bounded ? value : Value{Scalar::of(round_to(dtype, value.real()))};
}

std::vector<Value> sorted_positions(DType dtype, const std::vector<Value>& keys) {
  const bool certain = std::ranges::all_of(keys, [](const Value& key) { return key.radius == 0; });
  std::vector<Value> positions;
  positions.reserve(keys.size());
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) positions.push_back({Scalar::of(i), certain ? 0 : kUnknown});
  std::ranges::sort(positions, [&](const Value& a, const Value& b) {
    const Scalar pair[] = {keys[a.integer()].scalar, keys[b.integer()].scalar};
    return pair[0] == pair[1] ? a.integer() < b.integer()
                              : ir::compute(Op::Lt, DType::Bool, dtype, pair).integer() != 0;
  });
  return positions;
}

Value attend(const ir::Node& node, const std::vector<Value>& terms) {
  const DType dtype = node.dtype();
  double top = -kUnknown;
  for (std::size_t i = 0; i < terms.size(); i += 2) top = std::max(top, terms[i].real());
  double weights = 0;
  double score_error = 0;
  Sum sum;
  for (std::size_t i = 0; i < terms.size(); i += 2) {
    const Value& score = terms[i];
    // What a masked key holds does not matter, even if it is NaN.
    if (score.real() == -kUnknown && score.radius == 0) continue;
    const double weight = std::exp(score.real() - top);
    weights += weight;
    sum.add_product({Scalar::of(weight)}, terms[i + 1]);
    const double rounding = epsilon_of(dtype) * (16 + std::fabs(score.real()) + std::fabs(top));
    score_error = std::max(score_error, score.radius + (weight > 0 ? rounding : 0));
  }
  if (weights == 0) return {Scalar::of(std::holds_alternative<double>(node.argument()) ? node.as<double>() : 0.0)};
  // Each weight, and so their sum, is off by at most a factor of exp(score_error).
  const double relative = std::expm1(2 * score_error + static_cast<double>(terms.size()) * epsilon_of(dtype));
  const double radius = (sum.radius + relative * (sum.magnitude + sum.radius)) / weights;
  return {Scalar::of(sum.total / weights), std::isnan(radius) ? kUnknown : radius};
}

}  // namespace pellucid::interp
