#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "pellucid/tensor/axes.h"
#include "pellucid/tensor/creation.h"

/// What the binding files share: their registration, and conversions that follow Python's conventions.
namespace pellucid::python {

namespace nb = nanobind;
using namespace nb::literals;

/// A file adds its names to `pellucid._core` with `const Binding binding(bind_models);`. These run after the tensor
/// types are bound, in no given order. The package exports every name that does not begin with an underscore.
struct Binding {
  explicit Binding(void (*bind)(nb::module_& core));
};

void bind_tensor(nb::module_& core);
void bind_exchange(nb::module_& core, nb::class_<Tensor>& tensor);
void bind_nn(nb::module_& core);

/// A device argument: None, a name, or an object with a `name`. Empty for None.
struct DeviceArgument {
  std::string name;
};

/// A type argument: None, a DType, its name, or a NumPy type.
struct DTypeArgument {
  std::optional<DType> dtype;
};

/// A shape argument: a sequence of sizes, or one size.
struct ShapeArgument {
  Shape shape;
};

/// A tensor, a number or a size. None gives a tensor that holds nothing.
class Operand {
 public:
  operator const Tensor&() const { return given_ != nullptr ? *given_ : made_; }
  const Tensor* operator->() const { return &static_cast<const Tensor&>(*this); }

  bool load(nb::handle object) noexcept;

 private:
  nb::object owner_;  // Of the given tensor. A sequence that makes its items when asked keeps none of them alive.
  const Tensor* given_ = nullptr;
  Tensor made_;
};

/// What Python sees of a Size that is not a constant. A constant one is an int.
struct RunTimeSize {
  Size size;
};

bool load(nb::handle object, Size& size) noexcept;
bool load(nb::handle object, Axes& axes) noexcept;
bool load(nb::handle object, DeviceArgument& device) noexcept;
bool load(nb::handle object, DTypeArgument& dtype) noexcept;
bool load(nb::handle object, ShapeArgument& shape) noexcept;
inline bool load(nb::handle object, Operand& operand) noexcept { return operand.load(object); }

nb::object to_python(const Size& size);
nb::tuple to_python(const Shape& shape);

/// The Python number that a tensor of one element holds.
nb::object item_of(const Tensor& x);

/// A tensor from anything that `asarray` takes.
Tensor as_tensor(nb::handle object, const TensorOptions& options = {});

/// A function of the package's Python source.
nb::object helper(const char* module, const char* name);

}  // namespace pellucid::python

namespace nanobind::detail {

#define PELLUCID_ARGUMENT_CASTER(Type, annotation)                                                \
  template <>                                                                                     \
  struct type_caster<Type> {                                                                      \
    NB_TYPE_CASTER(Type, const_name(annotation))                                                  \
    bool from_python(handle source, std::uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept { \
      return pellucid::python::load(source, value);                                               \
    }                                                                                             \
    static handle from_cpp(const std::same_as<pellucid::Size> auto& size, rv_policy /*policy*/,   \
                           cleanup_list* /*cleanup*/) {                                           \
      return pellucid::python::to_python(size).release();                                         \
    }                                                                                             \
  }

PELLUCID_ARGUMENT_CASTER(pellucid::Size, "int");
PELLUCID_ARGUMENT_CASTER(pellucid::Axes, "int | collections.abc.Sequence[int]");
PELLUCID_ARGUMENT_CASTER(pellucid::python::DeviceArgument, "str");
PELLUCID_ARGUMENT_CASTER(pellucid::python::DTypeArgument, "pellucid._core.DType");
PELLUCID_ARGUMENT_CASTER(pellucid::python::ShapeArgument, "int | collections.abc.Sequence[int]");
PELLUCID_ARGUMENT_CASTER(pellucid::python::Operand, "pellucid._core.Tensor | float");

#undef PELLUCID_ARGUMENT_CASTER

}  // namespace nanobind::detail
