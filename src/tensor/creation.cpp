#include "pellucid/tensor/creation.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "pellucid/device/group.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/tensor/distributed.h"
#include "pellucid/tensor/elementwise.h"
#include "pellucid/tensor/graph.h"
#include "tensor/builder.h"
#include "tensor/capture.h"
#include "tensor/evaluate.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;

DType dtype_of(std::string_view op, const TensorOptions& options, DType otherwise) {
  check_dtype(op, options.dtype.value_or(otherwise));
  return options.dtype.value_or(otherwise);
}

std::int64_t count_of(std::string_view op, const Shape& shape) {
  const Nodes extents = nodes_of(shape);
  ops::check_shape(op, extents);
  return Size(ir::product(extents)).value();
}

std::int64_t count_of_data(std::string_view op, const void* data, DType dtype, const Shape& shape) {
  check_dtype(op, dtype);
  const std::int64_t count = count_of(op, shape);
  if (data == nullptr && count > 0) fail<ValueError>("{}: the data of shape {} is null", op, to_string(shape));
  return count;
}

Tensor converted(const BufferPtr& buffer, const Shape& shape, const TensorOptions& options) {
  const Tensor tensor = Cell::tensor(contents_of(buffer, nodes_of(shape)));
  return astype(tensor, options.dtype.value_or(buffer->dtype()));
}

bool is_seen_outside(const Contents& contents) { return contents.shared && !is_writable(contents.node); }

Contents with_own_buffer(const Contents& contents) {
  return contents_of(copy_of(*buffer_of(contents.node), *contents.device), contents.node.shape());
}

TensorOptions options_like(const Tensor& x, const TensorOptions& options) {
  const Device* own = Cell::of(x).read().device;
  return {options.dtype.value_or(x.dtype()), options.device.empty() && own != nullptr ? own->name() : options.device};
}

/// The column minus the row of each element.
Node diagonal_of(const Nodes& shape) {
  const int last = static_cast<int>(shape.size()) - 1;
  return ops::iota(shape, last) - ops::iota(shape, last - 1);
}

Tensor triangle(std::string_view op, const Tensor& x, const std::function<Node(const Node& diagonal)>& keep) {
  return map_node(op, x, [&](const Node& node) {
    if (node.rank() < 2) fail<ValueError>("{}: {} has no rows and columns", op, ops::describe(node.shape()));
    return ir::where(keep(diagonal_of(node.shape())), node, ops::like(node, 0));
  });
}

/// start + i * step for each of `count` positions, in float64 so that each is rounded once.
Node progression(std::string_view op, double start, double step, std::int64_t count) {
  const Nodes shape{ir::index(count)};
  ops::check_shape(op, shape);
  return ir::cast(ops::iota(shape, 0), DType::Float64) * step + start;
}

/// The view of a flat buffer with those strides. It is a permutation if they are dense in some order.
Node strided(const Node& flat, const Nodes& shape, const Ints& strides, std::int64_t first) {
  Ints order = ops::normal_axes("from_buffer", {}, static_cast<int>(shape.size()));
  std::ranges::sort(order, std::greater(), [&](std::int64_t axis) { return strides[axis]; });
  Nodes stored;
  std::int64_t count = 1;
  bool dense = true;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    dense = dense && (ops::is_one(shape[*axis]) || strides[*axis] == count);
    count *= shape[*axis].number();
    stored.insert(stored.begin(), shape[*axis]);
  }
  if (dense) {
    return ops::permute(ops::reshape(ops::slice_axis(flat, 0, ir::index(first), ir::index(count)), stored),
                        ops::inverse(order));
  }
  Node position = ir::index(first);
  for (int axis = 0; axis < std::ssize(shape); ++axis) position = ops::iota(shape, axis) * strides[axis] + position;
  return ops::take("from_buffer", flat, ir::cast(position, DType::Int64), 0);
}

}  // namespace

void check_element_count(const Shape& shape, std::size_t count) {
  if (std::cmp_not_equal(count_of("asarray", shape), count)) {
    fail<ValueError>("asarray: {} elements do not fill the shape {}", count, to_string(shape));
  }
}

Tensor asarray(const void* data, DType dtype, const Shape& shape, const TensorOptions& options) {
  const BufferPtr buffer =
      device_named(options.device).create_buffer(count_of_data("asarray", data, dtype, shape), dtype);
  buffer->copy_in(data, buffer->bytes());
  return converted(buffer, shape, options);
}

Tensor borrow(const void* data, DType dtype, const Shape& shape, std::shared_ptr<const void> owner,
              const TensorOptions& options) {
  const std::int64_t count = count_of_data("borrow", data, dtype, shape);
  return converted(device_named(options.device).borrow_host(data, count, dtype, std::move(owner)), shape, options);
}

Tensor asarray(const Tensor& x, const TensorOptions& options) {
  if (x.is_number()) return full({}, x, options);
  Tensor moved = options.device.empty() ? x : x.to(options.device);
  if (const Contents contents = Cell::of(moved).read(); is_seen_outside(contents))
    moved = Cell::tensor(with_own_buffer(contents));
  return astype(moved, options.dtype.value_or(x.dtype()));
}

Tensor from_buffer(const BufferPtr& buffer, const Shape& shape, const std::vector<std::int64_t>& strides,
                   std::int64_t first) {
  const std::int64_t count = count_of("from_buffer", shape);
  if (!strides.empty() && strides.size() != shape.size()) {
    fail<ValueError>("from_buffer: {} strides are given for the shape {}", strides.size(), to_string(shape));
  }
  Ints steps(shape.size());
  bool row_major = first == 0 && count == buffer->size();
  ir::Bounds reach{first, first};
  for (std::int64_t axis = std::ssize(shape) - 1, dense = 1; axis >= 0; dense *= shape[axis--].value()) {
    steps[axis] = strides.empty() ? dense : strides[axis];
    row_major = row_major && (steps[axis] == dense || shape[axis] == 1);
    (steps[axis] < 0 ? reach.min : reach.max) += (shape[axis].value() - 1) * steps[axis];
  }
  if (count == 0) return zeros(shape, {buffer->dtype(), buffer->device().name()});
  if (!reach.within({0, buffer->size() - 1})) {
    fail<ValueError>("from_buffer: the shape {} reaches outside {} elements", to_string(shape), buffer->size());
  }
  Contents contents = contents_of(buffer, row_major ? nodes_of(shape) : Nodes{ir::index(buffer->size())});
  contents.shared = row_major;
  if (!row_major) contents.node = strided(contents.node, nodes_of(shape), steps, first);
  return Cell::tensor(std::move(contents));
}

BufferPtr share_buffer(const Tensor& x) {
  if (!is_eager() || x.is_number()) return copy_of(*materialize("sharing memory", x), device(x.device()));
  Cell& cell = Cell::of(x);
  evaluate({&cell});
  Contents contents = cell.load();
  if (contents.pending()) return materialize("sharing memory", x);
  if (!is_seen_outside(contents)) {
    const bool own = contents.node.use_count() == 2 && is_writable(contents.node);
    if (!own) {
      note_copy("sharing memory", contents.node);
      contents = with_own_buffer(contents);
    }
    contents.shared = true;
    cell.store(contents);
  }
  buffer_of(contents.node)->note_write();
  return buffer_of(contents.node);
}

Tensor full(const Shape& shape, const Tensor& value, const TensorOptions& options) {
  Builder builder("full", options.device);
  const ops::Value fill = builder.value(value);
  const Node element = ops::convert("full", fill, dtype_of("full", options, ops::own_type(fill)));
  return builder.tensor(ops::broadcast_to("full", element, nodes_of(shape)));
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1.0, options); }
Tensor empty(const Shape& shape, const TensorOptions& options) { return zeros(shape, options); }

Tensor full_like(const Tensor& x, const Tensor& value, const TensorOptions& options) {
  const Tensor filled = full(x.shape(), value, options_like(x, options));
  const Device* own = Cell::of(x).read().device;
  const bool shared_out = own != nullptr && is_group(*own) && filled.device() == own->name();
  return shared_out ? distributed::place_like(filled, x) : filled;
}
Tensor zeros_like(const Tensor& x, const TensorOptions& options) { return full_like(x, 0.0, options); }
Tensor ones_like(const Tensor& x, const TensorOptions& options) { return full_like(x, 1.0, options); }
Tensor empty_like(const Tensor& x, const TensorOptions& options) { return zeros_like(x, options); }

Tensor arange(const Size& stop, const TensorOptions& options) { return arange(0, stop, 1, options); }

Tensor arange(const Size& start, const Size& stop, std::int64_t step, const TensorOptions& options) {
  if (step == 0) fail<ValueError>("arange: the step cannot be 0");
  const Size distance = step > 0 ? stop - start : start - stop;
  const Nodes shape{((distance.at_least(0) + (std::abs(step) - 1)) / std::abs(step)).node()};
  ops::check_shape("arange", shape);
  Node values = ops::iota(shape, 0);
  if (step != 1) values = values * step;
  if (start != 0) values = values + start.node();
  return Builder("arange", options.device).tensor(ir::cast(values, dtype_of("arange", options, DType::Int64)));
}

Tensor arange_real(double start, double stop, double step, const TensorOptions& options) {
  const double count = std::ceil((stop - start) / step);
  if (step == 0 || !(count < 0x1p62)) fail<ValueError>("arange: cannot step from {} to {} by {}", start, stop, step);
  const Node values = progression("arange", start, step, static_cast<std::int64_t>(std::max(count, 0.0)));
  return Builder("arange", options.device).tensor(ir::cast(values, dtype_of("arange", options, DType::Float32)));
}

Tensor linspace(double start, double stop, std::int64_t count, bool endpoint, const TensorOptions& options) {
  const std::int64_t steps = std::max<std::int64_t>(endpoint ? count - 1 : count, 1);
  Node values = progression("linspace", start, (stop - start) / static_cast<double>(steps), count);
  values = ir::where(ir::eq(ops::iota(values.shape(), 0), steps), ops::like(values, stop), values);
  const DType dtype = dtype_of("linspace", options, DType::Float32);
  return Builder("linspace", options.device).tensor(ir::cast(is_float(dtype) ? values : ops::floor(values), dtype));
}

Tensor eye(const Size& rows, const std::optional<Size>& columns, const Size& k, const TensorOptions& options) {
  const Nodes shape{rows.node(), columns.value_or(rows).node()};
  ops::check_shape("eye", shape);
  const Node on = ir::eq(diagonal_of(shape), k.node());
  return Builder("eye", options.device).tensor(ir::cast(on, dtype_of("eye", options, DType::Float32)));
}

Tensor tril(const Tensor& x, const Size& k) {
  return triangle("tril", x, [&](const Node& diagonal) { return ir::le(diagonal, k.node()); });
}

Tensor triu(const Tensor& x, const Size& k) {
  return triangle("triu", x, [&](const Node& diagonal) { return ir::le(k.node(), diagonal); });
}

Tensors meshgrid(const Tensors& vectors, GridIndexing indexing) {
  const auto axis_of = [&](int i) {
    return indexing == GridIndexing::Cartesian && vectors.size() > 1 && i < 2 ? 1 - i : i;
  };
  Nodes shape(vectors.size());
  for (int i = 0; i < std::ssize(vectors); ++i) shape[axis_of(i)] = vectors[i].size().node();
  Tensors grids;
  for (int i = 0; i < std::ssize(vectors); ++i) {
    const Nodes line = ops::with_extent(Nodes(shape.size(), ir::index(1)), axis_of(i), shape[axis_of(i)]);
    grids.push_back(map_node("meshgrid", vectors[i], [&](const Node& x) {
      return ops::broadcast_to("meshgrid", ops::reshape(x, line), shape);
    }));
  }
  return grids;
}

}  // namespace pellucid
