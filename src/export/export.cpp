#include "pellucid/export/export.h"

#include <algorithm>
#include <deque>
#include <set>
#include <tuple>

#include "base/atomic_file.h"
#include "base/fail.h"
#include "export/c_text.h"
#include "export/variant.h"
#include "formats/file.h"
#include "ops/collectives.h"
#include "pellucid/device/group.h"
#include "pellucid/ir/graph.h"

namespace pellucid {
namespace {

using namespace exporting;

void check(const BoundGraph& call, const ExportOptions& options) {
  if (!call.form) fail<ValueError>("export: takes a jitted function, and not lazy tensors");
  if (is_group(*call.device))
    fail<ValueError>("export: the function runs on the group {}. Move its tensors to one device.", call.device->name());
  for (const ir::Node& node : ir::toposort(call.outputs)) {
    if (ops::is_collective(node.op()))
      fail<ValueError>("export: the function calls {}, and exported code runs in one process", name_of(node.op()));
  }
  if (options.output.empty()) fail<ValueError>("export: needs a folder to write to");
  // The runtime's own names and files start with these.
  const std::string start = upper_case(options.name) + "_";
  if (Identifiers().add(options.name) != options.name || start.starts_with("PEL_") || start.starts_with("PELLUCID_"))
    fail<ValueError>("export: {} cannot start the names in a C header", formats::quoted(options.name));
}

/// Best first: a GPU before a processor, and then the later or the wider one.
std::vector<Machine> machines_of(const BoundGraph& call, const ExportOptions& options) {
  std::vector<Machine> machines;
  std::set<std::string> seen;
  for (const std::string& name : options.targets.empty() ? std::vector{call.device->target().name} : options.targets) {
    if (seen.insert(name).second) machines.push_back(machine_for(name, *call.device, call.options.numerics));
  }
  std::ranges::stable_sort(machines, std::greater(), [](const Machine& machine) {
    const Target& target = machine.target;
    return std::tuple(target.language == Language::Cuda, target.architecture, target.vector_bytes, target.registers);
  });
  return machines;
}

}  // namespace

Exported export_function(const BoundGraph& call, const ExportOptions& options) {
  check(call, options);
  const std::string& name = options.name;
  const std::vector<Machine> machines = machines_of(call, options);
  const Interface interface(*call.form, options);
  formats::make_folders(options.output);

  Sources sources;
  interface.start(sources.formulas, *call.form);
  sources.tables = interface.table(sources.formulas) + "\n";
  const auto path = [&](const std::string& file) { return options.output + "/" + file; };
  Exported exported{
      .header = path(name + ".h"), .library = path("lib" + name + ".so"), .weights = path(name + ".weights")};
  std::string variants;
  for (Identifiers prefixes; const Machine& machine : machines) {
    const std::string prefix = prefixes.add(name + "_" + machine.target.name);
    add_variant(call, interface, machine, prefix, sources);
    exported.targets.push_back(machine.target.name);
    variants += "&" + prefix + ", ";
  }
  sources.tables += fmt::format(
      "static const pel_variant* const variants[] = {{{}NULL}};\nstatic const pel_file_header file_header = {};\n",
      variants, sources.weights.header());
  const std::string limits = fmt::format(
      "enum {{ PEL_VALUES = {}, PEL_TENSORS = {} }};\n"
      "enum {{ PEL_MOST_BUFFERS = {}, PEL_MOST_SCALARS = {}, PEL_MOST_VIEWS = {}, PEL_MOST_REGIONS = {} }};",
      sources.formulas.count(), interface.tensors.size(), sources.buffers, sources.scalars, sources.views,
      sources.regions);

  std::vector<SourceFile> files = std::move(sources.files);
  files.push_back({name + ".h", interface.header(name, exported.targets)});
  files.push_back({name + ".c", filled("source.in", {{"name", name},
                                                     {"NAME", upper_case(name)},
                                                     {"limits", limits},
                                                     {"formulas", sources.formulas.statements()},
                                                     {"tables", sources.tables}})});
  for (const char* part :
       {"pellucid_tables.h", "pellucid_pool.h", "pellucid_cuda.h", "pellucid_graph.h", "pellucid_runtime.h"})
    files.push_back({part, std::string(runtime_file(part))});
  files.push_back(makefile_for(name, files));

  // An earlier export stays whole until all of this one is on the disk.
  const std::string library = build_library(name, files);
  std::deque<AtomicFile> written;
  sources.weights.write(written.emplace_back(exported.weights));
  written.emplace_back(exported.library).append(library);
  for (const SourceFile& file : files)
    written.emplace_back(exported.sources.emplace_back(path(file.name))).append(file.text);
  for (AtomicFile& file : written) file.sync();
  for (AtomicFile& file : written) file.commit();
  exported.library_bytes = std::ssize(library);
  exported.weights_bytes = static_cast<std::int64_t>(sources.weights.bytes());
  return exported;
}

}  // namespace pellucid
