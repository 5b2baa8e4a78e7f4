#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <array>
#include <list>

#include "bindings.h"
#include "gil.h"
#include "pellucid/tensor/graph.h"
#include "pellucid/tensor/jit.h"

namespace pellucid::python {
namespace {

/// Turns a container that holds itself into Python's RecursionError.
struct Descent {
  Descent() {
    if (Py_EnterRecursiveCall(" in the arguments or results of a jitted function") != 0) throw nb::python_error();
  }
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { Py_LeaveRecursiveCall(); }
};

bool is_sequence(nb::handle tree) {
  if (PyList_CheckExact(tree.ptr()) != 0 || PyTuple_CheckExact(tree.ptr()) != 0) return true;
  return nb::isinstance<nb::tuple>(tree) && nb::hasattr(tree, "_fields");
}

/// The same lists, tuples and dicts over other leaves. `made` gets each new list and dict, after those inside it.
template <class Leaf>
nb::object map_tree(nb::handle tree, const Leaf& leaf, nb::list* made = nullptr) {  // NOLINT(misc-no-recursion)
  const bool is_dict = nb::isinstance<nb::dict>(tree);
  if (!is_dict && !is_sequence(tree)) return leaf(tree);
  const Descent descent;
  nb::object result;
  if (is_dict) {
    result = PyDict_CheckExact(tree.ptr()) != 0 ? nb::dict() : helper("copy", "copy")(tree);
    for (const auto [key, value] : nb::borrow<nb::dict>(tree)) result[key] = map_tree(value, leaf, made);
  } else {
    nb::list items;
    for (const nb::handle item : tree) items.append(map_tree(item, leaf, made));
    if (nb::isinstance<nb::tuple>(tree))
      return PyTuple_CheckExact(tree.ptr()) != 0 ? nb::tuple(items) : tree.type()(*items);
    result = items;
  }
  if (made != nullptr) made->append(result);
  return result;
}

template <class T>
nb::handle type_of() {
  static const nb::handle type = nb::type<T>();
  return type;
}

/// What stands for a tensor, a number and an integer in the tree that a capture keeps of its results.
nb::handle tensor_mark() { return type_of<Tensor>(); }
nb::handle number_mark() { return reinterpret_cast<PyObject*>(&PyFloat_Type); }
nb::handle integer_mark() { return type_of<RunTimeSize>(); }

/// As nb::cast, without its search for the type.
nb::object wrapped(Tensor&& tensor) {
  nb::object object = nb::inst_alloc(type_of<Tensor>());
  new (nb::inst_ptr<Tensor>(object)) Tensor(std::move(tensor));
  nb::inst_mark_ready(object);
  return object;
}

/// The arguments of one call as a JitCache takes them.
class Flat {
 public:
  Flat(nb::handle owner, std::size_t expected) : owner_(owner) { arguments.reserve(expected); }

  std::vector<JitCache::Argument> arguments;
  std::string key;
  std::vector<nb::object> containers;  ///< The lists and dicts, in the order in which map_tree makes their copies.
  std::string leaves;                  ///< For each leaf, 't' for a tensor, 'i' for an integer, or 's' if static.

  void add(nb::handle tree, int position, bool is_static) {  // NOLINT(misc-no-recursion)
    if (!is_static && (tree.type().is(tensor_mark()) || nb::isinstance<Tensor>(tree))) {
      auto* tensor = nb::inst_ptr<Tensor>(tree);
      add_leaf('t', {position, tensor, tensor});
    } else if (nb::isinstance<nb::dict>(tree) || is_sequence(tree)) {
      add_container(tree, position, is_static);
    } else if (is_static || !add_value(tree, position)) {
      leaves.push_back('s');
      add_static(tree);
    }
  }

  void add_static(nb::handle value) {
    if (value.is_none() || nb::isinstance<nb::bool_>(value)) {
      key += value.is_none() ? "N" : (value.is(Py_True) ? "T" : "F");
    } else if (PyUnicode_CheckExact(value.ptr()) != 0) {
      const auto text = nb::cast<std::string>(value);
      key.append(std::to_string(text.size())).append(":").append(text);
    } else {
      key.append("#").append(std::to_string(nb::cast<std::int64_t>(owner_.attr("_static_key")(value)))).append(";");
    }
  }

 private:
  void add_leaf(char kind, const JitCache::Argument& argument) {
    key += kind;
    leaves.push_back(kind);
    arguments.push_back(argument);
  }

  void add_container(nb::handle tree, int position, bool is_static) {  // NOLINT(misc-no-recursion)
    const Descent descent;
    const bool is_dict = nb::isinstance<nb::dict>(tree);
    const bool is_list = nb::isinstance<nb::list>(tree);
    if (!is_list && PyTuple_CheckExact(tree.ptr()) == 0 && PyDict_CheckExact(tree.ptr()) == 0) add_static(tree.type());
    key += is_dict ? '{' : (is_list ? '[' : '(');
    if (is_dict) {
      for (const auto [name, value] : nb::borrow<nb::dict>(tree)) {
        add_static(name);
        add(held_.emplace_back(nb::borrow(value)), position, is_static);
      }
    } else {
      for (const nb::handle item : tree) add(held_.emplace_back(nb::borrow(item)), position, is_static);
    }
    key += ')';
    if (is_dict || is_list) containers.push_back(nb::borrow(tree));
  }

  bool add_value(nb::handle value, int position) {
    if (value.is_none() || nb::isinstance<nb::bool_>(value)) return false;
    if (std::int64_t whole = 0; PyLong_CheckExact(value.ptr()) != 0 && nb::try_cast(value, whole)) {
      add_leaf('i', {.position = position, .integer = whole});
    } else if (nb::isinstance<nb::float_>(value)) {
      add_leaf('t', {position, &made_.emplace_back(nb::cast<double>(value))});
    } else if (PyType_Check(value.ptr()) != 0 || !nb::hasattr(value, "__array__")) {
      return false;
    } else if (!nb::hasattr(value, "__len__")) {
      return add_value(value.attr("item")(), position);
    } else {
      const auto has_device = [](const JitCache::Argument& argument) { return argument.writable != nullptr; };
      const auto first = std::ranges::find_if(arguments, has_device);
      const TensorOptions options{.device = first != arguments.end() ? first->tensor->device() : ""};
      add_leaf('t', {position, &made_.emplace_back(as_tensor(value, options))});
    }
    return true;
  }

  nb::handle owner_;
  std::vector<nb::object> held_;  // Another thread may change a container while the call runs without the GIL.
  std::list<Tensor> made_;
};

/// The base class of a jitted function. `owner` is the whole object, with the methods that are written in Python.
class Function {
 public:
  Function(JitOptions options, std::vector<int> statics, std::map<std::string, int> positions)
      : cache_(std::move(options)), statics_(std::move(statics)), positions_(std::move(positions)) {}

  /// `kwargs` may be null.
  nb::object call(nb::handle owner, nb::handle args, nb::handle kwargs) {
    Flat flat(owner, PyTuple_GET_SIZE(args.ptr()));
    std::optional<JitCache::Values> results;
    if (!is_capturing()) {
      with_body(owner, args, kwargs, flat,
                [&](const JitCache::Body& body) { results = cache_.call(flat.arguments, flat.key, body); });
    }
    if (!results) {
      const StaysAtExit stays;
      nb::object plain = nb::steal(PyObject_Call(nb::getattr(owner, "__wrapped__").ptr(), args.ptr(), kwargs.ptr()));
      if (!plain) throw nb::python_error();
      return plain;
    }

    auto tensor = results->tensors.begin();
    auto integer = results->integers.begin();
    const auto value_of = [&](nb::handle leaf) -> nb::object {
      if (leaf.is(integer_mark())) return to_python(*integer++);
      if (leaf.is(number_mark())) return item_of(*tensor++);
      return leaf.is(tensor_mark()) ? wrapped(std::move(*tensor++)) : nb::borrow(leaf);
    };
    auto* const structure = static_cast<PyObject*>(results->structure.get());
    nb::object result = map_tree(PyTuple_GET_ITEM(structure, 0), value_of);
    for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(structure); ++i) {
      const nb::object change = map_tree(PyTuple_GET_ITEM(structure, i), value_of);
      flat.containers.at(nb::cast<std::size_t>(change[0]))[change[1]] = change[2];
    }
    return result;
  }

  void compile(nb::handle owner, const nb::tuple& args, const nb::dict& kwargs) {
    Flat flat(owner, args.size());
    with_body(owner, args, kwargs, flat, [&](const JitCache::Body& body) {
      cache_.call(flat.arguments, flat.key, body, JitCache::Mode::Compile);
    });
  }

  BoundGraph bind(nb::handle owner, const nb::tuple& args, const nb::dict& kwargs) {
    Flat flat(owner, args.size());
    BoundGraph graph;
    with_body(owner, args, kwargs, flat,
              [&](const JitCache::Body& body) { graph = cache_.bind(flat.arguments, flat.key, body); });
    return graph;
  }

 private:
  /// Flattens the arguments, and calls `use` without the GIL.
  template <class Use>
  void with_body(nb::handle owner, nb::handle args, nb::handle kwargs, Flat& flat, const Use& use) {
    const auto add = [&](nb::handle value, int position) {
      flat.add(value, position, std::ranges::count(statics_, position) != 0);
    };
    for (int i = 0; i < PyTuple_GET_SIZE(args.ptr()); ++i) add(PyTuple_GET_ITEM(args.ptr(), i), i);
    // A caller may hand over a dict of its own, which another thread could change.
    const nb::object named = kwargs ? nb::steal(PyDict_Copy(kwargs.ptr())) : nb::object();
    if (kwargs && !named) throw nb::python_error();
    if (named) {
      for (const auto [name, value] : nb::borrow<nb::dict>(named)) {
        const auto known = positions_.find(nb::cast<std::string>(name));
        flat.key += '=';
        flat.add_static(name);
        add(value, known != positions_.end() ? known->second : -1);
      }
    }
    const auto body = [&](JitCache::Values& stand_ins) { return trace(owner, args, named, flat, stand_ins); };
    const ReleaseGil running;
    use(std::cref(body));
  }

  static JitCache::Values trace(nb::handle owner, nb::handle args, nb::handle kwargs, const Flat& flat,
                                JitCache::Values& stand_ins) {
    const AcquireGil tracing;
    auto kind = flat.leaves.begin();
    auto tensor = stand_ins.tensors.begin();
    auto integer = stand_ins.integers.begin();
    const auto stand_in = [&](nb::handle leaf) {
      if (kind == flat.leaves.end()) throw ValueError("jit: another thread changed an argument during the call");
      const char what = *kind++;
      if (what != 't') return what == 'i' ? to_python(*integer++) : nb::borrow(leaf);
      Tensor alias;
      alias.alias(*tensor++);
      return nb::cast(std::move(alias));
    };
    nb::list containers;
    const nb::object positional = map_tree(args, stand_in, &containers);
    nb::dict named;
    for (const auto [name, value] : kwargs ? nb::borrow<nb::dict>(kwargs) : nb::dict())
      named[name] = map_tree(value, stand_in, &containers);

    JitCache::Values results;
    nb::object tree = map_tree(call_python(owner.attr("_trace"), positional, named, containers), [&](nb::handle leaf) {
      if (nb::isinstance<Tensor>(leaf)) {
        results.tensors.push_back(nb::cast<const Tensor&>(leaf));
        return nb::borrow(results.tensors.back().is_number() ? number_mark() : tensor_mark());
      }
      if (!nb::isinstance<RunTimeSize>(leaf)) return owner.attr("_constant_result")(leaf);
      results.integers.push_back(nb::cast<Size>(leaf));
      return nb::borrow(integer_mark());
    });
    results.structure = std::shared_ptr<void>(tree.release().ptr(), [](void* object) {
      const AcquireGil dropping;
      nb::handle(static_cast<PyObject*>(object)).dec_ref();
    });
    return results;
  }

  JitCache cache_;
  std::vector<int> statics_;
  std::map<std::string, int> positions_;
};

/// The type's own slot, since a method's way through Python and nanobind takes as long as a small kernel's whole call.
PyObject* call_function(PyObject* self, PyObject* args, PyObject* kwargs) noexcept {
  try {
    if (!nb::inst_ready(self)) throw TypeError("jit: the function was never initialised");
    return nb::inst_ptr<Function>(self)->call(self, args, kwargs).release().ptr();
  } catch (...) {
    // Only a function of nanobind's translates an exception.
    const std::exception_ptr thrown = std::current_exception();
    return PyObject_CallNoArgs(nb::cpp_function([&] { std::rethrow_exception(thrown); }).ptr());
  }
}

void bind_numerics(nb::module_& core) {
  nb::class_<NumericsScope>(core, "_NumericsScope")
      .def("__init__",
           [](NumericsScope* self, bool tf32, bool narrow_fp16, bool narrow_bf16, bool flush, bool deterministic) {
             const auto width = [](bool narrow) { return narrow ? Accumulate::Narrow : Accumulate::Wide; };
             new (self) NumericsScope({tf32, width(narrow_fp16), width(narrow_bf16), flush, deterministic});
           })
      .def("close", [](nb::handle self) { nb::inst_destruct(self); });
  core.def("_current_numerics", [] {
    const Numerics policy = current_numerics();
    return std::tuple(policy.tf32, policy.fp16_accumulate == Accumulate::Narrow,
                      policy.bf16_accumulate == Accumulate::Narrow, policy.flush_denormals, policy.deterministic);
  });
}

void bind_jit(nb::module_& core) {
  nb::class_<Dim>(core, "Dim",
                  "Names a size that may change between calls of a jitted function without recompiling it.")
      .def(nb::init<std::string, std::int64_t, std::int64_t, std::int64_t>(), "name"_a, nb::kw_only(),
           "min"_a = Dim().min, "max"_a = Dim().max, "multiple_of"_a = 1)
      .def_ro("name", &Dim::name)
      .def_ro("min", &Dim::min)
      .def_ro("max", &Dim::max)
      .def_ro("multiple_of", &Dim::multiple_of)
      .def("__repr__", [](const Dim& dim) {
        return nb::str("Dim({!r}, min={}, max={}, multiple_of={})").format(dim.name, dim.min, dim.max, dim.multiple_of);
      });
  [[maybe_unused]] const nb::class_<BoundGraph> graph(core, "_BoundGraph");
  static const std::array<PyType_Slot, 2> slots{{{Py_tp_call, reinterpret_cast<void*>(call_function)}, {0, nullptr}}};
  nb::class_<Function>(core, "_Function", nb::type_slots(slots.data()))
      .def(
          "__init__",
          [](Function* self, const std::string& name, const std::vector<std::tuple<int, std::optional<int>, Dim>>& dims,
             std::vector<int> statics, std::map<std::string, int> positions) {
            JitOptions options{.name = name};
            for (const auto& [argument, axis, dim] : dims) {
              if (axis) {
                options.dynamic.push_back({argument, *axis, dim});
              } else {
                options.integers.push_back({argument, dim});
              }
            }
            new (self) Function(std::move(options), std::move(statics), std::move(positions));
          })
      .def("_compile_for", &Function::compile)
      .def("_bind_to", &Function::bind);
  core.def("_is_capturing", &is_capturing);
  bind_numerics(core);
}

const Binding binding(bind_jit);

}  // namespace
}  // namespace pellucid::python
