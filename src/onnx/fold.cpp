#include <algorithm>

#include "onnx/operator.h"

namespace pellucid::onnx {
namespace {

using Folded = std::optional<Shape>;

Integers strides_of(const Shape& shape) {
  Integers strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis].value();
  return strides;
}

/// The elements of a view, in row-major order.
Shape strided(const Shape& elements, const Shape& shape, std::int64_t first, const Integers& strides) {
  Integers positions{first};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    Integers finer;
    for (const std::int64_t position : positions) {
      for (std::int64_t i = 0; i < shape[axis].value(); ++i) finer.push_back(position + i * strides[axis]);
    }
    positions = std::move(finer);
  }
  Shape view;
  for (const std::int64_t position : positions) view.push_back(elements.at(position));
  return view;
}

Shape broadcast(const Value& value, const Shape& shape) {
  Shape own = value.tensor.shape();
  own.insert(own.begin(), shape.size() - own.size(), 1);
  Integers strides = strides_of(own);
  for (std::size_t axis = 0; axis < own.size(); ++axis) strides[axis] *= own[axis] == 1 ? 0 : 1;
  return strided(*value.sizes, shape, 0, strides);
}

Folded sliced(const Call& call, const Shape& shape) {
  const Shape source = call[0].shape();
  const std::vector<Slice> slices = slices_of(call);
  Integers strides = strides_of(source);
  std::int64_t first = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Size start = slices[axis].start.value_or(0);
    if (!start.is_constant()) return std::nullopt;
    const std::int64_t extent = source[axis].value();
    first += strides[axis] * std::clamp<std::int64_t>(start.value() + (start.value() < 0 ? extent : 0), 0, extent - 1);
    if (shape[axis] != 1) strides[axis] *= slices[axis].step;
  }
  return strided(*call.value(0).sizes, shape, first, strides);
}

Folded gathered(const Call& call) {
  if (call[0].ndim() != 1) return std::nullopt;
  const Shape& elements = *call.value(0).sizes;
  const std::int64_t count = std::ssize(elements);
  Shape taken;
  for (const Size& index : *call.value(1).sizes) {
    if (!index.is_constant() || index.value() < -count || index.value() >= count) return std::nullopt;
    taken.push_back(elements[(index.value() + count) % count]);
  }
  return taken;
}

/// A comparison, if the bounds decide it.
std::optional<Size> decided(bool always, bool never) {
  return always || never ? std::optional<Size>(always ? 1 : 0) : std::nullopt;
}

std::optional<Size> combined(std::string_view type, const Size& a, const Size& b) {
  // The standard's integers wrap and a Size does not, so constants that could overflow are left to the device.
  const auto is_huge = [](const Size& x) {
    return x.is_constant() && (x.value() > INT32_MAX || x.value() < INT32_MIN);
  };
  if (type == "Equal") return decided(a == b, a.max() < b.min() || b.max() < a.min());
  if (type == "Less") return decided(a.max() < b.min(), a == b || a.min() >= b.max());
  if (type == "Greater") return decided(a.min() > b.max(), a == b || a.max() <= b.min());
  if (type == "LessOrEqual") return decided(a == b || a.max() <= b.min(), a.min() > b.max());
  if (type == "GreaterOrEqual") return decided(a == b || a.min() >= b.max(), a.max() < b.min());
  if (is_huge(a) || is_huge(b)) return std::nullopt;
  if (type == "Add") return a + b;
  if (type == "Sub") return a - b;
  if (type == "Mul") return a * b;
  if (type == "Max" || type == "Or") return a.at_least(b);
  if (type == "Min" || type == "And") return a.at_most(b);
  if (a.min() < 0 || b.min() <= 0) return std::nullopt;
  if (type == "Div") return a / b;
  if (type == "Mod") return a % b;
  return std::nullopt;
}

std::optional<Size> element_of(std::string_view type, const Shape& operands) {
  if (type == "Neg") return combined("Sub", 0, operands[0]);
  if (type == "Not") return combined("Equal", 0, operands[0]);
  if (type == "Abs") return operands[0].min() >= 0 ? std::optional(operands[0]) : std::nullopt;
  if (type == "Where")
    return operands[0].is_constant() ? std::optional(operands[operands[0] == 0 ? 2 : 1]) : std::nullopt;
  return operands.size() == 2 ? combined(type, operands[0], operands[1]) : std::nullopt;
}

Folded elementwise(const Call& call, const Shape& shape, std::int64_t count) {
  std::vector<Shape> operands(count);
  for (const Value* input : call.inputs) {
    const Shape elements = broadcast(*input, shape);
    for (std::int64_t i = 0; i < count; ++i) operands[i].push_back(elements[i]);
  }
  Shape elements;
  for (const Shape& each : operands) {
    const std::optional<Size> element = element_of(call.node.type, each);
    if (!element) return std::nullopt;
    elements.push_back(*element);
  }
  return elements;
}

Folded elements_of(const Call& call, const Shape& shape, std::int64_t count) {
  const auto is = [&](std::initializer_list<std::string_view> types) {
    return std::ranges::count(types, call.node.type) != 0;
  };
  if (count == 0) return Shape();
  if (is({"Size"})) return Shape{call[0].size()};
  if (is({"Shape"})) return extents_of(call);
  if (is({"ConstantOfShape"})) return Shape(count, sizes_of(*call.attribute("value").tensor).front());
  if (is({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", "CastLike"})) return call.value(0).sizes;
  if (!std::ranges::all_of(call.inputs, [](const Value* input) { return input == nullptr || input->sizes; })) {
    return std::nullopt;
  }
  if (is({"Gather"})) return gathered(call);
  if (is({"Slice"})) return sliced(call, shape);
  if (is({"Expand"})) return broadcast(call.value(0), shape);
  Shape elements;
  if (is({"Transpose"})) {
    const Integers source = strides_of(call[0].shape());
    Integers strides;
    for (const int axis : permutation_of(call)) strides.push_back(source[axis]);
    return strided(call.sizes_in(0), shape, 0, strides);
  }
  if (is({"Concat"}) && call.axis() == 0) {
    for (const Value* input : call.inputs) elements.insert(elements.end(), input->sizes->begin(), input->sizes->end());
    return elements;
  }
  if (is({"Range"})) {
    for (std::int64_t i = 0; i < count; ++i) elements.push_back(call.size_in(0) + call.size_in(2) * i);
    return elements;
  }
  if (is({"ReduceProd"}) && count == 1) {
    std::optional<Size> product = 1;
    for (const Size& factor : call.sizes_in(0)) product = product ? combined("Mul", *product, factor) : product;
    return product ? Folded(Shape{*product}) : std::nullopt;
  }
  const bool is_elementwise = is({"Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Neg", "Abs", "Not", "And", "Or",
                                  "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Where"});
  if (!is_elementwise || std::ranges::count(call.inputs, nullptr) != 0) return std::nullopt;
  return elementwise(call, shape, count);
}

}  // namespace

std::optional<Shape> fold(const Call& call, const Tensor& result) {
  const DType dtype = result.dtype();
  const Size count = result.size();
  if (is_float(dtype) || dtype == DType::UInt64 || !count.is_constant() || count.value() > kMostKnownElements) {
    return std::nullopt;
  }
  if (call.node.type == "ConstantOfShape" && !call.attribute("value").tensor->sizes) return std::nullopt;
  const Folded elements = elements_of(call, result.shape(), count.value());
  const auto fits = [&](const Size& size) {
    if (dtype == DType::Bool) return size == 0 || size == 1;
    return wrap_to(dtype, size.min()) == size.min() && wrap_to(dtype, size.max()) == size.max();
  };
  return elements && std::ranges::all_of(*elements, fits) ? elements : std::nullopt;
}

}  // namespace pellucid::onnx
