#include "bindings.h"
#include "gil.h"
#include "pellucid/tensor/tune.h"

namespace pellucid::python {
namespace {

void bind_tune(nb::module_& core) {
  nb::class_<Trial>(core, "Trial", "One plan that the tuner tried.")
      .def_ro("plan", &Trial::plan)
      .def_ro("rank", &Trial::rank)
      .def_ro("seconds", &Trial::seconds)
      .def_ro("dropped", &Trial::dropped);
  nb::class_<TunedKernel>(core, "TunedKernel", "What the tuner found for one kernel. Times are those of one launch.")
      .def_ro("kernel", &TunedKernel::kernel)
      .def_ro("ops", &TunedKernel::ops)
      .def_ro("launches", &TunedKernel::launches)
      .def_ro("candidates", &TunedKernel::candidates)
      .def_ro("plan_before", &TunedKernel::plan_before)
      .def_ro("plan", &TunedKernel::plan)
      .def_ro("seconds_before", &TunedKernel::seconds_before)
      .def_ro("seconds", &TunedKernel::seconds)
      .def_ro("trials", &TunedKernel::trials);
  const auto text = [](const TuneReport& self) { return to_text(self); };
  nb::class_<TuneReport>(core, "TuneReport", "What `tune` found. Print it to see each kernel.")
      .def_ro("kernels", &TuneReport::kernels)
      .def_ro("seconds", &TuneReport::seconds)
      .def_ro("interrupted", &TuneReport::interrupted)
      .def_prop_ro("speedup", &TuneReport::speedup)
      .def("__str__", text)
      .def("__repr__", text);

  // An exception that is raised in the callback, or by a signal's handler, ends the search and is raised after it.
  core.def("_tune", [](const BoundGraph& graph, double budget, const nb::callable& progress) {
    std::exception_ptr raised;
    const auto ask = [&](double spent, const TunedKernel& kernel) {
      const AcquireGil locked;
      try {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        return !progress(progress_line(spent, kernel)).is(Py_False);
      } catch (const nb::python_error&) {
        raised = std::current_exception();
        return false;
      }
    };
    TuneReport report = [&] {
      const ReleaseGil unlocked;
      return tune(graph, {budget, ask});
    }();
    if (raised) std::rethrow_exception(raised);
    return report;
  });
  core.def("_choose_plans", [](const BoundGraph& graph, const nb::callable& choose) {
    choose_plans(graph.outputs, *graph.device, graph.options,
                 [&](const std::vector<std::string>& plans) { return nb::cast<std::string>(choose(plans)); });
  });
  core.def("_pin_plans", &pin_plans);
  core.def("_check_plans_path", &check_plans_path);
  core.def("_save_plans", &save_plans);
  core.def("clear_plans", &clear_plans, "Goes back to the default plans.");
}

const Binding binding(bind_tune);

}  // namespace
}  // namespace pellucid::python
