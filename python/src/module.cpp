#include "bindings.h"

namespace pellucid::python {
namespace {

std::vector<void (*)(nb::module_&)>& bindings() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

/// Runs a conversion whose failure only means that the argument is of another kind.
template <class Convert>
bool attempt(const Convert& convert) noexcept {
  try {
    return convert();
  } catch (const std::exception&) {
    return false;
  }
}

/// Without importing NumPy: if nothing has, no object is one of its scalars.
bool is_numpy_scalar(nb::handle object) {
  const nb::handle numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  return numpy && nb::isinstance(object, numpy.attr("generic"));
}

template <class Kind>
void bind_error(nb::module_& core, const char* name, nb::handle base, PyObject* builtin, const char* doc) {
  const nb::object bases = builtin != nullptr ? nb::make_tuple(base, nb::handle(builtin)) : nb::make_tuple(base);
  PyObject* type = PyErr_NewExceptionWithDoc((std::string("pellucid.") + name).c_str(), doc, bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  core.attr(name) = nb::handle(type);
  const auto translate = [](const std::exception_ptr& thrown, void* python_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Kind& error) {
      const std::string_view text = error.what();
      const nb::object message = nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
      PyErr_SetObject(static_cast<PyObject*>(python_type), message.ptr());
    }
  };
  nb::register_exception_translator(translate, type);
}

void bind_errors(nb::module_& core) {
  bind_error<Error>(core, "Error", PyExc_Exception, nullptr, "The base of every error that Pellucid raises.");
  const nb::object base = core.attr("Error");
  bind_error<ValueError>(core, "ValueError", base, PyExc_ValueError, "An argument has a wrong value or shape.");
  bind_error<TypeError>(core, "TypeError", base, PyExc_TypeError, "An argument has a type that is not taken.");
  bind_error<IndexError>(core, "IndexError", base, PyExc_IndexError, "An index or an axis is out of range.");
  bind_error<MemoryError>(core, "MemoryError", base, PyExc_MemoryError, "A device or the host is out of memory.");
  bind_error<FileError>(core, "FileError", base, PyExc_OSError, "A file is missing, unreadable or malformed.");
  bind_error<DeviceError>(core, "DeviceError", base, PyExc_RuntimeError, "A device or its compiler has failed.");
  bind_error<InternalError>(core, "InternalError", base, PyExc_RuntimeError, "A bug in Pellucid.");
  // What a translator throws goes on to those that were registered before it.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const nb::cast_error&) {
      throw TypeError(
          "an argument, or what a function that was passed returned, has a type or value that is not taken");
    }
  });
}

void bind_dtypes(nb::module_& core) {
  nb::enum_<DType> dtypes(core, "DType", "The type of a tensor's elements.");
  for (int i = 0; i < static_cast<int>(DType::Index); ++i) {
    dtypes.value(std::string(name_of(static_cast<DType>(i))).c_str(), static_cast<DType>(i));
  }
  dtypes.export_values();
  dtypes.def_prop_ro("itemsize", &size_of, "The bytes of one element.");
  dtypes.def("__repr__", [](DType dtype) { return "pellucid." + std::string(name_of(dtype)); });
  dtypes.def("__str__", [](DType dtype) { return std::string(name_of(dtype)); });
}

}  // namespace

Binding::Binding(void (*bind)(nb::module_&)) { bindings().push_back(bind); }

nb::object helper(const char* module, const char* name) { return nb::module_::import_(module).attr(name); }

bool Operand::load(nb::handle object) noexcept {
  return attempt([&] {
    owner_ = nb::borrow(object);
    if (object.is_none() || nb::try_cast(object, given_, false)) return true;
    const bool plain = PyFloat_Check(object.ptr()) != 0 || PyLong_Check(object.ptr()) != 0;
    const nb::object number = !plain && is_numpy_scalar(object) ? object.attr("item")() : nb::borrow(object);
    std::int64_t whole = 0;
    std::uint64_t large = 0;
    if (PyBool_Check(number.ptr()) != 0) {
      made_ = number.is(Py_True);
    } else if (PyLong_Check(number.ptr()) != 0 && nb::try_cast(number, whole)) {
      made_ = whole;
    } else if (PyLong_Check(number.ptr()) != 0 && nb::try_cast(number, large)) {
      made_ = large;
    } else if (PyFloat_Check(number.ptr()) != 0 || PyLong_Check(number.ptr()) != 0) {
      made_ = nb::cast<double>(number);
    } else if (nb::isinstance<RunTimeSize>(number)) {
      made_ = nb::cast<const RunTimeSize&>(number).size;
    }
    return made_.defined();
  });
}

bool load(nb::handle object, Size& size) noexcept {
  if (nb::isinstance<RunTimeSize>(object)) {
    size = nb::inst_ptr<RunTimeSize>(object)->size;
    return true;
  }
  // One past the range is clamped, which is what a slice wants, and is too large for anything else.
  const Py_ssize_t value = PyNumber_AsSsize_t(object.ptr(), nullptr);
  size = value;
  if (value != -1 || PyErr_Occurred() == nullptr) return true;
  PyErr_Clear();
  return false;
}

bool load(nb::handle object, Axes& axes) noexcept {
  return attempt([&] {
    if (object.is_none()) return true;
    const bool several = PyTuple_Check(object.ptr()) != 0 || PyList_Check(object.ptr()) != 0;
    axes = several ? Axes(nb::cast<std::vector<int>>(object)) : Axes(nb::cast<int>(object));
    return true;
  });
}

bool load(nb::handle object, DeviceArgument& device) noexcept {
  return attempt([&] { return object.is_none() || nb::try_cast(nb::getattr(object, "name", object), device.name); });
}

bool load(nb::handle object, DTypeArgument& dtype) noexcept {
  return attempt([&] {
    if (object.is_none() || nb::try_cast(object, dtype.dtype, false)) return true;
    const nb::object name = nb::getattr(object, PyType_Check(object.ptr()) != 0 ? "__name__" : "name", object);
    dtype.dtype = dtype_named(nb::cast<std::string>(name));
    return dtype.dtype.has_value();
  });
}

bool load(nb::handle object, ShapeArgument& shape) noexcept {
  return attempt([&] {
    if (PyTuple_Check(object.ptr()) != 0 || PyList_Check(object.ptr()) != 0) return nb::try_cast(object, shape.shape);
    return load(object, shape.shape.emplace_back());
  });
}

nb::object to_python(const Size& size) {
  return size.is_constant() ? nb::cast(size.value()) : nb::cast(RunTimeSize{size});
}

nb::tuple to_python(const Shape& shape) { return nb::tuple(nb::cast(shape)); }

}  // namespace pellucid::python

NB_MODULE(_core, core) {
  using namespace pellucid::python;
  // Tensors in module globals rightly outlive the interpreter's last look at them.
  nb::set_leak_warnings(false);
  core.attr("__version__") = PELLUCID_VERSION;
  bind_errors(core);
  bind_dtypes(core);
  bind_tensor(core);
  bind_nn(core);
  for (const auto bind : bindings()) bind(core);
}
