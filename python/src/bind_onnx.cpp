#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/onnx/model.h"

namespace pellucid::python {
namespace {

using onnx::Model;
using onnx::ValueInfo;

nb::dict call(const Model& model, const nb::dict& given) {
  onnx::NamedTensors inputs;
  for (const auto [name, value] : given) {
    inputs.emplace(nb::str(name).c_str(), nb::isinstance<Tensor>(value) ? Tensor(nb::cast<const Tensor&>(value))
                                                                        : as_tensor(value, {.device = model.device()}));
  }
  const onnx::NamedTensors outputs = [&] {
    const ReleaseGil released;
    return model(inputs);
  }();
  nb::dict ordered;
  for (const ValueInfo& info : model.outputs()) ordered[info.name.c_str()] = Tensor(outputs.at(info.name));
  return ordered;
}

void bind_onnx(nb::module_& core) {
  nb::module_ module = core.def_submodule("_onnx");
  nb::class_<ValueInfo>(module, "ValueInfo", "An input or an output, as the file declares it.")
      .def_ro("name", &ValueInfo::name)
      .def_ro("dtype", &ValueInfo::dtype)
      .def_ro("shape", &ValueInfo::shape, "Numbers and names of dimensions, or None if the file does not say.")
      .def("__repr__", [](const ValueInfo& self) { return "<" + to_string(self) + ">"; });

  nb::class_<Model>(module, "Model", "A function from a dict of tensors or arrays to a dict of tensors.")
      .def("__call__", call, "inputs"_a)
      .def_prop_ro("inputs", &Model::inputs, nb::rv_policy::copy)
      .def_prop_ro("outputs", &Model::outputs, nb::rv_policy::copy)
      .def_prop_ro("device", &Model::device);

  module.def(
      "load",
      [](const nb::bytes& path, const DeviceArgument& device, const std::map<std::string, Dim>& dims, bool mmap) {
        onnx::LoadOptions options{.device = device.name, .mmap = mmap};
        for (const auto& [name, dim] : dims) options.dims.push_back({name, dim.min, dim.max, dim.multiple_of});
        const std::string file(path.c_str(), path.size());
        const ReleaseGil released;
        return onnx::load(file, options);
      },
      "path"_a, "device"_a.none(), "dims"_a, "mmap"_a);
}

const Binding binding(bind_onnx);

}  // namespace
}  // namespace pellucid::python
