#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "base/fail.h"
#include "onnx/graph.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"

namespace pellucid::onnx {

/// One use of an operator: its inputs by position, and its attributes by name. What is required and missing is a
/// ValueError.
struct Call {
  const Node& node;
  const std::string& device;
  std::vector<const Value*> inputs;  ///< Null for one that is left out.
  /// Runs a graph that is an attribute of the node, and sees the values around it.
  std::function<Values(const Graph&, const Values&)> run;

  [[nodiscard]] bool has(std::size_t input) const { return input < inputs.size() && inputs[input] != nullptr; }
  [[nodiscard]] const Value& value(std::size_t input) const;
  const Tensor& operator[](std::size_t input) const { return value(input).tensor; }
  [[nodiscard]] Tensor input_or(std::size_t input, const Tensor& otherwise = {}) const;
  [[nodiscard]] Tensors tensors() const;
  [[nodiscard]] bool wants(std::size_t output) const;

  /// The elements of an input, on the host.
  [[nodiscard]] Shape sizes_in(std::size_t input) const;
  [[nodiscard]] Size size_in(std::size_t input) const;
  [[nodiscard]] Integers integers_in(std::size_t input) const;
  [[nodiscard]] Reals reals_in(std::size_t input) const;

  [[nodiscard]] bool has_attribute(std::string_view name) const { return node.attributes.contains(name); }
  [[nodiscard]] const Attribute& attribute(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  [[nodiscard]] bool flag(std::string_view name, bool otherwise = false) const { return integer(name, otherwise) != 0; }
  [[nodiscard]] double real(std::string_view name, double otherwise) const;
  [[nodiscard]] std::string text(std::string_view name, std::string_view otherwise = {}) const;
  [[nodiscard]] DType dtype(std::string_view name, DType otherwise) const;
  [[nodiscard]] const Graph& graph(std::string_view name) const;
  /// A list of `count` integers, each `otherwise` if the attribute is missing.
  [[nodiscard]] Integers integers(std::string_view name, std::size_t count, std::int64_t otherwise) const;
  /// A list that early opsets give as an attribute and later ones as an input. Empty if there is neither.
  [[nodiscard]] Shape list(std::string_view name, std::size_t input) const;
  /// The attribute `axis`, counted from the front of the first input.
  [[nodiscard]] int axis(std::optional<std::int64_t> otherwise = {}) const;
};

struct Operator {
  using One = Tensor (*)(const Call&);
  using Several = Tensors (*)(const Call&);
  /// Control flow passes on what is known of its bodies' results.
  using Flow = Values (*)(const Call&);

  constexpr Operator(std::string_view type, std::string_view known, One definition)
      : name(type), attributes(known), one(definition) {}
  constexpr Operator(std::string_view type, std::string_view known, Several definition)
      : name(type), attributes(known), several(definition) {}
  constexpr Operator(std::string_view type, std::string_view known, Flow definition)
      : name(type), attributes(known), flow(definition) {}

  std::string_view name;
  /// Those that the definition honours, such as "axis mode=edge|wrap to=type". Any other attribute, and any other value
  /// of one with a list, is refused when the model is loaded. `type` allows the element types of tensors.
  std::string_view attributes;
  One one = nullptr;
  Several several = nullptr;
  Flow flow = nullptr;
};

using Operators = std::span<const Operator>;

Operators elementwise_operators();
Operators movement_operators();
Operators reduction_operators();
Operators neural_operators();
Operators window_operators();
Operators sampling_operators();
Operators signal_operators();
Operators random_operators();
Operators sequential_operators();
Operators recurrent_operators();

/// A recurrent layer as a Loop between two nodes, so that its steps replay whatever their number. The values that
/// this adds have names that end in `suffix`.
std::vector<Node> as_loop(Node layer, const std::string& suffix);

/// Null if there is none.
const Operator* find_operator(std::string_view name);

/// The node's attributes that its definition does not honour, such as "Resize with mode=cubic".
std::vector<std::string> refused_attributes(const Node& node);

/// The elements of `result`, the first output of the call, if they follow from what the host knows.
std::optional<Shape> fold(const Call& call, const Tensor& result);

/// The sizes as an int64 vector.
Tensor vector_of(const Shape& sizes);

/// What a Shape node gives, what a Slice node takes of each axis, and the order of a Transpose node's axes.
Shape extents_of(const Call& call);
std::vector<Slice> slices_of(const Call& call);
std::vector<int> permutation_of(const Call& call);

/// The elements of an integer or bool value, computed if the host does not know them.
Shape sizes_of(const Value& value);

/// Counted from the front. Throws IndexError for an axis that is out of range.
int axis_in(const Size& axis, int rank);
std::vector<int> axes_in(const Shape& axes, int rank);
std::vector<int> axes_between(int first, int end);

/// Those of the first input after its batch and channels. There must be one.
std::size_t spatial_axes(const Call& c);

/// `x` after `x[indices] = values` if `op` is Store, and otherwise with each value combined with its element.
Tensor scatter(const Tensor& x, const Tensors& indices, const Tensor& values, ir::Op op);

/// The number of elements of those axes of `x`.
Size size_between(const Tensor& x, int first, int end);
Tensor slice_along(const Tensor& x, int axis, const Slice& slice);
/// Reshapes a vector or a scalar so that it broadcasts along one of `rank` axes.
Tensor along(const Tensor& vector, int axis, int rank);
/// As float32 if it is a 16-bit float.
inline Tensor wide(const Tensor& x) { return astype(x, widened(x.dtype())); }
/// The least value of a type, which for a float is minus infinity.
Tensor lowest(DType dtype);

/// Unlike nn::log_softmax, it keeps the digits of a result near 0, which the standard's tests ask for.
Tensor precise_log_softmax(const Tensor& x, AxisOption<-1> options);

/// Rounds `scaled` to even, adds the zero point, and saturates to the zero point's type.
Tensor quantized(const Tensor& scaled, const Tensor& zero_point);

}  // namespace pellucid::onnx
