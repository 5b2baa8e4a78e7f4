#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/counters.h"
#include "pellucid/device/program.h"
#include "pellucid/tensor/explain.h"

namespace pellucid::python {
namespace {

using Unlocked = nb::call_guard<ReleaseGil>;

Device& device_of(const DeviceArgument& chosen) { return chosen.name.empty() ? default_device() : device(chosen.name); }

/// The environment may hold any bytes.
nb::object file_system_text(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(bytes.data(), std::ssize(bytes)));
}

template <class... Fields>
auto repr_of(const char* type, Fields... fields) {
  return [=](nb::handle self) {
    nb::list parts;
    (parts.append(nb::str("{}={!r}").format(fields, nb::getattr(self, fields))), ...);
    return nb::str("{}({})").format(type, nb::str(", ").attr("join")(parts));
  };
}

nb::dict by_stage(const std::vector<StageText>& stages) {
  nb::dict result;
  for (const StageText& each : stages) result[each.stage.c_str()] = each.text;
  return result;
}

void bind_verdicts(nb::module_& core) {
  nb::class_<Verdict>(core, "Verdict", "Whether a device has a capability, and how that is known.")
      .def_prop_ro("status", [](const Verdict& self) { return name_of(self.status); })
      .def_prop_ro("permits", &Verdict::permits)
      .def_ro("capability", &Verdict::capability)
      .def_prop_ro("kind", [](const Verdict& self) { return name_of(self.kind); })
      .def_ro("reason", &Verdict::reason)
      .def_prop_ro("evidence", [](const Verdict& self) { return name_of(self.evidence); })
      .def_ro("remedy", &Verdict::remedy)
      .def("__bool__", &Verdict::permits)
      .def("__repr__", repr_of("Verdict", "capability", "status", "kind", "reason"));

  nb::class_<MatrixConfig>(core, "MatrixConfig", "One matrix instruction: result[m, n] = a[m, k] b[k, n] + c[m, n].")
      .def(
          "__init__",
          [](MatrixConfig* self, int m, int n, int k, DType a, DType b, DType c, DType result, bool saturate,
             const std::string& scope) {
            if (scope != "group" && scope != "subgroup" && scope != "thread")
              throw ValueError("MatrixConfig: a scope is 'group', 'subgroup' or 'thread'");
            const MatrixScope together = scope == "group" ? MatrixScope::Group : MatrixScope::Subgroup;
            new (self)
                MatrixConfig{m, n, k, a, b, c, result, saturate, scope == "thread" ? MatrixScope::Thread : together};
          },
          "m"_a, "n"_a, "k"_a, "a"_a, "b"_a, "c"_a, "result"_a, nb::kw_only(), "saturate"_a = false,
          "scope"_a = "group")
      .def("__repr__", [](const MatrixConfig& self) { return "<" + describe(self) + ">"; });
}

void bind_devices(nb::module_& core) {
  bind_verdicts(core);
  nb::class_<Device>(core, "Device", "A place to compute. It is equal to its name.")
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("description", [](const Device& self) { return self.backend().traits().description; })
      .def_prop_ro("target", [](const Device& self) { return self.target().name; })
      .def_prop_ro(
          "stream", [](const Device& self) { return reinterpret_cast<std::uintptr_t>(self.native_stream()); },
          "The driver's handle of the queue, such as a CUstream, or 0.")
      .def("feature_verdict", &Device::feature_verdict, "name"_a)
      .def("matrix_verdict", &Device::matrix_verdict, "config"_a)
      .def("synchronize", &Device::synchronize, Unlocked(), "Waits for all queued work.")
      .def("invalidate_caches", &Device::invalidate_caches, Unlocked(), "Makes the next timing start cold.")
      .def(
          "__eq__",
          [](const Device& self, const DeviceArgument& other) {
            return self.name() == canonical_device_name(other.name);
          },
          nb::is_operator())
      .def("__hash__", [](const Device& self) { return nb::hash(nb::cast(self.name())); })
      .def("__str__", &Device::name)
      .def("__repr__", [](const Device& self) { return nb::str("device({!r})").format(self.name()); });

  const auto which = "device"_a.none() = nb::none();
  core.def("device", &device_of, "name"_a.none() = nb::none(), nb::rv_policy::reference, Unlocked(),
           "Opens a device by its name, or the default one.");
  core.def(
      "devices",
      [] {
        std::vector<Device*> all;
        for (const std::string& name : devices()) all.push_back(&device(name));
        return all;
      },
      nb::rv_policy::reference, Unlocked(), "Every device that opens.");

  nb::class_<MemoryStats>(core, "MemoryStats", "A device's memory, in bytes. A limit of 0 is none.")
      .def_ro("active", &MemoryStats::active)
      .def_ro("cached", &MemoryStats::cached)
      .def_ro("peak", &MemoryStats::peak)
      .def_ro("limit", &MemoryStats::limit)
      .def("__repr__", repr_of("MemoryStats", "active", "cached", "peak", "limit"));
  core.def(
      "memory", [](const DeviceArgument& on) { return device_of(on).memory(); }, which,
      "The bytes that are in use, and that are kept for reuse.");
  core.def(
      "set_memory_limit",
      [](std::optional<std::size_t> bytes, const DeviceArgument& on) {
        device_of(on).set_memory_limit(bytes.value_or(0));
      },
      "bytes"_a.none(), which, Unlocked(), "Past the limit, allocation raises MemoryError. None or 0 lifts it.");
  core.def(
      "trim_memory", [](const DeviceArgument& on) { device_of(on).trim_memory(); }, which, Unlocked(),
      "Gives back the memory that is kept for reuse.");
  core.def("set_threads", &set_threads, "count"_a, "How many threads run CPU kernels.");
  core.def("thread_count", &thread_count, "How many threads run CPU kernels.");
  core.def(
      "counters",
      [] {
        const Counters now = counters();
        return std::map<std::string, std::uint64_t>{{"graphs_compiled", now.graphs_compiled},
                                                    {"kernels_compiled", now.kernels_compiled},
                                                    {"kernels_launched", now.kernels_launched},
                                                    {"allocations", now.allocations}};
      },
      "Totals since the process began. A kernel from a cache does not count as compiled, nor reused memory as "
      "allocated.");
}

void bind_decisions(nb::module_& core) {
  nb::class_<Switch>(core, "Switch", "An environment variable as this process last read it.")
      .def_ro("name", &Switch::name)
      .def_prop_ro("value", [](const Switch& self) { return file_system_text(self.value); })
      .def_ro("set", &Switch::set)
      .def("__repr__", repr_of("Switch", "name", "value", "set"));
  core.def("configuration", &configuration, "Each switch that this process has read.");

  nb::class_<Decision>(core, "Decision", "One coarse choice of the compiler or the runtime, with its reason.")
      .def_ro("site", &Decision::site)
      .def_ro("op", &Decision::op)
      .def_ro("chose", &Decision::chose)
      .def_ro("instead_of", &Decision::instead_of)
      .def_ro("because", &Decision::because)
      .def_ro("required", &Decision::required)
      .def_ro("available", &Decision::available)
      .def_ro("kernel", &Decision::kernel)
      .def_ro("slow_path", &Decision::slow_path)
      .def_ro("sequence", &Decision::sequence)
      .def("__str__", [](const Decision& self) { return describe(self); })
      .def("__repr__", [](const Decision& self) { return "<" + describe(self) + ">"; });
  core.def("_publish_fallback", [](const std::string& site, const std::string& op, const std::string& chose,
                                   const std::string& instead_of, const std::string& because) {
    publish({.site = site, .op = op, .chose = chose, .instead_of = instead_of, .because = because, .slow_path = true});
  });
  core.def("record_decisions", &record_decisions, "capacity"_a = 256,
           "Starts a fresh window that drops its oldest entry.");
  core.def("decisions", &decisions, "The window, oldest first.");
  core.def("decisions_published", &decisions_published, "How many since recording began, the dropped ones too.");
  core.def("stop_recording_decisions", &stop_recording_decisions, "Frees the window.");
}

/// Adds what the toolchain and the driver report, each None where neither does.
template <class Owner, class Get>
void def_stats(nb::class_<Owner>& type, Get stats) {
  for (const auto& [name, field] : {std::pair("registers", &KernelStats::registers),
                                    {"spill_bytes", &KernelStats::spill_bytes},
                                    {"stack_bytes", &KernelStats::stack_bytes},
                                    {"shared_bytes", &KernelStats::shared_bytes}}) {
    type.def_prop_ro(name, [stats, member = field](const Owner& self) { return std::invoke(stats, self).*member; });
  }
  type.def_prop_ro("warnings", [stats](const Owner& self) { return std::invoke(stats, self).warnings; });
}

/// A launch that keeps its kernel alive.
struct Launched : ProfiledLaunch {
  ExecutablePtr executable;

  [[nodiscard]] const CompiledKernel& compiled() const {
    return executable->compiled()->kernels[executable->compiled()->launches[launch].kernel];
  }
};

std::vector<Launched> launches_of(const Profile& profile) {
  std::vector<Launched> all;
  for (const ProfiledCall& call : profile.calls) {
    for (const ProfiledLaunch& launch : call.launches) all.push_back({launch, call.executable});
  }
  return all;
}

void bind_profiles(nb::module_& core) {
  nb::class_<PipelineStats> pipeline(core, "PipelineStats", "What the toolchain and the driver report of a kernel.");
  pipeline.def_ro("device", &PipelineStats::device)
      .def_ro("kernel", &PipelineStats::kernel)
      .def_ro("claimed_shared_bytes", &PipelineStats::claimed_shared_bytes)
      .def("__repr__", repr_of("PipelineStats", "kernel", "registers", "spill_bytes", "stack_bytes", "shared_bytes"));
  def_stats(pipeline, &PipelineStats::reported);
  core.def("pipeline_stats", &pipeline_stats, "The kernels that this process loaded last, oldest first.");

  nb::class_<Launched> launch(core, "ProfiledLaunch", "A launch that really ran, with the device's time.");
  launch.def_ro("kernel", &Launched::kernel)
      .def_ro("ops", &Launched::ops)
      .def_ro("blocks", &Launched::blocks)
      .def_ro("threads", &Launched::threads)
      .def_ro("seconds", &Launched::seconds)
      .def_ro("operations", &Launched::operations)
      .def_ro("bytes", &Launched::bytes)
      .def_prop_ro("plan", [](const Launched& self) { return self.compiled().plan; })
      .def_prop_ro("source", [](const Launched& self) { return stages_of(self.compiled()).back().text; })
      .def_prop_ro("stages", [](const Launched& self) { return by_stage(stages_of(self.compiled())); })
      .def("__repr__", repr_of("ProfiledLaunch", "kernel", "ops", "blocks", "threads", "seconds"));
  def_stats(launch, &Launched::stats);

  nb::class_<Profile>(core, "Profile", "The launches that ran inside `profile()`, in order.")
      .def(nb::init<>())
      .def_prop_ro("launches", &launches_of)
      .def("__len__", [](const Profile& self) { return launches_of(self).size(); })
      .def("__iter__", [](const Profile& self) { return nb::iter(nb::cast(launches_of(self))); })
      .def("chrome_trace", &chrome_trace, "As JSON in Chrome's trace event format.");
  core.def("last_profile", &last_profile, nb::rv_policy::copy, "What the last `profile()` of this thread saw.");

  nb::class_<Profiling>(core, "_Profiling").def(nb::init<>()).def("close", [](nb::handle self, Profile& result) {
    nb::inst_destruct(self);
    result = last_profile();
  });
  nb::class_<ForbidCompilation>(core, "_ForbidCompilation").def(nb::init<>()).def("close", [](nb::handle self) {
    nb::inst_destruct(self);
  });
}

void bind_explain(nb::module_& core) {
  nb::class_<KernelReport> kernel(core, "KernelReport", "All launches of one kernel at one set of shapes.");
  kernel.def_ro("name", &KernelReport::name)
      .def_ro("ops", &KernelReport::ops)
      .def_ro("shapes", &KernelReport::shapes)
      .def_ro("plan", &KernelReport::plan)
      .def_ro("launches", &KernelReport::launches)
      .def_ro("seconds", &KernelReport::seconds)
      .def_ro("operations", &KernelReport::operations)
      .def_ro("bytes", &KernelReport::bytes)
      .def_ro("contradictions", &KernelReport::contradictions)
      .def_prop_ro("arithmetic_share", &KernelReport::arithmetic_share)
      .def_prop_ro("bandwidth_share", &KernelReport::bandwidth_share)
      .def_prop_ro("stages", [](const KernelReport& self) { return by_stage(self.stages); })
      .def_prop_ro("source", [](const KernelReport& self) { return self.stages.back().text; })
      .def("__repr__", repr_of("KernelReport", "name", "ops", "shapes", "launches", "seconds"));
  def_stats(kernel, &KernelReport::stats);

  const auto text = [](const Explanation& self) { return file_system_text(to_text(self)); };
  const auto writer = [](std::string (*form)(const Explanation&)) {
    return [form](const Explanation& self, nb::handle path) {
      const std::string bytes = form(self);
      helper("pathlib", "Path")(path).attr("write_bytes")(nb::bytes(bytes.data(), bytes.size()));
    };
  };
  nb::class_<Explanation>(core, "Explanation", "Kernels, times and decisions. Print it to see them.")
      .def_ro("kernels", &Explanation::kernels)
      .def_ro("decisions", &Explanation::decisions)
      .def_ro("contradictions", &Explanation::contradictions)
      .def_prop_ro("seconds", &Explanation::seconds)
      .def("save_html", writer(to_html), "path"_a, "Writes one page with plots, and each kernel's IR and source.")
      .def("save", writer(to_saved), "path"_a, "Writes what `pellucid explain --diff` compares.")
      .def("json", [](const Explanation& self) { return file_system_text(to_json(self)); })
      .def(
          "diff",
          [](const Explanation& self, const Explanation& after) {
            return file_system_text(diff_explanations(to_saved(self), to_saved(after)));
          },
          "after"_a, "What differs in a later run.")
      .def("__str__", text)
      .def("__repr__", text);

  core.def(
      "_explain_graph",
      [](const BoundGraph& graph, const std::string& title, int repeats, bool peaks) {
        return explain(graph, {title, repeats, peaks});
      },
      Unlocked());
  core.def("_explain_work", [](nb::handle work, const std::string& title, int repeats, bool peaks) {
    const ReleaseGil measuring;
    const auto call = [&] {
      const AcquireGil calling;
      work();
    };
    return explain(call, {title, repeats, peaks});
  });
}

const Binding devices_binding(bind_devices);
const Binding decisions_binding(bind_decisions);
const Binding profiles_binding(bind_profiles);
const Binding explain_binding(bind_explain);

}  // namespace
}  // namespace pellucid::python
