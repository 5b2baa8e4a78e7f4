#include "bindings.h"
#include "pellucid/tensor/kernel.h"

namespace pellucid::python {
namespace {

using custom::Array;
using custom::Builder;
using custom::Combine;
using custom::Matrix;
using custom::Value;
using custom::Values;
using ir::Op;

Value value_of(nb::handle object) {
  if (nb::isinstance<Value>(object)) return nb::cast<const Value&>(object);
  if (nb::isinstance<custom::Variable>(object)) return nb::cast<const custom::Variable&>(object).get();
  if (nb::isinstance<RunTimeSize>(object)) return nb::cast<const RunTimeSize&>(object).size;
  Operand number;
  if (object.is_none() || !number.load(object))
    throw TypeError("kernel: a value or a number is needed, not a " +
                    nb::cast<std::string>(nb::type_name(object.type())));
  return static_cast<const Tensor&>(number);
}

Values values_of(nb::handle object) {
  if (!nb::isinstance<nb::tuple>(object) && !nb::isinstance<nb::list>(object)) return {value_of(object)};
  Values values;
  for (const nb::handle item : object) values.push_back(value_of(item));
  return values;
}

Combine combine_named(const std::string& name) {
  int number = 0;
  for (const char* known : {"add", "min", "max", "and", "or", "xor"}) {
    if (name == known) return static_cast<Combine>(number);
    ++number;
  }
  throw ValueError("kernel: values are combined by add, min, max, and, or or xor, not by '" + name + "'");
}

void bind_value(nb::module_& module) {
  nb::class_<Value> value(module, "Value", "A scalar of one thread of a kernel.");
  const std::pair<std::string, Op> arithmetic[]{{"add", Op::Add},     {"sub", Op::Sub},           {"mul", Op::Mul},
                                                {"truediv", Op::Div}, {"floordiv", Op::FloorDiv}, {"mod", Op::Mod},
                                                {"pow", Op::Pow},     {"and", Op::And},           {"or", Op::Or},
                                                {"xor", Op::Xor},     {"lshift", Op::Shl},        {"rshift", Op::Shr}};
  for (const auto& [name, op] : arithmetic) {
    value.def(("__" + name + "__").c_str(),
              [op = op](const Value& a, nb::handle b) { return Value::apply(op, {a, value_of(b)}); });
    value.def(("__r" + name + "__").c_str(),
              [op = op](const Value& a, nb::handle b) { return Value::apply(op, {value_of(b), a}); });
  }
  value.def("__lt__", [](const Value& a, nb::handle b) { return a < value_of(b); })
      .def("__le__", [](const Value& a, nb::handle b) { return a <= value_of(b); })
      .def("__gt__", [](const Value& a, nb::handle b) { return a > value_of(b); })
      .def("__ge__", [](const Value& a, nb::handle b) { return a >= value_of(b); })
      .def("__eq__", [](const Value& a, nb::handle b) { return a == value_of(b); })
      .def("__ne__", [](const Value& a, nb::handle b) { return a != value_of(b); })
      .def("__neg__", [](const Value& x) { return -x; })
      .def("__invert__", [](const Value& x) { return ~x; })
      .def("__abs__", [](const Value& x) { return abs(x); })
      .def("__bool__",
           [](const Value&) -> bool {
             throw TypeError(
                 "kernel: Python cannot branch on a value. Use k.when or k.where, and &, | and ~ for and, or and not.");
           })
      .def("__index__",
           [](const Value&) -> int { throw TypeError("kernel: Python cannot count to a value. Use k.loop."); })
      .def("__repr__", [](const Value& x) { return "<Value " + std::string(name_of(x.dtype())) + ">"; })
      .def_prop_ro(
          "dtype", [](const Value& x) { return x.dtype() == DType::Index ? std::nullopt : std::optional(x.dtype()); },
          "None for an index.")
      .def("astype", &Value::astype, "dtype"_a)
      .def("bitcast", &Value::bitcast, "dtype"_a);
  value.attr("__array_ufunc__") = nb::none();
  module.def("apply", [](const std::string& op, nb::handle operands) {
    return Value::apply(ir::op_named(op).value_or(Op::Const), values_of(operands));
  });
}

void bind_memory(nb::module_& module) {
  nb::class_<Array>(module, "Array", "A tensor, shared memory or registers, as a kernel sees it.")
      .def_prop_ro("shape", [](const Array& self) { return to_python(self.shape()); })
      .def_prop_ro("dtype", &Array::dtype)
      .def("__getitem__", [](const Array& self, nb::handle at) { return self.load(values_of(at)); })
      .def("__setitem__",
           [](const Array& self, nb::handle at, nb::handle value) { self.store(values_of(at), value_of(value)); })
      .def("__iter__",
           [](const Array&) { throw TypeError("kernel: Python cannot iterate over an array. Use k.loop."); })
      .def(
          "get",
          [](const Array& self, nb::handle at, nb::handle outside) {
            return self.load(values_of(at), value_of(outside));
          },
          "at"_a, "outside"_a = 0, "An element, or `outside` for an index outside its axis.")
      .def(
          "atomic",
          [](const Array& self, const std::string& how, nb::handle at, nb::handle value) {
            return self.atomic(combine_named(how), values_of(at), value_of(value));
          },
          "how"_a, "at"_a, "value"_a,
          "Combines an element with the value by add, min, max, and, or or xor, and gives its old value.")
      .def(
          "exchange",
          [](const Array& self, nb::handle at, nb::handle value) {
            return self.exchange(values_of(at), value_of(value));
          },
          "at"_a, "value"_a)
      .def(
          "compare_exchange",
          [](const Array& self, nb::handle at, nb::handle expected, nb::handle value) {
            return self.compare_exchange(values_of(at), value_of(expected), value_of(value));
          },
          "at"_a, "expected"_a, "value"_a);
  nb::class_<custom::Variable>(module, "Variable", "A scalar of one thread that can be assigned to.")
      .def_prop_rw("value", &custom::Variable::get,
                   [](const custom::Variable& self, nb::handle value) { self.set(value_of(value)); });
  nb::class_<Matrix>(module, "Matrix", "A matrix that a subgroup holds.")
      .def(
          "load",
          [](const Matrix& self, const Array& from, nb::handle at, bool transposed) {
            self.load(from, values_of(at), transposed);
          },
          "array"_a, "at"_a, "transposed"_a = false)
      .def(
          "store",
          [](const Matrix& self, const Array& to, nb::handle at, bool transposed) {
            self.store(to, values_of(at), transposed);
          },
          "array"_a, "at"_a, "transposed"_a = false)
      .def(
          "fill", [](const Matrix& self, nb::handle value) { self.fill(value_of(value)); }, "value"_a)
      .def("add_product", &Matrix::add_product, "a"_a, "b"_a);
}

void bind_builder(nb::module_& module) {
  nb::class_<Builder>(module, "Builder")
      .def(nb::init<>())
      .def("block", &Builder::block, "axis"_a = 0)
      .def("thread", &Builder::thread, "axis"_a = 0)
      .def_prop_ro("blocks", [](const Builder& k) { return to_python(k.blocks()); })
      .def_prop_ro("threads", [](const Builder& k) { return nb::tuple(nb::cast(k.threads())); })
      .def(
          "shared",
          [](const Builder& k, const ShapeArgument& shape, DType dtype) { return k.shared(shape.shape, dtype); },
          "shape"_a, "dtype"_a)
      .def(
          "registers",
          [](const Builder& k, const ShapeArgument& shape, DType dtype) { return k.registers(shape.shape, dtype); },
          "shape"_a, "dtype"_a)
      .def(
          "variable",
          [](const Builder& k, nb::handle initial, std::optional<DType> dtype) {
            return k.variable(value_of(initial), dtype);
          },
          "initial"_a, "dtype"_a = nb::none())
      .def("barrier", &Builder::barrier)
      .def_prop_ro("subgroup_size", &Builder::subgroup_size)
      .def("subgroup", &Builder::subgroup)
      .def("lane", &Builder::lane)
      .def("subgroup_barrier", &Builder::subgroup_barrier)
      .def(
          "shuffle",
          [](const Builder& k, nb::handle value, nb::handle lane) {
            return k.shuffle(value_of(value), value_of(lane));
          },
          "value"_a, "lane"_a)
      .def(
          "subgroup_reduce",
          [](const Builder& k, const std::string& how, nb::handle value) {
            return k.subgroup_reduce(combine_named(how), value_of(value));
          },
          "how"_a, "value"_a)
      .def(
          "subgroup_scan",
          [](const Builder& k, const std::string& how, nb::handle value) {
            return k.subgroup_scan(combine_named(how), value_of(value));
          },
          "how"_a, "value"_a)
      .def(
          "matrices",
          [](const Builder& k, int m, int n, int depth, DType operand, DType accumulator) {
            const custom::MatrixProduct product{m, n, depth, operand, accumulator};
            Matrix a = k.matrix_a(product);
            Matrix b = k.matrix_b(product);
            return nb::make_tuple(std::move(a), std::move(b), k.accumulator(product));
          },
          "m"_a, "n"_a, "k"_a, "operand"_a, "accumulator"_a,
          "The [m, k] a, the [k, n] b and the [m, n] accumulator of a product.")
      .def("_begin_loop", [](const Builder& k, nb::handle start, nb::handle stop,
                             nb::handle step) { return k.begin_loop(value_of(start), value_of(stop), value_of(step)); })
      .def("_begin_when", [](const Builder& k, nb::handle condition) { k.begin_when(value_of(condition)); })
      .def("_begin_otherwise", &Builder::begin_otherwise)
      .def("_end", &Builder::end);
}

void bind_kernel(nb::module_& core) {
  nb::module_ module = core.def_submodule("_custom");
  bind_value(module);
  bind_memory(module);
  bind_builder(module);
  module.def("call", [](const std::string& name, const nb::callable& body, const Tensors& inputs, const Tensors& out,
                        const ShapeArgument& blocks, const std::vector<int>& threads) {
    const auto trace = [&](const Builder& k) {
      std::vector<Array> arrays;
      for (int i = 0; i < std::ssize(inputs); ++i) arrays.push_back(k.input(i));
      for (int i = 0; i < std::ssize(out); ++i) arrays.push_back(k.output(i));
      body(arrays);
    };
    return kernel(name, trace)(inputs, {out, blocks.shape, threads});
  });
  module.def("is_number", &Tensor::is_number);
}

const Binding binding(bind_kernel);

}  // namespace
}  // namespace pellucid::python
