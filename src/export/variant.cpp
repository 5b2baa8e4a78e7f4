#include "export/variant.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "backends/cuda/launch.h"
#include "base/float_environment.h"
#include "base/join.h"
#include "device/hazards.h"
#include "export/c_text.h"
#include "ir/windows.h"
#include "pellucid/base/threads.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "runtime/schedules.h"
#include "schedule/constants.h"

namespace pellucid::exporting {
namespace {

using ir::Node;
using Kind = PlannedBuffer::Kind;
using Words = std::vector<std::string>;

/// A graph, with a buffer for each of its Params that the caller does not give.
struct Weighted {
  Node graph;
  std::vector<BufferPtr> inputs;
};

/// Does the work that depends on the weights alone, as the replay would for this target.
Weighted precomputed(const BoundGraph& call, const Interface& interface, const Target& target) {
  const int count = static_cast<int>(interface.slots.size());
  Weighted weighted{call.form->graph, {call.inputs.begin(), call.inputs.begin() + count}};
  std::vector<int> constant;
  for (int slot = 0; slot < count; ++slot) {
    if (interface.slots[slot] < 0) constant.push_back(slot);
  }
  if (!call.form->precomputes) return weighted;
  const schedule::Separated parts = schedule::separate_constants(weighted.graph, constant, count, target);
  if (parts.constants.empty()) return weighted;
  const std::vector<BufferPtr> values =
      make_executable(ir::tuple(parts.constants), *call.device, {.numerics = call.options.numerics})
          ->run(weighted.inputs);
  weighted.graph = parts.outputs;
  weighted.inputs.insert(weighted.inputs.end(), values.begin(), values.end());
  return weighted;
}

class Tables {
 public:
  Tables(const Compiled& compiled, const Interface& interface, const std::string& prefix, Sources& sources)
      : compiled_(compiled),
        interface_(interface),
        prefix_(prefix),
        sources_(sources),
        homes_(compiled.buffers.size()) {}

  void define(const Target& target, const std::vector<BufferPtr>& inputs) {
    for (const Requirement& each : compiled_.requirements) sources_.formulas.require(each.condition, each.message);
    for (const Node& bytes : compiled_.scratch_bytes) regions_.push_back(place(bytes));
    place_outputs();
    for (std::size_t i = 0; i < homes_.size(); ++i) {
      if (homes_[i].empty()) homes_[i] = home_of(compiled_.buffers[i], inputs);
    }
    const Words copies = copies_of_outputs();

    KernelCode code = kernel_code(compiled_, target, prefix_);
    sources_.tables += code.declarations;
    std::ranges::move(code.files, std::back_inserter(sources_.files));
    Words kernels;
    for (std::size_t i = 0; i < code.fields.size(); ++i) kernels.push_back(kernel_row(i, code.fields[i]));
    const Words waits = target.max_threads > 1 ? waits_of_launches() : Words(compiled_.launches.size(), "NULL");
    Words launches;
    for (const Launch& launch : compiled_.launches) {
      Words buffers;
      for (const int buffer : launch.buffers) buffers.push_back(homes_[buffer]);
      const std::string list = array("pel_buffer", fmt::format("buffers{}", launches.size()), buffers);
      launches.push_back(fmt::format("{{{}, {}, {}}}", launch.kernel, list, waits[launches.size()]));
    }

    const Words arrays{array("pel_kernel", "kernels", kernels), array("pel_launch", "launches", launches),
                       array("pel_copy", "copies", copies), array("int", "regions", regions_),
                       array("pel_weight", "weights", weights_)};
    sources_.regions = std::max(sources_.regions, regions_.size());
    sources_.tables += fmt::format(
        "static const pel_variant {} = {{\n    \"{}\", {}, {}, {}, {}, {}, {}, {},\n    {}}};\n\n", prefix_,
        target.name, code.runs_here, kernels.size(), launches.size(), copies.size(), regions_.size(), weights_.size(),
        std::ranges::count(compiled_.buffers, Kind::ErrorWord, &PlannedBuffer::kind), joined(arrays));
  }

 private:
  static std::string callers(std::size_t tensor) { return fmt::format("{{PEL_CALLERS, {}}}", tensor); }

  std::string place(const Node& expression) { return std::to_string(sources_.formulas.add(expression)); }

  std::string array(std::string_view type, const std::string& name, const Words& items) {
    return define_array(sources_.tables, type, prefix_ + "_" + name, items);
  }

  Words waits_of_launches() {
    std::vector<LaunchGraph::Footprint> footprints;
    for (const Launch& launch : compiled_.launches) footprints.push_back(footprint_of(launch, compiled_));
    Words lists;
    for (const std::vector<std::size_t>& waits : find_waits(footprints, kOverlapWindow)) {
      Words numbers;
      for (const std::size_t step : waits) numbers.push_back(std::to_string(step));
      numbers.emplace_back("-1");
      lists.push_back(array("int", fmt::format("waits{}", lists.size()), numbers));
    }
    return lists;
  }

  std::string new_region(const Node& bytes) {
    regions_.push_back(place(bytes));
    return fmt::format("{{PEL_REGION, {}}}", regions_.size() - 1);
  }

  /// A result is computed in the first of the caller's tensors that is to hold it.
  void place_outputs() {
    for (std::size_t i = 0; i < interface_.tensors.size(); ++i) {
      if (interface_.tensors[i].role != Interface::Role::Output) continue;
      const int buffer = compiled_.outputs[interface_.tensors[i].output];
      const PlannedBuffer& planned = compiled_.buffers[buffer];
      const Node& value = interface_.tensors[i].value;
      const bool fits = ir::product({planned.elements, ir::index(size_of(planned.dtype))}) == bytes_of(value);
      if (planned.kind == Kind::Result && homes_[buffer].empty() && fits) homes_[buffer] = callers(i);
    }
  }

  std::string home_of(const PlannedBuffer& buffer, const std::vector<BufferPtr>& inputs) {
    const Node bytes = ir::product({buffer.elements, ir::index(size_of(buffer.dtype))});
    if (buffer.kind == Kind::Temporary) return fmt::format("{{PEL_REGION, {}}}", buffer.index);
    if (buffer.kind == Kind::ErrorWord) return "{PEL_ERROR_WORD, 0}";
    if (buffer.kind == Kind::Result) return new_region(bytes);
    if (buffer.index < std::ssize(interface_.slots) && interface_.slots[buffer.index] >= 0)
      return callers(interface_.slots[buffer.index]);
    weights_.push_back(sources_.weights.add(inputs.at(buffer.index), bytes.number()));
    return fmt::format("{{PEL_WEIGHT, {}}}", weights_.size() - 1);
  }

  /// Arguments are overwritten last, and a value that lies in another argument is first set aside, as a swap needs.
  Words copies_of_outputs() {
    Words first;
    Words last;
    for (std::size_t i = 0; i < interface_.tensors.size(); ++i) {
      const Interface::Tensor& tensor = interface_.tensors[i];
      if (tensor.role == Interface::Role::Input) continue;
      const int buffer = compiled_.outputs[tensor.output];
      std::string from = homes_[buffer];
      if (from == callers(i)) continue;
      const auto copy_to = [&](const std::string& to) {
        return fmt::format("{{{}, {}, {}}}", to, std::exchange(from, to), place(bytes_of(tensor.value)));
      };
      const bool updates = tensor.role == Interface::Role::Updated;
      if (updates && compiled_.buffers[buffer].kind == Kind::Input)
        first.push_back(copy_to(new_region(bytes_of(tensor.value))));
      (updates ? last : first).push_back(copy_to(callers(i)));
    }
    first.insert(first.end(), last.begin(), last.end());
    return first;
  }

  std::string view_row(const Node& view, const ir::Program& program) {
    Words extents;
    Words strides;
    for (std::size_t axis = view[2].size(); axis-- > 0;) {
      extents.push_back(place(view[2][axis]));
      strides.push_back(place(view[3][axis]));
    }
    const std::optional<ir::WindowSweeps> sweeps = ir::sweeps_of(view);
    const auto [height, width] = sweeps.value_or(ir::WindowSweeps{});
    const std::string corners =
        !sweeps ? "{0}, {0}"
                : fmt::format("{{{}, {}}}, {{{}, {}}}", -width.before, -height.before,
                              width.beyond(view[2][2].number()), height.beyond(view[2][1].number()));
    const bool stored = std::ranges::any_of(
        program.instructions, [&](const Node& node) { return node.is(ir::Op::BulkStore) && node[1] == view; });
    const auto& info = view.as<ir::ViewInfo>();
    return fmt::format(
        "{{{}, {}, {}, {}, {{{}}}, {{{}}}, {{{}, {}, 1, 1, 1}}, {{1, {}, {}, 1, 1}}, {}, {:d}, {:d}, {}}}",
        view[0].number(), size_of(view[0].dtype()), place(view[1]), extents.size(), joined(extents), joined(strides),
        info.box_columns, info.box_rows, width.stride, height.stride, info.swizzle, stored, sweeps.has_value(),
        corners);
  }

  std::string kernel_row(std::size_t number, const std::string& code) {
    const ir::Program& program = compiled_.kernels[number].program;
    Words scalars;
    for (const Node& symbol : program.scalars) scalars.push_back(place(symbol));
    Words views;
    for (const Node& view : program.views) views.push_back(view_row(view, program));
    sources_.buffers = std::max(sources_.buffers, program.buffers.size());
    sources_.scalars = std::max(sources_.scalars, scalars.size());
    sources_.views = std::max(sources_.views, views.size());
    const Words arrays{array("int", fmt::format("scalars{}", number), scalars),
                       array("pel_view", fmt::format("views{}", number), views)};
    const bool waits = cuda::starts_early(compiled_.kernels[number]);
    return fmt::format("{{\"{}\", {}, {}, {}, {}, {:d}, {}, {}, {}, {}}}", program.name, code, place(program.blocks),
                       program.threads, program.local_bytes, waits, program.buffers.size(), scalars.size(),
                       views.size(), joined(arrays));
  }

  const Compiled& compiled_;
  const Interface& interface_;
  const std::string& prefix_;
  Sources& sources_;
  Words homes_;  ///< The pel_buffer of each planned buffer.
  Words regions_;
  Words weights_;
};

}  // namespace

void add_variant(const BoundGraph& call, const Interface& interface, const Machine& machine, const std::string& prefix,
                 Sources& sources) {
  const StandardFloats floats;
  const Target& target = machine.target;
  const Weighted weighted = precomputed(call, interface, target);
  const Compiled compiled = compile_or_load(weighted.graph, target,
                                            {.numerics = call.options.numerics,
                                             .donated = call.options.donated,
                                             .plans = machine.plans,
                                             .threads = available_processors()});
  Tables(compiled, interface, prefix, sources).define(target, weighted.inputs);
}

}  // namespace pellucid::exporting
