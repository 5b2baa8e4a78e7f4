#include "pellucid/tensor/manipulation.h"

#include "base/fail.h"
#include "ops/movement.h"
#include "pellucid/tensor/creation.h"
#include "tensor/builder.h"

namespace pellucid {

using ir::Node;
using ir::Nodes;

Tensor reshape(const Tensor& x, const Shape& shape) {
  return map_node("reshape", x, [&](const Node& node) { return ops::checked_reshape(node, nodes_of(shape)); });
}

Tensor permute_dims(const Tensor& x, const std::vector<int>& axes) {
  return map_node("permute_dims", x, [&](const Node& node) { return ops::permute_dims(node, axes); });
}

Tensor matrix_transpose(const Tensor& x) {
  return map_node("matrix_transpose", x, [](const Node& node) {
    if (node.rank() < 2) fail<ValueError>("matrix_transpose: {} has no rows and columns", ops::describe(node.shape()));
    return ops::swap_axes("matrix_transpose", node, -1, -2);
  });
}

Tensor swapaxes(const Tensor& x, int first, int second) {
  return map_node("swapaxes", x, [&](const Node& node) { return ops::swap_axes("swapaxes", node, first, second); });
}

Tensor moveaxis(const Tensor& x, const Axes& source, const Axes& destination) {
  return map_node("moveaxis", x,
                  [&](const Node& node) { return ops::move_axes(node, source.list(), destination.list()); });
}

Tensor expand_dims(const Tensor& x, const Axes& axis) {
  return map_node("expand_dims", x,
                  [&](const Node& node) { return ops::expand_dims(node, axis.list().value_or(std::vector{0})); });
}

Tensor squeeze(const Tensor& x, const Axes& axis) {
  return map_node("squeeze", x, [&](const Node& node) { return ops::squeeze(node, axis.list()); });
}

Tensor flip(const Tensor& x, const Axes& axis) {
  return map_node("flip", x, [&](const Node& node) { return ops::flip(node, axis.list()); });
}

Tensor roll(const Tensor& x, const std::vector<std::int64_t>& shift, const Axes& axis) {
  return map_node("roll", x, [&](const Node& node) { return ops::roll(node, shift, axis.list()); });
}

Shape broadcast_shapes(const std::vector<Shape>& shapes) {
  std::vector<Nodes> all;
  for (const Shape& shape : shapes) ops::check_shape("broadcast_shapes", all.emplace_back(nodes_of(shape)));
  return shape_of(ops::broadcast_shapes("broadcast", all));
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  return map_node("broadcast_to", x,
                  [&](const Node& node) { return ops::broadcast_to("broadcast_to", node, nodes_of(shape)); });
}

Tensors broadcast_arrays(const Tensors& tensors) {
  std::vector<Shape> shapes;
  for (const Tensor& tensor : tensors) shapes.push_back(tensor.shape());
  const Shape shape = broadcast_shapes(shapes);
  Tensors results;
  for (const Tensor& tensor : tensors) results.push_back(broadcast_to(tensor, shape));
  return results;
}

Tensor tile(const Tensor& x, const Shape& repetitions) {
  return map_node("tile", x, [&](const Node& node) { return ops::tile(node, nodes_of(repetitions)); });
}

Tensor repeat(const Tensor& x, const Tensor& repeats, std::optional<int> axis) {
  const Tensor source = axis ? x : reshape(x, {x.size()});
  const int along = axis.value_or(0);
  if (!is_integer(repeats.dtype())) fail<TypeError>("repeat: counts are integers, not {}", name_of(repeats.dtype()));
  const Node given = repeats.node();
  const bool is_size = given.rank() == 0 && given.is(ir::Op::Cast) && given[0].dtype() == DType::Index;
  if (is_size || repeats.size() == 1) {
    const Node count = is_size ? given[0] : ir::index(repeats.item<std::int64_t>());
    return map_node("repeat", source, [&](const Node& node) { return ops::repeat(node, count, along); });
  }
  if (repeats.shape() != Shape{source.shape(along)}) {
    fail<ValueError>("repeat: the counts {} do not fit axis {} of {}", to_string(repeats.shape()), along,
                     to_string(source.shape()));
  }
  std::vector<std::int64_t> positions;
  std::int64_t position = 0;
  for (const std::int64_t count : repeats.to_vector<std::int64_t>()) {
    if (count < 0) fail<ValueError>("repeat: the count {} is negative", count);
    positions.insert(positions.end(), count, position++);
  }
  return take(source, asarray(positions, {positions.size()}, {.device = x.device()}), {.axis = along});
}

Tensor concat(const Tensors& tensors, AxisOption<0> options) {
  Builder builder("concat");
  return builder.tensor(ops::concat("concat", builder.promoted(tensors), options.axis));
}

Tensor stack(const Tensors& tensors, AxisOption<0> options) {
  Builder builder("stack");
  return builder.tensor(ops::stack(builder.promoted(tensors), options.axis));
}

Tensors unstack(const Tensor& x, AxisOption<0> options) {
  const std::int64_t count = x.shape()[ops::normal_axis("unstack", options.axis, x.ndim())].value();
  Tensors parts = count > 0 ? split(x, static_cast<int>(count), options) : Tensors();
  for (Tensor& part : parts) part = squeeze(part, options.axis);
  return parts;
}

Tensors split(const Tensor& x, int parts, AxisOption<0> options) {
  Builder builder("split");
  const Node whole = builder.node(x);
  const int axis = ops::normal_axis("split", options.axis, whole.rank());
  const Node& extent = whole.shape()[axis];
  ops::require(parts > 0 ? ir::eq(extent % parts, 0) : ir::boolean(false), [&] {
    return fmt::format("split: axis {} of {} has no {} equal parts", axis, ops::describe(whole.shape()), parts);
  });
  Tensors results;
  for (int i = 0; i < parts; ++i)
    results.push_back(builder.tensor(ops::slice_axis(whole, axis, extent / parts * i, extent / parts)));
  return results;
}

Tensor pad(const Tensor& x, const std::vector<std::pair<Size, Size>>& widths, const Tensor& value) {
  Builder builder("pad");
  const Node inner = builder.node(x);
  std::vector<std::pair<Node, Node>> borders;
  for (const auto& [before, after] : widths) borders.emplace_back(before.node(), after.node());
  return builder.tensor(ops::pad(inner, borders, ops::convert("pad", builder.value(value), inner.dtype())));
}

Tensor take(const Tensor& x, const Tensor& indices, AxisOption<0> options) {
  Builder builder("take");
  const Node source = builder.node(x);
  return builder.tensor(ops::take("take", source, builder.node(indices), options.axis));
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, AxisOption<-1> options) {
  Builder builder("take_along_axis");
  const Node source = builder.node(x);
  return builder.tensor(ops::take_along_axis(source, builder.node(indices), options.axis));
}

}  // namespace pellucid
