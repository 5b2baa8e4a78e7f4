#include "bindings.h"
#include "gil.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/scatter.h"

namespace pellucid::python {
namespace {

using Binary = Tensor (*)(const Tensor&, const Tensor&);

struct Operator {
  const char* name;
  Binary function;
  Size (*of_sizes)(const Size&, const Size&) = nullptr;
};

const std::initializer_list<Operator> kArithmetic = {
    {"add", add, [](const Size& a, const Size& b) { return a + b; }},
    {"sub", subtract, [](const Size& a, const Size& b) { return a - b; }},
    {"mul", multiply, [](const Size& a, const Size& b) { return a * b; }},
    {"floordiv", floor_divide, [](const Size& a, const Size& b) { return a / b; }},
    {"mod", remainder, [](const Size& a, const Size& b) { return a % b; }},
    {"truediv", divide},
    {"pow", pow},
    {"matmul", matmul},
    {"and", bitwise_and},
    {"or", bitwise_or},
    {"xor", bitwise_xor},
    {"lshift", bitwise_left_shift},
    {"rshift", bitwise_right_shift},
};

const std::initializer_list<Operator> kComparisons = {{"eq", equal},      {"ne", not_equal}, {"lt", less},
                                                      {"le", less_equal}, {"gt", greater},   {"ge", greater_equal}};

std::string special(const char* prefix, const char* name) { return std::string("__") + prefix + name + "__"; }

nb::object not_implemented() { return nb::borrow(Py_NotImplemented); }

bool is_array_like(nb::handle object) { return nb::isinstance<nb::list>(object) || nb::hasattr(object, "__array__"); }

/// The other operand of an operator, where an array or a list joins the device of `self`. Nothing for anything else.
std::optional<Tensor> beside(const Tensor& self, nb::handle other) {
  if (Operand operand; !other.is_none() && operand.load(other)) return static_cast<const Tensor&>(operand);
  if (!is_array_like(other)) return std::nullopt;
  return as_tensor(other, {.device = self.device()});
}

nb::object operate(Binary function, const Tensor& self, nb::handle other, bool reflected) {
  // A tensor is used as it is, and not through a copy, so that it is this variable which may get evaluated.
  const Tensor* given = nullptr;
  std::optional<Tensor> made;
  if (other.is_none() || !nb::try_cast(other, given, false)) made = beside(self, other);
  if (given == nullptr && !made) return not_implemented();
  const Tensor& operand = given != nullptr ? *given : *made;
  return nb::cast(reflected ? function(operand, self) : function(self, operand));
}

Index index_of(const Tensor& self, nb::handle item) {
  if (item.is_none()) return new_axis;
  if (item.is(Py_Ellipsis)) return ellipsis;
  if (nb::isinstance<Tensor>(item)) return nb::cast<const Tensor&>(item);
  if (nb::isinstance<nb::bool_>(item)) return Tensor(item.is(Py_True));
  if (nb::isinstance<nb::slice>(item)) {
    const auto part = [&](const char* name) -> std::optional<Size> {
      const nb::object value = item.attr(name);
      if (value.is_none()) return std::nullopt;
      if (Size size; load(value, size)) return size;
      throw TypeError(
          "the parts of a slice are integers. In a jitted function, pass one as an int and not as a tensor.");
    };
    return Slice{part("start"), part("stop"), part("step").value_or(1).value()};
  }
  const bool sequence = nb::isinstance<nb::list>(item) || nb::isinstance<nb::tuple>(item);
  if (Size position; !sequence && load(item, position)) return position;
  if (!sequence && !is_array_like(item)) {
    throw IndexError("an index is made of integers, slices, None, ... and arrays, not of " +
                     std::string(nb::inst_name(item).c_str()));
  }
  const bool is_empty = sequence && nb::len(item) == 0;
  return as_tensor(item, {is_empty ? std::optional(DType::Int64) : std::nullopt, self.device()});
}

std::vector<Index> indices_of(const Tensor& self, nb::handle key) {
  if (!nb::isinstance<nb::tuple>(key)) return {index_of(self, key)};
  std::vector<Index> indices;
  for (const nb::handle item : key) indices.push_back(index_of(self, item));
  return indices;
}

Tensor value_for(const Tensor& self, nb::handle value) {
  if (Operand operand; !value.is_none() && operand.load(value)) return operand;
  return as_tensor(value, {self.dtype(), self.device()});
}

template <class T>
nb::object read_item(const Tensor& x) {
  T value{};
  {
    const ReleaseGil waiting;
    value = x.item<T>();
  }
  return nb::cast(value);
}

std::int64_t length_of(const Tensor& x) {
  if (x.ndim() == 0) throw TypeError("a tensor without axes has no length");
  return x.shape(0).value();
}

/// A comparison of sizes is a bool if their bounds decide it, and otherwise a run-time number.
nb::object compare(Binary function, const Size& size, nb::handle other) {
  Size whole;
  if (nb::isinstance<Tensor>(other) || !load(other, whole)) return operate(function, size, other, false);
  const Tensor result = function(size - whole, 0);
  const ir::Node known = ir::simplify(result.node());
  return known.min() == known.max() ? nb::cast(known.min() != 0) : nb::cast(result);
}

void bind_size(nb::module_& core) {
  nb::class_<RunTimeSize> size(core, "Size",
                               "An integer that is known only when a jitted function is called: a dynamic extent, an "
                               "int argument, or arithmetic on them.");
  for (const Operator& each : kArithmetic) {
    for (const bool reflected : {false, true}) {
      size.def(special(reflected ? "r" : "", each.name).c_str(),
               [each, reflected](const RunTimeSize& self, nb::handle other) {
                 Size whole;
                 if (each.of_sizes == nullptr || nb::isinstance<Tensor>(other) || !load(other, whole)) {
                   return operate(each.function, self.size, other, reflected);
                 }
                 return to_python(reflected ? each.of_sizes(whole, self.size) : each.of_sizes(self.size, whole));
               });
    }
  }
  for (const Operator& each : kComparisons) {
    size.def(
        special("", each.name).c_str(),
        [each](const RunTimeSize& self, nb::handle other) { return compare(each.function, self.size, other); },
        "other"_a.none());
  }
  core.def("_greater_size", [](const Size& a, const Size& b) { return a.at_least(b); });
  core.def("_lesser_size", [](const Size& a, const Size& b) { return a.at_most(b); });
  size.def("__neg__", [](const RunTimeSize& self) { return -self.size; });
  size.def("__bool__", [](const RunTimeSize& self) {
    return self.size.min() > 0 || self.size.max() < 0 || self.size.value() != 0;
  });
  size.def("__index__", [](const RunTimeSize& self) { return self.size.value(); });
  size.def("__hash__", [](const RunTimeSize& self) { return self.size.node().hash() >> 2; });
  size.def("__repr__", [](const RunTimeSize& self) { return to_string(self.size); });
}

void bind_operators(nb::class_<Tensor>& tensor) {
  for (const Operator& each : kArithmetic) {
    const Binary function = each.function;
    for (const bool reflected : {false, true}) {
      tensor.def(special(reflected ? "r" : "", each.name).c_str(),
                 [=](const Tensor& self, nb::handle other) { return operate(function, self, other, reflected); });
    }
    tensor.def(special("i", each.name).c_str(), [=](nb::handle_t<Tensor> self, nb::handle other) {
      auto& target = nb::cast<Tensor&>(self);
      nb::object result = operate(function, target, other, false);
      // Python's numbers are immutable, and so are their stand-ins.
      if (result.is(Py_NotImplemented) || target.is_number()) return result;
      assign_result(target, nb::cast<const Tensor&>(result));
      return nb::borrow<nb::object>(self);
    });
  }
  for (const Operator& each : kComparisons) {
    tensor.def(
        special("", each.name).c_str(),
        [each](const Tensor& self, nb::handle other) { return operate(each.function, self, other, false); },
        "other"_a.none());
  }
  tensor.def("__neg__", &negative)
      .def("__pos__", &positive)
      .def("__abs__", &pellucid::abs)
      .def("__invert__", &bitwise_invert);
  tensor.def(
      "__getitem__", [](const Tensor& self, nb::handle key) { return self.get(indices_of(self, key)); },
      "key"_a.none());
  tensor.def(
      "__setitem__",
      [](Tensor& self, nb::handle key, nb::handle value) { self.set(indices_of(self, key), value_for(self, value)); },
      "key"_a.none(), "value"_a);
}

void bind_conversions(nb::class_<Tensor>& tensor) {
  tensor.def("item", &item_of, "The only element, as a Python number.");
  tensor.def("__bool__", [](const Tensor& self) { return read_item<bool>(self); });
  tensor.def("__float__", [](const Tensor& self) { return read_item<double>(self); });
  tensor.def("__int__", [](const Tensor& self) { return nb::int_(item_of(self)); });
  tensor.def("__index__", [](const Tensor& self) {
    if (!is_integer(self.dtype()) || self.ndim() != 0)
      throw TypeError("only an integer tensor without axes is an index");
    return item_of(self);
  });
  tensor.def("__len__", &length_of);
  tensor.def("__iter__", [](nb::handle_t<Tensor> self) {
    const nb::object positions = helper("builtins", "range")(length_of(nb::cast<const Tensor&>(self)));
    return helper("builtins", "map")(self.attr("__getitem__"), positions);
  });
  tensor.def("__copy__", [](const Tensor& self) { return self; });
  tensor.def("__deepcopy__", [](const Tensor& self, nb::handle /*memo*/) { return self; });
}

}  // namespace

nb::object item_of(const Tensor& x) {
  const DType dtype = x.dtype();
  if (dtype == DType::Bool) return read_item<bool>(x);
  if (is_float(dtype)) return read_item<double>(x);
  return is_signed(dtype) ? read_item<std::int64_t>(x) : read_item<std::uint64_t>(x);
}

void bind_tensor(nb::module_& core) {
  nb::enum_<Scatter>(core, "_Scatter")
      .value("sum", Scatter::Add)
      .value("prod", Scatter::Multiply)
      .value("amax", Scatter::Max)
      .value("amin", Scatter::Min);
  core.def("_scatter", [](const Tensor& x, nb::handle key, const Tensor& values, Scatter how) {
    return scatter(x, indices_of(x, key), values, how);
  });
  bind_size(core);
  nb::class_<Tensor> tensor(core, "Tensor", nb::is_weak_referenceable(),
                            "A lazy array. Operations build a graph, which runs when a value is read. Writing to a "
                            "tensor changes that tensor alone.");
  tensor.def_prop_ro("shape", [](const Tensor& self) { return to_python(self.shape()); }, "The extent of each axis.");
  tensor.def_prop_ro("ndim", &Tensor::ndim, "The number of axes.");
  tensor.def_prop_ro("size", &Tensor::size, "The number of elements.");
  tensor.def_prop_ro("dtype", &Tensor::dtype, "The type of the elements.");
  tensor.def_prop_ro("device", &Tensor::device, "The name of the device.");
  tensor.def_prop_ro("T", &Tensor::T, "With all axes reversed.");
  tensor.def_prop_ro("mT", &Tensor::mT, "With the last two axes swapped.");
  tensor.def(
      "to", [](const Tensor& self, const DeviceArgument& device) { return self.to(device.name); }, "device"_a,
      nb::call_guard<ReleaseGil>(), "The same values on another device.");
  tensor.def(
      "to_device",
      [](nb::handle self, nb::handle device, nb::handle stream) {
        if (!stream.is_none()) throw ValueError("to_device: each device has a stream of its own, so it takes none");
        return self.attr("to")(device);
      },
      "device"_a, nb::kw_only(), "stream"_a = nb::none(), "The standard's name for `to`.");
  tensor.def(
      "astype",
      [](const Tensor& self, const DTypeArgument& to) { return astype(self, to.dtype.value_or(self.dtype())); },
      "dtype"_a, "The values converted to another type.");
  tensor.def(
      "reshape",
      [](const Tensor& self, const nb::args& shape) {
        ShapeArgument extents;
        if (!load(shape.size() == 1 ? shape[0] : nb::handle(shape), extents))
          throw TypeError("reshape: takes integers");
        return reshape(self, extents.shape);
      },
      "The elements in another shape. One extent may be -1.");
  tensor.def(
      "assign", [](Tensor& self, nb::handle value) { self = value_for(self, value); }, "value"_a,
      "Replaces the value, of whatever shape and type. Jitted functions that captured this tensor see the new one.");
  tensor.def("_retire", &Tensor::retire).def("_is_alias_of", &Tensor::is_alias_of);
  tensor.def("_alias", [](Tensor& self, const Tensor& other) { self.alias(other); });
  bind_operators(tensor);
  bind_conversions(tensor);
  bind_exchange(core, tensor);

  core.def("_eval", [](const std::vector<const Tensor*>& tensors) { eval(tensors); }, nb::call_guard<ReleaseGil>());
}

}  // namespace pellucid::python
