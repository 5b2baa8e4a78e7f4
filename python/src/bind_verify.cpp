#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/tensor/names.h"
#include "pellucid/tensor/verify.h"

namespace pellucid::python {
namespace {

void bind_verify(nb::module_& core) {
  nb::class_<KernelCheck>(core, "KernelCheck", "One launch, held against the oracle.")
      .def_ro("kernel", &KernelCheck::kernel)
      .def_ro("ops", &KernelCheck::ops)
      .def_ro("origins", &KernelCheck::origins)
      .def_prop_ro(
          "status", [](const KernelCheck& self) { return name_of(self.status); }, "right, wrong or unchecked.")
      .def_ro("mode", &KernelCheck::mode)
      .def_ro("elements", &KernelCheck::elements)
      .def_ro("compared", &KernelCheck::compared)
      .def_ro("unchecked", &KernelCheck::unchecked)
      .def_ro("error", &KernelCheck::error)
      .def_ro("bound", &KernelCheck::bound)
      .def_ro("detail", &KernelCheck::detail)
      .def_ro("makes_nan", &KernelCheck::makes_nan)
      .def("__repr__", [](const KernelCheck& self) {
        return "<KernelCheck " + self.kernel + ": " + std::string(name_of(self.status)) + ">";
      });

  const auto text = [](const VerifyReport& self) { return to_text(self); };
  nb::class_<VerifyReport>(core, "VerifyReport", "What `verify` found. Print it to see each kernel.")
      .def_prop_ro("ok", &VerifyReport::ok)
      .def_ro("kernels", &VerifyReport::kernels)
      .def_prop_ro("first_wrong", &VerifyReport::first_wrong)
      .def_prop_ro("first_nan", &VerifyReport::first_nan)
      .def("__str__", text)
      .def("__repr__", text);

  core.def(
      "_verify",
      [](const BoundGraph& graph, std::optional<double> budget) {
        return verify(graph, budget ? VerifyOptions{*budget} : VerifyOptions{});
      },
      "graph"_a, "budget"_a.none(), nb::call_guard<ReleaseGil>());
  core.def("_oracle_results", [](const BoundGraph& graph) {
    nb::list results;
    for (const interp::Array& each : oracle_results(graph)) {
      results.append(nb::make_tuple(each.dtype, each.shape, nb::bytes(each.bytes.data(), each.bytes.size()),
                                    nb::bytes(each.radii.data(), each.radii.size() * sizeof(double))));
    }
    return results;
  });
  const auto close = [](nb::handle self) { nb::inst_destruct(self); };
  nb::class_<CheckNans>(core, "_CheckNans").def(nb::init<>()).def("close", close);
  nb::class_<NameScope>(core, "_NameScope").def(nb::init<std::string_view>()).def("close", close);
}

const Binding binding(bind_verify);

}  // namespace
}  // namespace pellucid::python
