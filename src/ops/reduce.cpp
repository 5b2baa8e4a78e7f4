#include "ops/reduce.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/calls.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

Node count_of(const Node& x, const Ints& axes) {
  Nodes extents;
  for (const std::int64_t axis : axes) extents.push_back(x.shape()[axis]);
  return ir::product(extents);
}

Node finish(const Node& reduced, DType dtype, const Ints& axes, bool keepdims) {
  Nodes shape;
  for (int axis = 0; axis < reduced.rank(); ++axis) {
    if (keepdims || std::ranges::count(axes, axis) == 0) shape.push_back(reduced.shape()[axis]);
  }
  return convert(reshape(reduced, shape), dtype);
}

DType sum_type(DType dtype) {
  if (is_float(dtype)) return dtype;
  return is_unsigned(dtype) ? DType::UInt64 : DType::Int64;
}

/// `x` in the type that a sum of type `dtype` accumulates in.
Node terms_of(std::string_view name, const Node& x, DType dtype) {
  if (dtype == DType::Bool) fail<TypeError>("{}: cannot accumulate in bool. Use any or all.", name);
  return widen(ir::cast(x, dtype));
}

void check_not_empty(std::string_view name, const Node& x, const Ints& axes) {
  for (const std::int64_t axis : axes) {
    require(ir::lt(0, x.shape()[axis]),
            [&] { return fmt::format("{}: axis {} of {} has no element", name, axis, describe(x.shape())); });
  }
}

Node wide_variance(const Node& x, const Ints& axes, double correction) {
  const Node wide = wide_float(x);
  const Node centred = wide - broadcast_to("var", average(wide, axes), x.shape());
  const Node freedom = ir::maximum(convert(count_of(x, axes), wide.dtype()) - correction, 0);
  return reduce(Op::Add, centred * centred, axes) / ir::simplify(freedom);
}

}  // namespace

Node reduce(Op op, const Node& x, Ints axes) {
  std::erase_if(axes, [&](std::int64_t axis) { return is_one(x.shape()[axis]); });
  if (axes.empty()) return x;
  std::ranges::sort(axes);
  Nodes shape = x.shape();
  for (const std::int64_t axis : axes) shape[axis] = ir::index(1);
  return {Op::Reduce, x.dtype(), {x, ir::tuple(shape)}, ir::ReduceInfo{op, std::move(axes)}};
}

Node average(const Node& x, const Ints& axes) {
  return reduce(Op::Add, x, axes) / convert(count_of(x, axes), x.dtype());
}

Node accumulate(std::string_view name, Op op, const Node& x, const Over& over, std::optional<DType> dtype) {
  const Ints axes = normal_axes(name, over.axes, x.rank());
  const DType result = dtype.value_or(sum_type(x.dtype()));
  return finish(reduce(op, terms_of(name, x, result), axes), result, axes, over.keepdims);
}

Node extreme(std::string_view name, Op op, const Node& x, const Over& over) {
  const Ints axes = normal_axes(name, over.axes, x.rank());
  check_not_empty(name, x, axes);
  return finish(reduce(op, widen(x), axes), x.dtype(), axes, over.keepdims);
}

Node quantify(std::string_view name, Op op, const Node& x, const Over& over) {
  const Ints axes = normal_axes(name, over.axes, x.rank());
  return finish(reduce(op, truth(x), axes), DType::Bool, axes, over.keepdims);
}

Node mean(const Node& x, const Over& over) {
  const Ints axes = normal_axes("mean", over.axes, x.rank());
  const DType dtype = float_type(x.dtype());
  return finish(average(wide_float(x), axes), dtype, axes, over.keepdims);
}

Node variance(const Node& x, const Over& over, double correction) {
  const Ints axes = normal_axes("var", over.axes, x.rank());
  return finish(wide_variance(x, axes, correction), float_type(x.dtype()), axes, over.keepdims);
}

Node deviation(const Node& x, const Over& over, double correction) {
  const Ints axes = normal_axes("std", over.axes, x.rank());
  return finish(sqrt(wide_variance(x, axes, correction)), float_type(x.dtype()), axes, over.keepdims);
}

Node logsumexp(const Node& x, const Over& over) {
  const Ints axes = normal_axes("logsumexp", over.axes, x.rank());
  const DType dtype = float_type(x.dtype());
  const Node wide = wide_float(x);
  const Node greatest = detached(reduce(Op::Max, wide, axes));
  const Node shift = ir::where(isinf(greatest), like(wide, 0), greatest);
  const Node total = reduce(Op::Add, exp(wide - broadcast_to("logsumexp", shift, x.shape())), axes);
  return finish(log(total) + shift, dtype, axes, over.keepdims);
}

Node arg_extreme(std::string_view name, Op op, const Node& x, std::optional<int> axis, bool keepdims) {
  const Node values = widen(settled(axis ? x : flatten(x)));
  const int along = normal_axis(name, axis.value_or(0), values.rank());
  check_not_empty(name, values, {along});
  Node hit = ir::eq(values, broadcast_to(name, reduce(op, values, {along}), values.shape()));
  if (is_float(x.dtype())) hit = hit | isnan(values);
  const Node& extent = values.shape()[along];
  const DType counter = extent.max() <= INT32_MAX ? DType::Int32 : DType::Int64;
  const Node positions = ir::where(hit, ir::cast(iota(values.shape(), along), counter), convert(extent, counter));
  const Node first = finish(reduce(Op::Min, positions, {along}), DType::Int64, {along}, keepdims);
  return keepdims && !axis ? reshape(first, Nodes(x.rank(), ir::index(1))) : first;
}

Node cumulative(std::string_view name, Op op, const Node& x, std::optional<int> axis, std::optional<DType> dtype,
                bool include_initial) {
  if (!axis && x.rank() > 1) fail<ValueError>("{}: needs an axis for the shape {}", name, describe(x.shape()));
  const DType result = dtype.value_or(sum_type(x.dtype()));
  const Node terms = terms_of(name, x.rank() == 0 ? flatten(x) : x, result);
  const int along = normal_axis(name, axis.value_or(0), terms.rank());
  const Node scanned(Op::Scan, terms.dtype(), {move_axis(terms, along, -1)}, ir::ReduceInfo{op, {}});
  Node running = convert(move_axis(scanned, -1, along), result);
  if (!include_initial) return running;
  const Node initial = broadcast_to(name, ir::identity_of(op, result), with_extent(terms.shape(), along, ir::index(1)));
  return concat(name, {initial, running}, along);
}

}  // namespace pellucid::ops
