#include "onnx/operator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/file.h"
#include "pellucid/tensor/jit.h"

namespace pellucid::onnx {
namespace {

std::vector<std::string_view> words_of(std::string_view text, char separator) {
  std::vector<std::string_view> words;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    words.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

template <class Element>
std::vector<Element> computed(const Tensor& x) {
  if (is_capturing()) fail<ValueError>("the values of a tensor decide a shape or a branch, which jit cannot capture");
  return x.to_vector<Element>();
}

template <class Element>
const Element& only(const std::vector<Element>& list, std::string_view name) {
  if (list.size() != 1) fail<ValueError>("the attribute {} has the wrong type", name);
  return list.front();
}

}  // namespace

const Value& Call::value(std::size_t input) const {
  if (!has(input)) fail<ValueError>("input {} is missing", input);
  return *inputs[input];
}

Tensor Call::input_or(std::size_t input, const Tensor& otherwise) const {
  return has(input) ? (*this)[input] : otherwise;
}

Tensors Call::tensors() const {
  Tensors all{(*this)[0]};
  for (std::size_t i = 1; i < inputs.size(); ++i) all.push_back((*this)[i]);
  return all;
}

bool Call::wants(std::size_t output) const { return output < node.outputs.size() && !node.outputs[output].empty(); }

Shape sizes_of(const Value& value) {
  if (value.sizes) return *value.sizes;
  const Integers elements = computed<std::int64_t>(value.tensor);
  return {elements.begin(), elements.end()};
}

Shape Call::sizes_in(std::size_t input) const { return sizes_of(value(input)); }

Size Call::size_in(std::size_t input) const {
  const Shape sizes = sizes_in(input);
  if (sizes.size() != 1) fail<ValueError>("input {} has {} elements, and needs one", input, sizes.size());
  return sizes.front();
}

Integers Call::integers_in(std::size_t input) const {
  Integers elements;
  for (const Size& size : sizes_in(input)) elements.push_back(size.value());
  return elements;
}

Reals Call::reals_in(std::size_t input) const {
  return value(input).reals ? *value(input).reals : computed<double>((*this)[input]);
}

const Attribute& Call::attribute(std::string_view name) const {
  const auto found = node.attributes.find(name);
  if (found == node.attributes.end()) fail<ValueError>("the attribute {} is missing", name);
  return found->second;
}

std::int64_t Call::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  return otherwise && !has_attribute(name) ? *otherwise : only(attribute(name).integers, name);
}

double Call::real(std::string_view name, double otherwise) const {
  return has_attribute(name) ? only(attribute(name).reals, name) : otherwise;
}

std::string Call::text(std::string_view name, std::string_view otherwise) const {
  return has_attribute(name) ? only(attribute(name).texts, name) : std::string(otherwise);
}

DType Call::dtype(std::string_view name, DType otherwise) const {
  return dtype_numbered(integer(name, 0)).value_or(otherwise);
}

const Graph& Call::graph(std::string_view name) const {
  if (!attribute(name).graph) fail<ValueError>("the attribute {} is no graph", name);
  return *attribute(name).graph;
}

Integers Call::integers(std::string_view name, std::size_t count, std::int64_t otherwise) const {
  Integers given = has_attribute(name) ? attribute(name).integers : Integers(count, otherwise);
  if (given.size() != count) fail<ValueError>("{} has {} entries, and needs {}", name, given.size(), count);
  return given;
}

Shape Call::list(std::string_view name, std::size_t input) const {
  if (has_attribute(name)) return {attribute(name).integers.begin(), attribute(name).integers.end()};
  return has(input) ? sizes_in(input) : Shape();
}

int Call::axis(std::optional<std::int64_t> otherwise) const {
  return axis_in(integer("axis", otherwise), (*this)[0].ndim());
}

const Operator* find_operator(std::string_view name) {
  for (const Operators family :
       {elementwise_operators(), movement_operators(), reduction_operators(), neural_operators(), window_operators(),
        sampling_operators(), signal_operators(), random_operators(), sequential_operators(), recurrent_operators()}) {
    if (const auto found = std::ranges::find(family, name, &Operator::name); found != family.end()) return &*found;
  }
  return nullptr;
}

std::vector<std::string> refused_attributes(const Node& node) {
  std::map<std::string_view, std::string_view> known;
  for (const std::string_view entry : words_of(node.definition->attributes, ' ')) {
    const std::vector<std::string_view> parts = words_of(entry, '=');
    known[parts[0]] = parts.size() > 1 ? parts[1] : "";
  }
  std::vector<std::string> refused;
  for (const auto& [name, attribute] : node.attributes) {
    const auto found = known.find(name);
    if (found == known.end()) refused.push_back(fmt::format("{} with {}", node.type, formats::quoted(name)));
    if (found == known.end() || found->second.empty()) continue;
    std::vector<std::string> values = attribute.texts;
    for (const std::int64_t number : attribute.integers) {
      if (found->second != "type" || (number != 0 && !dtype_numbered(number))) values.push_back(std::to_string(number));
    }
    for (const std::string& value : values) {
      if (std::ranges::count(words_of(found->second, '|'), value) != 0) continue;
      refused.push_back(fmt::format("{} with {}={}", node.type, name, formats::quoted(value)));
    }
  }
  return refused;
}

int axis_in(const Size& axis, int rank) {
  const std::int64_t given = axis.value();
  if (given < -rank || given >= rank) fail<IndexError>("axis {} is out of range for {} axes", given, rank);
  return static_cast<int>(given < 0 ? given + rank : given);
}

std::vector<int> axes_in(const Shape& axes, int rank) {
  std::vector<int> result;
  for (const Size& axis : axes) result.push_back(axis_in(axis, rank));
  return result;
}

std::vector<int> axes_between(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Size size_between(const Tensor& x, int first, int end) {
  Size count = 1;
  for (int axis = first; axis < end; ++axis) count = count * x.shape(axis);
  return count;
}

Tensor slice_along(const Tensor& x, int axis, const Slice& slice) {
  std::vector<Index> indices(axis_in(axis, x.ndim()), Slice{});
  indices.emplace_back(slice);
  return x.get(indices);
}

Tensor along(const Tensor& vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape[axis_in(axis, rank)] = vector.size();
  return reshape(vector, shape);
}

Tensor lowest(DType dtype) {
  if (is_float(dtype)) return -HUGE_VAL;
  if (dtype == DType::Bool) return false;
  return is_signed(dtype) ? INT64_MIN >> (64 - 8 * size_of(dtype)) : 0;
}

Tensor quantized(const Tensor& scaled, const Tensor& zero_point) {
  return astype(round(wide(scaled)) + zero_point, zero_point.dtype());
}

}  // namespace pellucid::onnx
