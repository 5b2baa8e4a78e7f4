#include "onnx/operator.h"

namespace pellucid::onnx {
namespace {

using Over = const ReduceOptions&;

Tensor total(const Tensor& x, Over over) { return sum(wide(x), {over.axis, over.keepdims}); }
Tensor product(const Tensor& x, Over over) { return prod(wide(x), {over.axis, over.keepdims}); }
Tensor l1(const Tensor& x, Over over) { return total(abs(x), over); }
Tensor sum_of_squares(const Tensor& x, Over over) { return total(square(wide(x)), over); }
Tensor l2(const Tensor& x, Over over) { return sqrt(sum_of_squares(x, over)); }
Tensor log_sum(const Tensor& x, Over over) { return log(total(x, over)); }
Tensor average(const Tensor& x, Over over) { return mean(is_float(x.dtype()) ? x : astype(x, DType::Float64), over); }

/// The extreme of no elements is the far end of the type's range.
template <bool kGreatest>
Tensor extreme(const Tensor& x, Over over) {
  if (x.size() != 0) return kGreatest ? max(x, over) : min(x, over);
  const Tensor least = full(total(x, over).shape(), lowest(x.dtype()), {x.dtype()});
  return kGreatest ? least : is_float(x.dtype()) ? -least : ~least;
}

Tensor log_sum_exp(const Tensor& x, Over over) { return x.size() == 0 ? log_sum(x, over) : logsumexp(x, over); }

template <Tensor (*kReduce)(const Tensor&, Over)>
Tensor reduced(const Call& c) {
  std::vector<int> axes = axes_in(c.list("axes", 1), c[0].ndim());
  if (axes.empty() && !c.flag("noop_with_empty_axes")) axes = axes_between(0, c[0].ndim());
  return astype(kReduce(c[0], {axes, c.flag("keepdims", true)}), c[0].dtype());
}

template <Tensor (*kFind)(const Tensor&, const ArgOptions&)>
Tensor position(const Call& c) {
  const int axis = c.axis(0);
  const ArgOptions options{axis, c.flag("keepdims", true)};
  return c.flag("select_last_index") ? c[0].shape(axis) - 1 - kFind(flip(c[0], axis), options) : kFind(c[0], options);
}

template <Tensor (*kScan)(const Tensor&, const CumulativeOptions&)>
Tensor cumulative(const Call& c) {
  const int axis = axis_in(c.size_in(1), c[0].ndim());
  const auto ordered = [&](const Tensor& x) { return c.flag("reverse") ? flip(x, axis) : x; };
  const Tensor scanned = kScan(ordered(c[0]), {axis, c[0].dtype(), c.flag("exclusive")});
  return ordered(slice_along(scanned, axis, {0, c[0].shape(axis)}));
}

Tensors top_k(const Call& c) {
  const Size k = c.has_attribute("k") ? c.integer("k") : c.size_in(1);
  const Topk top = topk(c[0], k, {c.axis(-1), c.flag("largest", true)});
  return {top.values, top.indices};
}

Tensor hardmax(const Tensor& x, AxisOption<-1> options) {
  const Tensor positions = along(arange(x.shape(options.axis)), options.axis, x.ndim());
  return astype(positions == argmax(x, {options.axis, true}), x.dtype());
}

/// Before opset 13, these work on the axis and all those after it together.
template <Tensor (*kNormalize)(const Tensor&, AxisOption<-1>)>
Tensor normalized(const Call& c) {
  if (c.node.opset >= 13) return kNormalize(c[0], {c.axis(-1)});
  Shape rows = c[0].shape();
  rows.resize(c.axis(1));
  rows.push_back(size_between(c[0], c.axis(1), c[0].ndim()));
  return reshape(kNormalize(reshape(c[0], rows), {}), c[0].shape());
}

Tensor gemm(const Call& c) {
  const auto scaled = [&](const Tensor& x, std::string_view factor) {
    if (c.real(factor, 1) == 1) return x;
    return (is_float(x.dtype()) ? x : astype(x, DType::Float64)) * c.real(factor, 1);
  };
  const Tensor a = c.flag("transA") && c[0].ndim() > 1 ? c[0].mT() : c[0];
  const Tensor y = scaled(matmul(a, c.flag("transB") ? c[1].mT() : c[1]), "alpha");
  if (!c.has(2) || c.real("beta", 1) == 0) return astype(y, a.dtype());
  return astype(y + broadcast_to(scaled(c[2], "beta"), y.shape()), a.dtype());
}

Tensor einstein_sum(const Call& c) {
  std::string equation = c.text("equation");
  std::erase(equation, ' ');
  return astype(einsum(equation, c.tensors()), c[0].dtype());
}

/// A vector of parameters of the left operand has one for each row.
Tensor for_rows(const Tensor& parameter) {
  return parameter.ndim() == 1 && parameter.size() != 1 ? expand_dims(parameter, 1) : parameter;
}

Tensor integer_product(const Tensor& a, const Tensor& a_zero, const Tensor& b, const Tensor& b_zero) {
  return astype(matmul(astype(a, DType::Int32) - for_rows(a_zero), astype(b, DType::Int32) - b_zero), DType::Int32);
}

Tensor quantized_product(const Call& c) {
  const Tensor scale = for_rows(wide(c[1])) * wide(c[4]) / for_rows(wide(c[6]));
  return quantized(astype(integer_product(c[0], c[2], c[3], c[5]), DType::Float32) * scale, for_rows(c[7]));
}

/// Each round doubles the length of the prefix that an element covers.
Tensor log_cumulative_sum_exp(const Call& c) {
  const int axis = c.axis(0);
  const std::int64_t length = c[0].shape(axis).value();
  Tensor x = wide(c[0]);
  for (std::int64_t reach = 1; reach < length; reach *= 2) {
    const Tensor joined = logaddexp(slice_along(x, axis, {reach}), slice_along(x, axis, {0, length - reach}));
    x = concat({slice_along(x, axis, {0, reach}), joined}, {axis});
  }
  return astype(x, c[0].dtype());
}

Tensor grouped_product(const Call& c) {
  const Tensor weights = take(c.flag("transB") ? c[1] : c[1].mT(), c[2]);
  const Tensor y = sum(wide(weights) * wide(expand_dims(c[0], {1, 2})), {3});
  return astype(c.has(3) ? y + take(c[3], c[2]) : y, c[0].dtype());
}

constexpr std::string_view kAxes = "axes keepdims noop_with_empty_axes";

constexpr Operator kOperators[] = {
    {"ArgMax", "axis keepdims select_last_index", position<argmax>},
    {"ArgMin", "axis keepdims select_last_index", position<argmin>},
    {"CumProd", "exclusive reverse", cumulative<cumulative_prod>},
    {"CumSum", "exclusive reverse", cumulative<cumulative_sum>},
    {"Einsum", "equation", einstein_sum},
    {"Gemm", "alpha beta transA transB", gemm},
    {"GroupedMatMul", "transB", grouped_product},
    {"Hardmax", "axis", normalized<hardmax>},
    {"LogCumSumExp", "axis", log_cumulative_sum_exp},
    {"LogSoftmax", "axis", normalized<precise_log_softmax>},
    {"MatMul", "", [](const Call& c) { return matmul(c[0], c[1]); }},
    {"MatMulInteger", "",
     [](const Call& c) { return integer_product(c[0], c.input_or(2, 0), c[1], c.input_or(3, 0)); }},
    {"QLinearMatMul", "", quantized_product},
    {"ReduceL1", kAxes, reduced<l1>},
    {"ReduceL2", kAxes, reduced<l2>},
    {"ReduceLogSum", kAxes, reduced<log_sum>},
    {"ReduceLogSumExp", kAxes, reduced<log_sum_exp>},
    {"ReduceMax", kAxes, reduced<extreme<true>>},
    {"ReduceMean", kAxes, reduced<average>},
    {"ReduceMin", kAxes, reduced<extreme<false>>},
    {"ReduceProd", kAxes, reduced<product>},
    {"ReduceSum", kAxes, reduced<total>},
    {"ReduceSumSquare", kAxes, reduced<sum_of_squares>},
    {"Softmax", "axis", normalized<nn::softmax>},
    {"TopK", "axis k largest sorted", top_k},
};

}  // namespace

Tensor precise_log_softmax(const Tensor& x, AxisOption<-1> options) {
  if (x.size() == 0) return x;
  const SumOptions over{options.axis, true};
  const Tensor shifted = wide(x) - max(x, {options.axis, true});
  const Tensor ties = sum(astype(shifted == 0, shifted.dtype()), over) - 1;
  return astype(shifted - log1p(sum(where(shifted < 0, exp(shifted), expm1(shifted)), over) + ties), x.dtype());
}

Operators reduction_operators() { return kOperators; }

}  // namespace pellucid::onnx
