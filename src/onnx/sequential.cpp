#include <algorithm>
#include <array>
#include <cmath>

#include "onnx/operator.h"
#include "pellucid/tensor/graph.h"
#include "pellucid/tensor/jit.h"
#include "tensor/evaluate.h"

/// Operators that branch or repeat: control flow, linear attention, elimination and greedy selection.
namespace pellucid::onnx {
namespace {

/// A capture holds a copy of the body for each step, so a longer loop runs without jit.
constexpr std::int64_t kMostUnrolled = 64;

/// Outside a capture, each step is computed by itself, so that all steps share their kernels.
void end_step(std::int64_t step, std::span<const Tensor* const> results) {
  if (!is_capturing()) return eval(results);
  if (step >= kMostUnrolled) fail<ValueError>("jit does not unroll a loop of more than {} steps", kMostUnrolled);
}

void end_step(std::int64_t step, const Values& results) {
  std::vector<const Tensor*> tensors;
  for (const Value& result : results) {
    if (!result.sizes) tensors.push_back(&result.tensor);
  }
  end_step(step, tensors);
}

bool is_true(const Value& condition) {
  const Shape elements = sizes_of(condition);
  if (elements.size() != 1) fail<ValueError>("a condition has {} elements, and needs one", elements.size());
  return elements.front().value() != 0;
}

/// Outside jit and grad, rows are moved by copies, since a kernel for that would be compiled for each number of them.
BufferPtr row_in(const BufferPtr& rows, std::int64_t row, std::int64_t size) {
  return create_view(rows, row * size * size_of(rows->dtype()), size, rows->dtype());
}

Value row_of(const Tensor& x, std::vector<Dim> axes, std::int64_t row) {
  if (!is_eager()) return {x[row]};
  Shape shape = x.shape();
  shape.erase(shape.begin());
  const std::int64_t size = size_between(x, 1, x.ndim()).value();
  const BufferPtr copy = device(x.device()).create_buffer(size, x.dtype());
  copy->copy_from(*row_in(materialize("Scan", x), row, size));
  return {.tensor = from_buffer(copy, shape), .axes = std::move(axes)};
}

Tensor joined_rows(const Values& rows) {
  Tensors tensors;
  for (const Value& row : rows) tensors.push_back(row.tensor);
  const Tensor& first = tensors.front();
  const auto differs = [&](const Tensor& x) { return x.shape() != first.shape() || x.dtype() != first.dtype(); };
  if (!is_eager() || std::ranges::any_of(tensors, differs)) return stack(tensors);
  const std::int64_t size = first.size().value();
  const BufferPtr all = device(first.device()).create_buffer(size * std::ssize(rows), first.dtype());
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) row_in(all, i, size)->copy_from(*materialize("Loop", tensors[i]));
  Shape shape = first.shape();
  shape.insert(shape.begin(), rows.size());
  return from_buffer(all, shape);
}

/// The results of all steps along a new axis, which stands for `count`. Without a step, only the body's declaration
/// tells their type.
Value stacked(const Values& steps, const Dim& count, const ValueInfo& declared, std::int64_t given_axis) {
  if (!steps.empty()) {
    const int rank = steps.front().tensor.ndim();
    const int axis = axis_in(given_axis, rank + 1);
    std::vector<Dim> axes = steps.back().axes;
    axes.resize(rank);
    axes.insert(axes.begin() + axis, count);
    return {.tensor = moveaxis(joined_rows(steps), 0, axis), .axes = axes};
  }
  if (!declared.dtype) fail<ValueError>("a loop of no steps is not supported without a type for {}", declared.name);
  Shape shape;
  for (const ValueInfo::Extent& extent : declared.shape.value_or(std::vector<ValueInfo::Extent>())) {
    shape.emplace_back(std::holds_alternative<std::int64_t>(extent) ? std::get<std::int64_t>(extent) : 0);
  }
  shape.insert(shape.begin() + axis_in(given_axis, static_cast<int>(shape.size()) + 1), 0);
  return {zeros(shape, {declared.dtype})};
}

/// Moves what a step gives beyond its `carried` values to the lists of scan outputs.
Values keep_carried(const Values& results, std::size_t carried, std::vector<Values>& scanned) {
  for (std::size_t i = 0; i < scanned.size(); ++i) scanned[i].push_back(results[carried + i]);
  return {results.begin(), results.end() - std::ssize(scanned)};
}

Values loop(const Call& c) {
  const Graph& body = c.graph("body");
  Values state{c.has(1) ? c.value(1) : Value{full({}, true), Shape{1}}};
  for (std::size_t i = 2; i < c.inputs.size(); ++i) state.push_back(c.value(i));
  const std::size_t carried = state.size();
  if (body.outputs.size() < carried) fail<ValueError>("its body has too few outputs");
  std::vector<Values> scanned(body.outputs.size() - carried);
  const std::int64_t limit = c.has(0) ? c.size_in(0).value() : INT64_MAX;
  for (std::int64_t step = 0; step < limit && is_true(state.front()); ++step) {
    Values inputs{Value{full({}, step), Shape{step}}};
    for (const Value& value : state) inputs.push_back(value);
    const Values results = c.run(body, inputs);
    end_step(step, results);
    state = keep_carried(results, carried, scanned);
  }
  const Dim count = c.has(0) && !c.value(0).elements.empty() ? c.value(0).elements.front() : Dim();
  Values outputs(state.begin() + 1, state.end());
  for (std::size_t i = 0; i < scanned.size(); ++i)
    outputs.push_back(stacked(scanned[i], count, body.outputs[carried + i], 0));
  return outputs;
}

Values scan(const Call& c) {
  if (c.node.opset < 9) fail<ValueError>("its form of opset 8 is not supported");
  const Graph& body = c.graph("body");
  const auto count = static_cast<std::size_t>(c.integer("num_scan_inputs"));
  if (count == 0 || count > c.inputs.size() || body.outputs.size() < c.inputs.size() - count) {
    fail<ValueError>("num_scan_inputs does not fit its inputs and its body");
  }
  const std::size_t carried = c.inputs.size() - count;
  Values state;
  for (std::size_t i = 0; i < carried; ++i) state.push_back(c.value(i));
  Tensors sequences;
  std::vector<std::vector<Dim>> row_axes;
  Dim steps;
  for (std::size_t i = 0; i < count; ++i) {
    const Value& x = c.value(carried + i);
    const int axis = axis_in(c.integers("scan_input_axes", count, 0)[i], x.tensor.ndim());
    sequences.push_back(moveaxis(x.tensor, axis, 0));
    if (sequences.back().shape(0) != sequences.front().shape(0)) fail<ValueError>("its sequences differ in length");
    std::vector<Dim>& axes = row_axes.emplace_back(x.axes);
    axes.resize(x.tensor.ndim());
    if (steps.name.empty()) steps = axes[axis];
    axes.erase(axes.begin() + axis);
  }
  std::vector<Values> scanned(body.outputs.size() - carried);
  const std::int64_t length = sequences.front().shape(0).value();
  for (std::int64_t step = 0; step < length; ++step) {
    for (std::size_t i = 0; i < count; ++i) {
      const bool backwards = c.integers("scan_input_directions", count, 0)[i] != 0;
      state.push_back(row_of(sequences[i], row_axes[i], backwards ? length - 1 - step : step));
    }
    const Values results = c.run(body, state);
    end_step(step, results);
    state = keep_carried(results, carried, scanned);
  }
  for (std::size_t i = 0; i < scanned.size(); ++i) {
    const bool backwards = c.integers("scan_output_directions", scanned.size(), 0)[i] != 0;
    state.push_back(stacked(backwards ? Values(scanned[i].rbegin(), scanned[i].rend()) : scanned[i], steps,
                            body.outputs[carried + i], c.integers("scan_output_axes", scanned.size(), 0)[i]));
  }
  return state;
}

Tensors linear_attention(const Call& c) {
  const std::string rule = c.text("update_rule", "gated_delta");
  const Size batch = c[0].shape(0);
  const std::int64_t length = c[0].shape(1).value();
  const Size states = c.integer("v_num_heads", 0) > 0 ? c.integer("v_num_heads") : c.integer("kv_num_heads");
  const Size readers = states.at_least(c.integer("q_num_heads"));
  const auto repeated = [](const Tensor& x, const Size& heads) {
    return x.shape(1) == heads ? x : take(x, floor_divide(arange(heads), heads / x.shape(1)), {1});
  };
  // [batch, heads, size, 1]
  const auto column = [&](std::size_t input, std::int64_t time, const Size& heads) {
    return reshape(wide(c[input][{Slice{}, time}]), {batch, heads, c[input].shape(2) / heads, 1});
  };
  const Size key_size = c[1].shape(2) / c.integer("kv_num_heads");
  const Size value_size = c[2].shape(2) / states;
  const double given = c.real("scale", 0);
  const double scale = given != 0 ? given : 1 / std::sqrt(static_cast<double>(key_size.value()));
  const DType state_type = c[c.has(3) ? 3 : 0].dtype();
  Tensor state = wide(c.input_or(3, zeros({batch, states, key_size, value_size}, {state_type})));
  Tensors outputs{zeros({batch, 0, readers * value_size})};
  Tensors history{zeros({batch, 0, states, key_size, value_size})};
  for (std::int64_t time = 0; time < length; ++time) {
    const Tensor key = repeated(column(1, time, c.integer("kv_num_heads")), states);
    Tensor value = column(2, time, states).mT();
    if (rule.starts_with("gated")) state = state * exp(column(4, time, states));
    if (rule.ends_with("delta")) value = column(5, time, c[5].shape(2)) * (value - sum(state * key, {2, true}));
    state = state + key * value;
    const Tensor query = repeated(column(0, time, c.integer("q_num_heads")), readers);
    outputs.push_back(reshape(sum(repeated(state, readers) * query, {2}) * scale, {batch, 1, readers * value_size}));
    if (c.wants(2)) history.push_back(expand_dims(state, 1));
    end_step(time, std::vector<const Tensor*>{&state, &outputs.back()});
  }
  return {astype(concat(outputs, {1}), c[0].dtype()), astype(state, state_type),
          astype(concat(history, {1}), state_type)};
}

/// Gaussian elimination with partial pivoting. Each step clears a column, and all steps have one shape.
Tensor determinant(const Call& c) {
  if (c[0].ndim() < 2 || c[0].shape(-1) != c[0].shape(-2)) fail<ValueError>("needs square matrices");
  const std::int64_t size = c[0].shape(-1).value();
  const Tensor row = expand_dims(arange(size), 1);
  Shape shape = c[0].shape();
  shape.resize(shape.size() - 2);
  Tensor a = wide(c[0]);
  Tensor product = ones(shape, {a.dtype()});
  for (std::int64_t step = 0; step < size; ++step) {
    const auto column = [&](const Tensor& x) { return slice_along(x, -1, {step, step + 1}); };
    const Tensor best = argmax(where(row < step, -1, abs(column(a))), {-2, true});
    const Tensor top = sum(where(row == best, a, 0), {-2, true});
    const Tensor swapped = where(row == best, slice_along(a, -2, {step, step + 1}), a);
    const Tensor pivot = column(top);
    a = swapped - where(pivot == 0, 0, column(swapped) / pivot) * top;
    product = product * reshape(where(best == step, pivot, -pivot), shape);
    end_step(step, std::vector<const Tensor*>{&a, &product});
  }
  return astype(product, c[0].dtype());
}

/// The low and the high end along each of two axes.
using Box = std::array<std::pair<float, float>, 2>;

Box box_of(const float* numbers, bool is_centered) {
  Box box;
  for (int i = 0; i < 2; ++i) {
    const float half = numbers[2 + i] / 2;
    box[i] = is_centered ? std::pair(numbers[i] - half, numbers[i] + half)
                         : std::pair(std::min(numbers[i], numbers[2 + i]), std::max(numbers[i], numbers[2 + i]));
  }
  return box;
}

float intersection_over_union(const Box& a, const Box& b) {
  const auto area = [](const Box& box) { return (box[0].second - box[0].first) * (box[1].second - box[1].first); };
  float common = 1;
  for (int i = 0; i < 2; ++i)
    common *= std::max(std::min(a[i].second, b[i].second) - std::max(a[i].first, b[i].first), 0.0F);
  return common > 0 ? common / (area(a) + area(b) - common) : 0;
}

/// On the host, since each choice depends on all before it.
Tensor non_max_suppression(const Call& c) {
  const Shape shape = c[1].shape();
  if (shape.size() != 3 || c[0].shape() != Shape{shape[0], shape[2], 4})
    fail<ValueError>("boxes and scores do not fit");
  const auto threshold = [&](std::size_t input, double otherwise) {
    return c.has(input) && c[input].size() == 1 ? c.reals_in(input).front() : otherwise;
  };
  const Reals numbers = c.reals_in(0);
  const std::vector<float> corners(numbers.begin(), numbers.end());
  const Reals scores = c.reals_in(1);
  const std::int64_t most = c.has(2) ? c.size_in(2).value() : 0;
  const double most_overlap = threshold(3, 0);
  const double least_score = threshold(4, -HUGE_VAL);
  const std::int64_t classes = shape[1].value();
  const std::int64_t count = shape[2].value();
  Integers selected;
  for (std::int64_t row = 0; row < shape[0].value() * classes; ++row) {
    const auto score = [&](std::int64_t i) { return scores[row * count + i]; };
    Integers order;
    for (std::int64_t i = 0; i < count; ++i) {
      if (score(i) > least_score) order.push_back(i);
    }
    std::ranges::sort(order, {}, [&](std::int64_t i) { return std::pair(-score(i), i); });
    std::vector<Box> kept;
    for (const std::int64_t i : order) {
      if (std::ssize(kept) >= most) break;
      const Box box = box_of(&corners[(row / classes * count + i) * 4], c.flag("center_point_box"));
      const auto suppresses = [&](const Box& other) { return intersection_over_union(box, other) > most_overlap; };
      if (std::ranges::any_of(kept, suppresses)) continue;
      kept.push_back(box);
      selected.insert(selected.end(), {row / classes, row % classes, i});
    }
  }
  return asarray(selected, {selected.size() / 3, 3}, {.device = c[0].device()});
}

constexpr Operator kOperators[] = {
    {"Det", "", determinant},
    {"If", "else_branch then_branch",
     [](const Call& c) { return c.run(c.graph(is_true(c.value(0)) ? "then_branch" : "else_branch"), {}); }},
    {"LinearAttention",
     "chunk_size kv_num_heads q_num_heads scale update_rule=delta|gated|gated_delta|linear v_num_heads",
     linear_attention},
    {"Loop", "body", loop},
    {"NonMaxSuppression", "center_point_box", non_max_suppression},
    {"Scan", "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
     scan},
};

}  // namespace

Operators sequential_operators() { return kOperators; }

}  // namespace pellucid::onnx
