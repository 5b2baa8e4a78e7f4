#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/export/export.h"
#include "pellucid/models/model.h"
#include "pellucid/onnx/model.h"

namespace pellucid::python {
namespace {

using Names = std::vector<std::string>;
using Shapes = std::map<std::string, std::vector<std::pair<std::int64_t, std::int64_t>>>;

Exported write_export(nb::handle what, const std::string& output, const std::string& name, const Names& targets,
                      const Names& arguments, const Names& results, const Shapes& shapes) {
  ExportOptions options{output, name, targets, arguments, results};
  for (const auto& [input, ranges] : shapes) {
    std::vector<ExportOptions::Range>& own = options.shapes[input];
    for (const auto& [least, greatest] : ranges) own.push_back({least, greatest});
  }
  const auto* graph = nb::isinstance<BoundGraph>(what) ? nb::cast<const BoundGraph*>(what) : nullptr;
  const auto* file = nb::isinstance<onnx::Model>(what) ? nb::cast<const onnx::Model*>(what) : nullptr;
  const auto* model = graph == nullptr && file == nullptr ? nb::cast<const models::Model*>(what) : nullptr;
  const ReleaseGil compiling;
  if (graph != nullptr) return export_function(*graph, options);
  return file != nullptr ? export_model(*file, options) : export_model(*model, options);
}

void bind_export(nb::module_& core) {
  nb::class_<Exported>(core, "Exported", "The paths of what `export` wrote.")
      .def_ro("header", &Exported::header)
      .def_ro("library", &Exported::library)
      .def_ro("weights", &Exported::weights)
      .def_ro("sources", &Exported::sources)
      .def_ro("targets", &Exported::targets, "Best first.")
      .def_ro("library_bytes", &Exported::library_bytes)
      .def_ro("weights_bytes", &Exported::weights_bytes)
      .def("__repr__", [](const Exported& self) {
        return nb::str("Exported(library={!r}, targets={!r})").format(self.library, self.targets);
      });
  core.def("_export", &write_export);
}

const Binding binding(bind_export);

}  // namespace
}  // namespace pellucid::python
