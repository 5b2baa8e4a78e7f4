#include <nanobind/stl/map.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/nn/distributed.h"

namespace pellucid::python {
namespace {

using distributed::Combine;
using Devices = std::vector<DeviceArgument>;
using Waits = nb::call_guard<ReleaseGil>;

Combine combine_named(const std::string& op, const std::string& name) {
  if (name == "sum") return Combine::Sum;
  if (name == "mean") return Combine::Mean;
  if (name == "max") return Combine::Max;
  if (name == "min") return Combine::Min;
  throw ValueError(op + ": the op is 'sum', 'mean', 'max' or 'min', not '" + name + "'");
}

std::vector<std::string> names_of(const Devices& devices) {
  std::vector<std::string> names;
  for (const DeviceArgument& device : devices) names.push_back(device.name);
  return names;
}

void bind_sharding(nb::module_& module) {
  using distributed::Sharding;
  nb::class_<Sharding>(module, "Sharding", "Where the elements of a tensor lie.")
      .def_ro("devices", &Sharding::devices)
      .def_ro("axis", &Sharding::axis, "None if each device has the whole tensor.")
      .def_ro("blocks", &Sharding::blocks, "How many blocks along the axis each device has. They take turns.")
      .def(
          "__eq__", [](const Sharding& self, const Sharding& other) { return self == other; }, nb::is_operator())
      .def("__repr__", [](const Sharding& self) {
        return nb::str("Sharding(devices={}, axis={}, blocks={})").format(self.devices, self.axis, self.blocks);
      });
  module.def(
      "replicate", [](const Tensor& x, const Devices& devices) { return distributed::replicate(x, names_of(devices)); },
      "x"_a, "devices"_a, Waits(), "`x`, whole on each of the devices.");
  module.def(
      "shard",
      [](const Tensor& x, const Devices& devices, int axis) { return distributed::shard(x, names_of(devices), axis); },
      "x"_a, "devices"_a, "axis"_a = 0, Waits(), "`x`, with an equal piece along the axis on each of the devices.");
  module.def("place_like", &distributed::place_like, "x"_a, "other"_a, Waits(),
             "`x`, on the devices of a tensor of the same shape and sharded as that is.");
  module.def("sharding_of", &distributed::sharding_of, "x"_a, Waits(),
             "How the tensor lies, or will once it is computed. It is not known inside a jitted function.");
  module.def("pieces", &distributed::pieces, "x"_a, Waits(), "What each device holds, as a tensor on that device.");
}

void bind_processes(nb::module_& module) {
  module.def("rank", &distributed::rank, Waits(), "The number of this process in its job.");
  module.def("world_size", &distributed::world_size, Waits(), "How many processes the job has.");
  module.def("local_rank", &distributed::local_rank, Waits(), "The rank among the processes of this machine.");
  module.def("local_device", &distributed::local_device, Waits(),
             "The default device or, if that is one of several GPUs, the one for this local rank.");
  module.def("barrier", &distributed::barrier, Waits(), "Returns when all processes have called it.");
  module.def(
      "all_reduce",
      [](const Tensors& tensors, const std::string& op, std::int64_t bytes) {
        return distributed::all_reduce(tensors, combine_named("all_reduce", op), {bytes});
      },
      Waits());
  module.def("all_gather", &distributed::all_gather, "x"_a, "axis"_a = 0, Waits(),
             "The processes' tensors, joined along the axis in the order of their ranks.");
  module.def(
      "reduce_scatter",
      [](const Tensor& x, const std::string& op, int axis) {
        return distributed::reduce_scatter(x, combine_named("reduce_scatter", op), axis);
      },
      "x"_a, "op"_a = "sum", "axis"_a = 0, Waits(), "This rank's piece, along the axis, of what `all_reduce` gives.");
  module.def("broadcast", &distributed::broadcast, "x"_a, "root"_a = 0, Waits(), "The root's tensor.");
  module.def(
      "average_gradients",
      [](const nn::Module& model, const nn::StateDict& gradients, std::int64_t bytes) {
        return distributed::average_gradients(model, gradients, {bytes});
      },
      Waits());
  module.def("broadcast_state", &distributed::broadcast_state, Waits());
  module.attr("BUCKET_BYTES") = distributed::BucketOptions{}.bytes;
}

void bind_distributed(nb::module_& core) {
  nb::module_ module = core.def_submodule("_distributed");
  bind_sharding(module);
  bind_processes(module);
}

const Binding binding(bind_distributed);

}  // namespace
}  // namespace pellucid::python
