#include "pellucid/tensor/reduction.h"

#include "base/fail.h"
#include "ops/contraction.h"
#include "ops/reduce.h"
#include "pellucid/tensor/elementwise.h"
#include "pellucid/tensor/manipulation.h"
#include "tensor/builder.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Op;

ops::Over over(const auto& options) { return {options.axis.list(), options.keepdims}; }

Tensor accumulate(std::string_view name, Op op, const Tensor& x, const SumOptions& options) {
  if (options.dtype) check_dtype(name, *options.dtype);
  return map_node(name, x,
                  [&](const Node& node) { return ops::accumulate(name, op, node, over(options), options.dtype); });
}

Tensor cumulative(std::string_view name, Op op, const Tensor& x, const CumulativeOptions& options) {
  if (options.dtype) check_dtype(name, *options.dtype);
  return map_node(name, x, [&](const Node& node) {
    return ops::cumulative(name, op, node, options.axis, options.dtype, options.include_initial);
  });
}

Tensor arg_extreme(std::string_view name, Op op, const Tensor& x, const ArgOptions& options) {
  return map_node(name, x,
                  [&](const Node& node) { return ops::arg_extreme(name, op, node, options.axis, options.keepdims); });
}

template <class Build>
Tensor product(std::string_view name, const Tensor& a, const Tensor& b, const Build& build) {
  Builder builder(name);
  const Node left = autocast_operand(builder.node(a));
  return builder.tensor(build(left, autocast_operand(builder.node(b))));
}

}  // namespace

Tensor sum(const Tensor& x, const SumOptions& options) { return accumulate("sum", Op::Add, x, options); }

Tensor prod(const Tensor& x, const SumOptions& options) { return accumulate("prod", Op::Mul, x, options); }

Tensor max(const Tensor& x, const ReduceOptions& options) {
  return map_node("max", x, [&](const Node& node) { return ops::extreme("max", Op::Max, node, over(options)); });
}

Tensor min(const Tensor& x, const ReduceOptions& options) {
  return map_node("min", x, [&](const Node& node) { return ops::extreme("min", Op::Min, node, over(options)); });
}

Tensor mean(const Tensor& x, const ReduceOptions& options) {
  return map_node("mean", x, [&](const Node& node) { return ops::mean(node, over(options)); });
}

Tensor var(const Tensor& x, const VarianceOptions& options) {
  return map_node("var", x, [&](const Node& node) { return ops::variance(node, over(options), options.correction); });
}

Tensor stddev(const Tensor& x, const VarianceOptions& options) {
  return map_node("std", x, [&](const Node& node) { return ops::deviation(node, over(options), options.correction); });
}

Tensor all(const Tensor& x, const ReduceOptions& options) {
  return map_node("all", x, [&](const Node& node) { return ops::quantify("all", Op::Min, node, over(options)); });
}

Tensor any(const Tensor& x, const ReduceOptions& options) {
  return map_node("any", x, [&](const Node& node) { return ops::quantify("any", Op::Max, node, over(options)); });
}

Tensor count_nonzero(const Tensor& x, const ReduceOptions& options) {
  return accumulate("count_nonzero", Op::Add, astype(x, DType::Bool), {options.axis, options.keepdims});
}

Tensor logsumexp(const Tensor& x, const ReduceOptions& options) {
  return map_node("logsumexp", x, [&](const Node& node) { return ops::logsumexp(node, over(options)); });
}

Tensor argmax(const Tensor& x, const ArgOptions& options) { return arg_extreme("argmax", Op::Max, x, options); }

Tensor argmin(const Tensor& x, const ArgOptions& options) { return arg_extreme("argmin", Op::Min, x, options); }

Tensor cumulative_sum(const Tensor& x, const CumulativeOptions& options) {
  return cumulative("cumulative_sum", Op::Add, x, options);
}

Tensor cumulative_prod(const Tensor& x, const CumulativeOptions& options) {
  return cumulative("cumulative_prod", Op::Mul, x, options);
}

Tensor diff(const Tensor& x, const DiffOptions& options) {
  if (options.n < 0) fail<ValueError>("diff: the order {} is negative", options.n);
  const int axis = ops::normal_axis("diff", options.axis, x.ndim());
  Shape edge = x.shape();
  edge[axis] = 1;
  Tensors parts;
  for (const Tensor* part : {&options.prepend, &x, &options.append}) {
    if (part->defined())
      parts.push_back(part->ndim() == 0 ? broadcast_to(astype(*part, result_type({x, *part})), edge) : *part);
  }
  Tensor result = concat(parts, {.axis = axis});
  std::vector<Index> later(axis, Slice{});
  std::vector<Index> earlier = later;
  later.emplace_back(Slice{.start = 1});
  earlier.emplace_back(Slice{.stop = -1});
  for (int order = 0; order < options.n && result.shape(axis) != 0; ++order) {
    result = (result.dtype() == DType::Bool ? not_equal : subtract)(result.get(later), result.get(earlier));
  }
  return result;
}

Tensor matmul(const Tensor& a, const Tensor& b) { return product("matmul", a, b, ops::matmul); }

Tensor vecdot(const Tensor& a, const Tensor& b, AxisOption<-1> options) {
  return product("vecdot", a, b,
                 [&](const Node& left, const Node& right) { return ops::vecdot(left, right, options.axis); });
}

Tensor tensordot(const Tensor& a, const Tensor& b, int axes) {
  if (axes < 0 || axes > std::min(a.ndim(), b.ndim())) {
    fail<ValueError>("tensordot: cannot contract {} axes of {} and {}", axes, to_string(a.shape()),
                     to_string(b.shape()));
  }
  std::vector<int> last;
  std::vector<int> first;
  for (int axis = 0; axis < axes; ++axis) {
    last.push_back(axis - axes);
    first.push_back(axis);
  }
  return tensordot(a, b, last, first);
}

Tensor tensordot(const Tensor& a, const Tensor& b, const std::vector<int>& a_axes, const std::vector<int>& b_axes) {
  return product("tensordot", a, b,
                 [&](const Node& left, const Node& right) { return ops::tensordot(left, right, a_axes, b_axes); });
}

Tensor einsum(std::string_view equation, const Tensors& operands) {
  Builder builder("einsum");
  ir::Nodes nodes = builder.promoted(operands);
  for (Node& node : nodes) node = nodes.size() > 1 ? autocast_operand(node) : node;
  return builder.tensor(ops::einsum(equation, nodes));
}

}  // namespace pellucid
