#include <algorithm>

#include "onnx/operator.h"
#include "ops/indexing.h"
#include "tensor/builder.h"

namespace pellucid::onnx {
namespace {

Tensor reshaped(const Call& c) {
  Shape shape = c.sizes_in(1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    // 0 and -1 have meanings of their own, so a size that is one of them must be a constant.
    if (!shape[axis].is_constant()) {
      ops::require(ir::lt(0, shape[axis].node()), [&] { return to_string(shape[axis]) + " must be positive"; });
    } else if (shape[axis] == 0 && !c.flag("allowzero")) {
      shape[axis] = c[0].shape(axis);
    }
  }
  return reshape(c[0], shape);
}

Tensor flattened(const Call& c) {
  const int rank = c[0].ndim();
  const int axis = c.integer("axis", 1) == rank ? rank : c.axis(1);
  return reshape(c[0], {size_between(c[0], 0, axis), size_between(c[0], axis, rank)});
}

Tensor squeezed(const Call& c) {
  std::vector<int> axes = axes_in(c.list("axes", 1), c[0].ndim());
  for (int axis = 0; !c.has(1) && !c.has_attribute("axes") && axis < c[0].ndim(); ++axis) {
    if (c[0].shape(axis).min() <= 1 && c[0].shape(axis).value() == 1) axes.push_back(axis);
  }
  return squeeze(c[0], axes);
}

Tensor unsqueezed(const Call& c) {
  const Shape axes = c.list("axes", 1);
  return expand_dims(c[0], axes_in(axes, c[0].ndim() + static_cast<int>(axes.size())));
}

Tensor sliced(const Call& c) {
  const std::vector<Slice> slices = slices_of(c);
  return c[0].get({slices.begin(), slices.end()});
}

Tensors parts(const Call& c) {
  const int axis = c.axis(0);
  const Size extent = c[0].shape(axis);
  const std::int64_t count = std::ssize(c.node.outputs);
  const Shape sizes = c.list("split", 1);
  if (!sizes.empty() && std::ssize(sizes) != count) fail<ValueError>("{} sizes for {} parts", sizes.size(), count);
  Tensors results;
  Size start = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const Size end = sizes.empty() ? (start + (extent + (count - 1)) / count).at_most(extent) : start + sizes[i];
    results.push_back(slice_along(c[0], axis, {start, end}));
    start = end;
  }
  if (!sizes.empty() && start != extent) {
    fail<ValueError>("the parts add up to {}, and not to {}", to_string(start), to_string(extent));
  }
  return results;
}

Tensor padded(const Call& c) {
  const int rank = c[0].ndim();
  const Shape pads = c.list("pads", 1);
  const std::vector<int> axes = c.has(3) ? axes_in(c.sizes_in(3), rank) : axes_between(0, rank);
  if (pads.size() != 2 * axes.size()) fail<ValueError>("{} pads do not fit {} axes", pads.size(), axes.size());
  const std::string mode = c.text("mode", "constant");
  const bool has_value = c.has(2) && c[2].size() != 0;
  const Tensor value = has_value ? reshape(c[2], {}) : astype(full({}, c.real("value", 0)), c[0].dtype());
  Tensor x = c[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Size& before = pads[i];
    const Size& after = pads[i + axes.size()];
    if (before == 0 && after == 0) continue;
    const auto cropped = [&](const Tensor& whole) {
      return slice_along(whole, axes[i], {(-before).at_least(0), whole.shape(axes[i]) + after.at_most(0)});
    };
    if (mode == "constant") {
      std::vector<std::pair<Size, Size>> widths(rank, {0, 0});
      widths[axes[i]] = {before.at_least(0), after.at_least(0)};
      x = cropped(pad(x, widths, value));
      continue;
    }
    x = cropped(x);
    const Size extent = x.shape(axes[i]);
    const Tensor position = arange(-before.at_least(0), extent + after.at_least(0));
    const Size last = extent - 1;
    const Tensor source = mode == "edge"   ? clip(position, 0, last)
                          : mode == "wrap" ? position % extent
                                           : last - abs(position % (2 * last).at_least(1) - last);
    x = take(x, source, {axes[i]});
  }
  return x;
}

Tensor center_crop_pad(const Call& c) {
  const int rank = c[0].ndim();
  const Shape sizes = c.sizes_in(1);
  const std::vector<int> axes = c.has_attribute("axes") ? axes_in(c.list("axes", 2), rank) : axes_between(0, rank);
  if (sizes.size() != axes.size()) fail<ValueError>("{} sizes do not fit {} axes", sizes.size(), axes.size());
  std::vector<std::pair<Size, Size>> widths(rank, {0, 0});
  Tensor x = c[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t excess = (x.shape(axes[i]) - sizes[i]).value();
    if (excess > 0) x = slice_along(x, axes[i], {excess / 2, excess / 2 + sizes[i]});
    if (excess < 0) widths[axes[i]] = {-excess / 2, -excess - (-excess / 2)};
  }
  return pad(x, widths, zeros({}, {x.dtype()}));
}

Tensor filled(const Call& c) {
  if (!c.has_attribute("value")) return zeros(c.sizes_in(0));
  const Value* value = c.attribute("value").tensor.get();
  if (value == nullptr || value->tensor.size() != 1) fail<ValueError>("value must be a tensor of one element");
  const DType dtype = value->tensor.dtype();
  if (value->reals) return full(c.sizes_in(0), value->reals->front(), {dtype});
  if (value->sizes) return astype(full(c.sizes_in(0), value->sizes->front().value()), dtype);
  return broadcast_to(reshape(value->tensor, {}), c.sizes_in(0));
}

Tensor range(const Call& c) {
  const DType dtype = c[0].dtype();
  if (!is_float(dtype)) return arange(c.size_in(0), c.size_in(1), c.size_in(2).value(), {dtype});
  const auto real = [&](std::size_t input) {
    if (c[input].size() != 1) fail<ValueError>("input {} is no scalar", input);
    return c.reals_in(input).front();
  };
  return arange_real(real(0), real(1), real(2), {dtype});
}

Tensor one_hot(const Call& c) {
  const Size depth = is_float(c[1].dtype()) ? Size(astype(c[1], DType::Int64).item<std::int64_t>()) : c.size_in(1);
  const int rank = c[0].ndim() + 1;
  const int axis = axis_in(c.integer("axis", -1), rank);
  const Tensor index = expand_dims(astype(c[0], DType::Int64), axis);
  const Tensor position = c.node.opset < 11 ? index : where(index < 0, index + depth, index);
  return where(position == along(arange(depth), axis, rank), c[2][1], c[2][0]);
}

/// The index that GatherElements and ScatterElements mean: each element's own position, but for one axis.
Tensors element_indices(const Call& c) {
  const int rank = c[0].ndim();
  if (c[1].ndim() != rank) fail<ValueError>("the indices have {} axes, and the data {}", c[1].ndim(), rank);
  Tensors indices;
  for (int axis = 0; axis < rank; ++axis) {
    indices.emplace_back(axis == c.axis(0) ? c[1] : along(arange(c[1].shape(axis)), axis, rank));
  }
  return indices;
}

/// The index that GatherND and ScatterND mean.
Tensors tuple_indices(const Call& c) {
  const int rank = c[1].ndim() - 1;
  const std::int64_t batch_axes = c.integer("batch_dims", 0);
  Tensors indices;
  for (int axis = 0; axis < batch_axes; ++axis) indices.emplace_back(along(arange(c[1].shape(axis)), axis, rank));
  if (c[1].shape(-1) == 0) fail<ValueError>("index tuples of no entries are not supported");
  if (c[1].shape(-1).value() > c[0].ndim())
    fail<ValueError>("the index tuples have more entries than the data has axes");
  for (const Tensor& positions : unstack(c[1], {-1})) indices.emplace_back(positions);
  return indices;
}

template <Tensors (*kIndices)(const Call&)>
Tensor gathered(const Call& c) {
  const Tensors indices = kIndices(c);
  return c[0].get({indices.begin(), indices.end()});
}

template <Tensors (*kIndices)(const Call&)>
Tensor scattered(const Call& c) {
  using ir::Op;
  const std::map<std::string, Op> reductions{
      {"none", Op::Store}, {"add", Op::Add}, {"mul", Op::Mul}, {"max", Op::Max}, {"min", Op::Min}};
  const std::string reduction = c.text("reduction", "none");
  const Tensors indices = kIndices(c);
  if (reduction != "mean") return scatter(c[0], indices, c[2], reductions.at(reduction));
  const bool is_real = is_float(c[0].dtype());
  const DType dtype = is_real ? widened(c[0].dtype()) : is_signed(c[0].dtype()) ? DType::Int64 : DType::UInt64;
  const Tensor sums = scatter(astype(c[0], dtype), indices, c[2], Op::Add);
  const Tensor counts = scatter(ones(c[0].shape(), {dtype}), indices, ones(c[2].shape()), Op::Add);
  return astype(is_real ? sums / counts : floor_divide(sums, counts), c[0].dtype());
}

Size block_size(const Call& c) {
  if (c[0].ndim() != 4 || c.integer("blocksize") < 1) fail<ValueError>("needs four axes and a positive blocksize");
  return c.integer("blocksize");
}

Tensor depth_to_space(const Call& c) {
  const Size block = block_size(c);
  const Shape s = c[0].shape();
  const Size depth = s[1] / (block * block);
  const Tensor blocks = c.text("mode") == "CRD"
                            ? permute_dims(reshape(c[0], {s[0], depth, block, block, s[2], s[3]}), {0, 1, 4, 2, 5, 3})
                            : permute_dims(reshape(c[0], {s[0], block, block, depth, s[2], s[3]}), {0, 3, 4, 1, 5, 2});
  return reshape(blocks, {s[0], depth, s[2] * block, s[3] * block});
}

Tensor space_to_depth(const Call& c) {
  const Size block = block_size(c);
  const Shape s = c[0].shape();
  const Tensor blocks = reshape(c[0], {s[0], s[1], s[2] / block, block, s[3] / block, block});
  const auto order = c.text("mode") == "CRD" ? std::vector{0, 1, 3, 5, 2, 4} : std::vector{0, 3, 5, 1, 2, 4};
  return reshape(permute_dims(blocks, order), {s[0], s[1] * block * block, s[2] / block, s[3] / block});
}

Tensor triangle(const Call& c) {
  const Size k = c.has(1) ? c.size_in(1) : 0;
  return c.flag("upper", true) ? triu(c[0], k) : tril(c[0], k);
}

Tensor identity_like(const Call& c) {
  return eye(c[0].shape(0), c[0].shape(1), c.integer("k", 0), {c.dtype("dtype", c[0].dtype())});
}

/// The reader gives it the positions at which its condition holds.
Tensor compressed(const Call& c) {
  const Tensor kept = c[1][0];
  return c.has_attribute("axis") ? take(c[0], kept, {c.axis()}) : take(reshape(c[0], {c[0].size()}), kept);
}

/// The host joins the axes' positions, since a kernel for that would be compiled for each count.
Tensor nonzero_positions(const Call& c) {
  const Tensors axes = nonzero(c[0].ndim() > 0 ? c[0] : reshape(c[0], {1}));
  Integers all;
  for (int axis = 0; axis < c[0].ndim(); ++axis) {
    std::ranges::copy(axes[axis].to_vector<std::int64_t>(), std::back_inserter(all));
  }
  return asarray(all, {c[0].ndim(), axes.front().size()}, {.device = c[0].device()});
}

Tensor reversed_sequences(const Call& c) {
  const int rank = c[0].ndim();
  const int time = axis_in(c.integer("time_axis", 0), rank);
  const Tensor step = along(arange(c[0].shape(time)), time, rank);
  const Tensor length = along(c[1], axis_in(c.integer("batch_axis", 1), rank), rank);
  return take_along_axis(c[0], broadcast_to(where(step < length, length - 1 - step, step), c[0].shape()), {time});
}

Tensor cache_update(const Call& c) {
  const int rank = c[0].ndim();
  const int axis = c.axis(-2);
  const Size room = c[0].shape(axis);
  const Size length = c[1].shape(axis);
  const Tensor offset = along(arange(room), axis, rank) - (c.has(2) ? along(c[2], 0, rank) : Tensor(0));
  const Tensor source = broadcast_to(c.text("mode") == "circular" ? offset % room : offset, c[0].shape());
  return where((source >= 0) & (source < length), take_along_axis(c[1], clip(source, 0, length - 1), {axis}), c[0]);
}

/// For each slice along the axis, how many different slices come before it in lexical order.
Tensor ranks_of_slices(const Tensor& x, int axis) {
  const Integers elements =
      unique_all(reshape(moveaxis(x, axis, 0), {x.size()})).inverse_indices.to_vector<std::int64_t>();
  const std::int64_t count = x.shape(axis).value();
  const std::int64_t length = count == 0 ? 0 : std::ssize(elements) / count;
  const auto slice = [&](std::int64_t i) {
    return Integers(elements.begin() + i * length, elements.begin() + (i + 1) * length);
  };
  std::map<Integers, std::int64_t> different;
  for (std::int64_t i = 0; i < count; ++i) different.emplace(slice(i), 0);
  for (std::int64_t rank = 0; auto& entry : different) entry.second = rank++;
  Integers ranks;
  for (std::int64_t i = 0; i < count; ++i) ranks.push_back(different.at(slice(i)));
  return asarray(ranks, {count}, {.device = x.device()});
}

Tensors unique(const Call& c) {
  const bool by_slices = c.has_attribute("axis");
  const Tensor x = by_slices ? c[0] : reshape(c[0], {c[0].size()});
  const int axis = by_slices ? c.axis() : 0;
  const Unique all = unique_all(by_slices ? ranks_of_slices(x, axis) : x);
  if (c.flag("sorted", true)) return {take(x, all.indices, {axis}), all.indices, all.inverse_indices, all.counts};
  const Tensor order = argsort(all.indices);
  const Tensor first = all.indices[order];
  return {take(x, first, {axis}), first, argsort(order)[all.inverse_indices], all.counts[order]};
}

constexpr Operator kOperators[] = {
    {"CenterCropPad", "axes", center_crop_pad},
    {"Compress", "axis", compressed},
    {"Concat", "axis", [](const Call& c) { return concat(c.tensors(), {c.axis()}); }},
    {"ConstantOfShape", "value", filled},
    {"DepthToSpace", "blocksize mode=DCR|CRD", depth_to_space},
    {"Expand", "", [](const Call& c) { return broadcast_to(c[0], broadcast_shapes({c[0].shape(), c.sizes_in(1)})); }},
    {"EyeLike", "dtype=type k", identity_like},
    {"Flatten", "axis", flattened},
    {"Gather", "axis", [](const Call& c) { return take(c[0], c[1], {c.axis(0)}); }},
    {"GatherElements", "axis", gathered<element_indices>},
    {"GatherND", "batch_dims", gathered<tuple_indices>},
    {"NonZero", "", nonzero_positions},
    {"OneHot", "axis", one_hot},
    // Optional types are refused, so these see a tensor or nothing.
    {"OptionalGetElement", "", [](const Call& c) { return c[0]; }},
    {"OptionalHasElement", "", [](const Call& c) { return full({}, c.has(0)); }},
    {"Pad", "mode=constant|edge|reflect|wrap pads value", padded},
    {"Range", "stash_type=1", range},
    {"Reshape", "allowzero", reshaped},
    {"ReverseSequence", "batch_axis time_axis", reversed_sequences},
    {"Scatter", "axis", scattered<element_indices>},
    {"ScatterElements", "axis reduction=add|max|mean|min|mul|none", scattered<element_indices>},
    {"ScatterND", "reduction=add|max|mean|min|mul|none", scattered<tuple_indices>},
    {"Shape", "end start", [](const Call& c) { return vector_of(extents_of(c)); }},
    {"Size", "", [](const Call& c) { return full({}, c[0].size(), {DType::Int64}); }},
    {"Slice", "axes ends starts", sliced},
    {"SpaceToDepth", "blocksize mode=DCR|CRD", space_to_depth},
    {"Split", "axis num_outputs split", parts},
    {"Squeeze", "axes", squeezed},
    {"TensorScatter", "axis mode=circular|linear", cache_update},
    {"Tile", "", [](const Call& c) { return tile(c[0], c.sizes_in(1)); }},
    {"Transpose", "perm", [](const Call& c) { return permute_dims(c[0], permutation_of(c)); }},
    {"Trilu", "upper", triangle},
    {"Unique", "axis sorted", unique},
    {"Unsqueeze", "axes", unsqueezed},
};

}  // namespace

Tensor scatter(const Tensor& x, const Tensors& indices, const Tensor& values, ir::Op op) {
  if (x.dtype() == DType::Bool) op = op == ir::Op::Add ? ir::Op::Max : op == ir::Op::Mul ? ir::Op::Min : op;
  Builder builder("scatter");
  std::vector<ops::IndexItem> items;
  for (const Tensor& positions : indices) items.push_back({ops::IndexItem::Kind::Array, builder.node(positions)});
  return builder.tensor(ops::set_item(builder.node(x), items, builder.node(astype(values, x.dtype())), op));
}

Tensor vector_of(const Shape& sizes) {
  Tensor vector = zeros({sizes.size()}, {DType::Int64});
  for (std::size_t i = 0; i < sizes.size(); ++i) vector = where(arange(sizes.size()) == i, sizes[i], vector);
  return vector;
}

Shape extents_of(const Call& call) {
  const Shape shape = call[0].shape();
  const std::int64_t rank = std::ssize(shape);
  const auto position = [&](std::int64_t given) { return std::clamp(given, -rank, rank) + (given < 0 ? rank : 0); };
  const std::int64_t start = position(call.integer("start", 0));
  return {shape.begin() + start, shape.begin() + std::max(start, position(call.integer("end", rank)))};
}

std::vector<Slice> slices_of(const Call& call) {
  const Shape starts = call.list("starts", 1);
  const Shape ends = call.list("ends", 2);
  std::vector<int> axes = axes_in(call.list("axes", 3), call[0].ndim());
  if (axes.empty()) axes = axes_between(0, static_cast<int>(starts.size()));
  const Integers steps = call.has(4) ? call.integers_in(4) : Integers(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail<ValueError>("starts, ends, axes and steps differ in length");
  }
  std::vector<Slice> slices(call[0].ndim());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Size extent = call[0].shape(axes[i]);
    // Python takes nothing when it steps backwards from before the first element, and the standard takes that one.
    const bool may_precede = steps[i] < 0 && starts[i].min() < -extent.min();
    slices[axes[i]] = {may_precede ? Size(std::max(starts[i].value(), -extent.value())) : starts[i], ends[i], steps[i]};
  }
  return slices;
}

std::vector<int> permutation_of(const Call& call) {
  if (call.has_attribute("perm")) return axes_in(call.list("perm", 1), call[0].ndim());
  const std::vector<int> axes = axes_between(0, call[0].ndim());
  return {axes.rbegin(), axes.rend()};
}

Operators movement_operators() { return kOperators; }

}  // namespace pellucid::onnx
