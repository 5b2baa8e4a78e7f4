#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "pellucid/base/dtype.h"
#include "pellucid/base/error.h"
#include "pellucid/target/numerics.h"
#include "pellucid/tensor/size.h"

namespace pellucid {

class Index;
struct Cell;

/// The element type that stores a C++ number.
template <class T>
  requires std::is_arithmetic_v<T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, bool>) return DType::Bool;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  const int width = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::Int8 : DType::UInt8) + width);
}

/// A lazy array. Operations check their arguments and build a graph, which runs when a value is read.
///
/// A tensor is a value: a copy is cheap and independent. It is also a variable: a jitted function that captured it
/// sees what is assigned to it later, and is captured anew once it has been moved or destroyed.
class Tensor {
 public:
  /// Holds nothing, and stands for an optional argument that is absent.
  Tensor() = default;
  /// A number. As in Python, it takes the type and the device of the tensor that it meets.
  template <class T>
    requires std::is_arithmetic_v<T>
  Tensor(T number) : Tensor(of_number(static_cast<Widest<T>>(number))) {}
  Tensor(const Size& number);

  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(const Tensor& other) &;
  Tensor& operator=(Tensor&& other) &;  // NOLINT(performance-noexcept-move-constructor): a capture records the write.
  ~Tensor();

  [[nodiscard]] bool defined() const { return cell_ != nullptr; }
  [[nodiscard]] Shape shape() const;
  /// One extent. A negative axis counts from the end, here and everywhere.
  [[nodiscard]] Size shape(int axis) const;
  [[nodiscard]] int ndim() const;
  /// The number of elements.
  [[nodiscard]] Size size() const;
  [[nodiscard]] DType dtype() const;
  /// The device's name, such as "CPU".
  [[nodiscard]] std::string device() const;
  /// Whether it was made from a number, or from arithmetic on numbers alone.
  [[nodiscard]] bool is_number() const;

  /// With all axes reversed, and with the last two swapped.
  [[nodiscard]] Tensor T() const;
  [[nodiscard]] Tensor mT() const;
  /// The same values on another device.
  [[nodiscard]] Tensor to(const std::string& device) const;

  /// NumPy's indexing: `x[3]`, `x[{Slice{}, -1}]`, `x[{ellipsis, Slice{0, n}}]`, `x[rows]`, `x[mask]`.
  Tensor operator[](const Index& index) const;
  Tensor operator[](std::initializer_list<Index> indices) const;
  [[nodiscard]] Tensor get(const std::vector<Index>& indices) const;
  /// NumPy's `x[indices] = value`. It changes this tensor alone, and runs in place when nobody can tell.
  void set(const std::vector<Index>& indices, const Tensor& value) &;

  /// These compute the tensor, wait, and convert its elements to `Element`, in row-major order.
  template <class Element>
  void copy_to(std::span<Element> to) const {
    read(dtype_of<Element>(), to.data(), to.size());
  }
  template <class Element>
  [[nodiscard]] std::vector<Element> to_vector() const {
    std::vector<std::conditional_t<std::is_same_v<Element, bool>, char, Element>> elements(size().value());
    read(dtype_of<Element>(), elements.data(), elements.size());
    if constexpr (std::is_same_v<Element, bool>) {
      return {elements.begin(), elements.end()};
    } else {
      return elements;
    }
  }
  template <class Element>
  [[nodiscard]] Element item() const {
    Element element{};
    read(dtype_of<Element>(), &element, 1);
    return element;
  }
  /// The same for a type that is given at run time. `count` must be the number of elements.
  void read(DType dtype, void* to, std::size_t count) const;

  /// Makes this handle a second name for the variable `other`, as tied weights are. Copies stay independent.
  void alias(const Tensor& other) &;
  [[nodiscard]] bool is_alias_of(const Tensor& other) const { return cell_ == other.cell_; }
  /// Has the jitted functions that captured this variable captured anew, since another has taken its place.
  void retire() const noexcept;

  /// The graph that computes the tensor.
  [[nodiscard]] ir::Node node() const;

 private:
  friend struct Cell;

  template <class N>
  using Widest =
      std::conditional_t<std::is_same_v<N, bool>, bool,
                         std::conditional_t<std::is_floating_point_v<N>, double,
                                            std::conditional_t<std::is_signed_v<N>, std::int64_t, std::uint64_t>>>;
  static Tensor of_number(bool number);
  static Tensor of_number(std::int64_t number);
  static Tensor of_number(std::uint64_t number);
  static Tensor of_number(double number);

  std::shared_ptr<Cell> cell_;
};

using Tensors = std::vector<Tensor>;

/// Python's `start:stop:step`. Constant ends are clamped, as there. An end that is known only at run time must lie
/// within the axis, which each call checks.
struct Slice {
  std::optional<Size> start;
  std::optional<Size> stop;
  std::int64_t step = 1;
};

struct Ellipsis {};
struct NewAxis {};
inline constexpr Ellipsis ellipsis;
inline constexpr NewAxis new_axis;

/// One item of an index: a position, a slice, `ellipsis`, `new_axis`, or a tensor of integers or bools.
class Index {
 public:
  using Item = std::variant<Size, Slice, Ellipsis, NewAxis, Tensor>;

  Index(std::integral auto position) : item_(Size(position)) {}
  Index(const Size& position) : item_(position) {}
  Index(const Slice& slice) : item_(slice) {}
  Index(Ellipsis item) : item_(item) {}
  Index(NewAxis item) : item_(item) {}
  Index(const Tensor& tensor) : item_(tensor) {}

  [[nodiscard]] const Item& item() const { return item_; }

 private:
  Item item_;
};

/// Computes the tensors together, and waits for them.
void eval(std::span<const Tensor* const> tensors);
void eval(const Tensors& tensors);
template <std::same_as<Tensor>... More>
void eval(const Tensor& first, const More&... more) {
  const std::initializer_list<const Tensor*> all = {&first, &more...};
  eval(std::span(all.begin(), all.size()));
}

/// Sets the policy of the tensors that this thread builds while it lives.
class NumericsScope {
 public:
  explicit NumericsScope(const Numerics& policy);
  NumericsScope(const NumericsScope&) = delete;
  NumericsScope& operator=(const NumericsScope&) = delete;
  ~NumericsScope();

 private:
  Numerics outer_;
};

[[nodiscard]] inline NumericsScope numerics(const Numerics& policy) { return NumericsScope(policy); }
Numerics current_numerics();

}  // namespace pellucid
