#include "tensor/replay.h"

#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "pellucid/device/backend.h"
#include "pellucid/device/group.h"
#include "runtime/staged.h"
#include "tensor/builder.h"
#include "tensor/call_form.h"
#include "tensor/canonical.h"
#include "tensor/evaluate.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

/// A value outside a Dim fits no capture, and the attempt at a new one then reports it.
bool integer_fits(const Node& stand_in, std::int64_t value) {
  if (value < stand_in.min() || value > stand_in.max()) return false;
  return !stand_in.is(Op::Symbol) || value % stand_in.as<ir::SymbolInfo>().multiple_of == 0;
}

bool tensor_fits(const Contents& stand_in, const Contents& actual) {
  if (actual.number != stand_in.number || actual.node.dtype() != stand_in.node.dtype()) return false;
  if (stand_in.number) {
    if (stand_in.node.is(Op::Const)) return actual.node == stand_in.node;
    return is_float(actual.node.dtype()) || integer_fits(stand_in.node, actual.node.number());
  }
  if (actual.device != nullptr && actual.device != stand_in.device) return false;
  // Equal shapes are one node, so most are told by their address.
  const Nodes& shape = actual.node.shape();
  const auto fits = [](const Node& extent, const Node& wanted) { return integer_fits(wanted, extent.number()); };
  return &shape == &stand_in.node.shape() || std::ranges::equal(shape, stand_in.node.shape(), fits);
}

bool is_exposed(const Contents& contents) {
  return contents.shared && contents.node.is(Op::Buffer) && !is_writable(contents.node);
}

}  // namespace

/// The state of one call.
struct Replay::Call {
  Registers registers;
  std::vector<std::int64_t> sizes;  ///< The value of each source.
  std::vector<BufferPtr> inputs;
  std::vector<std::size_t> to_copy;  ///< Donated inputs that something else holds.
  std::vector<int> exposed;          ///< Inputs that another library may write.
  std::vector<Cell*> pending;
  ir::Bindings bindings;
  /// Of the written cells, in order. It ends first, since dropping an input may wait for a thread that waits for it.
  Claim claim;
};

Replay::Replay(Trace trace, const JitOptions& options, std::string key, const Numerics& callers_policy)
    : trace_(std::move(trace)), name_(options.name), key_(std::move(key)), callers_policy_(callers_policy) {
  argument_count_ = std::ranges::count(trace_.variables, nullptr, &Variable::cell);
  std::vector<const Contents*> values;
  for (const Contents& result : trace_.results) values.push_back(&result);
  for (const Trace::Write& write : trace_.writes) {
    values.push_back(&write.value);
    written_.push_back(write.variable);
  }
  choose_device(values);
  find_sources();
  build_graph(values);
  if (options.precompute) find_constants();
  for (const ops::Assumption& assumption : trace_.assumptions)
    assumptions_.push_back(scalars_.add(assumption.condition));
  for (const Node& result : trace_.integer_results) integer_results_.push_back(scalars_.add(result));
  trace_.results.clear();
  trace_.writes.clear();
}

void Replay::choose_device(const std::vector<const Contents*>& values) {
  std::optional<Numerics> policy;
  for (const Contents* value : values) {
    if (device_ == nullptr) device_ = value->device;
    if (value->device != nullptr && value->device != device_) {
      fail<ValueError>("{}: a jitted function computes on one device, but this one has results on {} and {}", name_,
                       device_->name(), value->device->name());
    }
    if (value->policy) policy = strictest(policy.value_or(*value->policy), *value->policy);
  }
  options_.numerics = policy.value_or(callers_policy_);
  for (const Variable& variable : trace_.variables) {
    if (device_ == nullptr) device_ = variable.stand_in.device;
  }
  if (device_ == nullptr) device_ = &default_device();
  for (Variable& variable : trace_.variables) {
    if (variable.stand_in.device == nullptr) variable.stand_in.device = device_;
  }
}

void Replay::find_sources() {
  const auto add = [&](int variable, int axis, const Node& symbol) {
    if (!symbol.is(Op::Symbol)) return;
    const bool first = std::ranges::count(sources_, symbol, &Source::symbol) == 0;
    sources_.push_back({variable, axis, static_cast<int>(scalars_.add_symbol(symbol)), first, symbol});
  };
  for (int i = 0; i < std::ssize(trace_.variables); ++i) {
    const Node& stand_in = trace_.variables[i].stand_in.node;
    if (!stand_in) continue;
    add(i, -1, stand_in.is(Op::Cast) ? stand_in[0] : stand_in);
    for (int axis = 0; axis < stand_in.rank(); ++axis) add(i, axis, stand_in.shape()[axis]);
  }
}

// Float arithmetic on run-time numbers is done once, on the host. So no kernel repeats it, or needs float64 for it.
Node Replay::hoist_scalars(const Node& graph) {
  ir::NodeSet scalars;
  ir::NodeSet varying;
  for (const Node& node : ir::toposort(graph)) {
    const auto among = [](const ir::NodeSet& set) {
      return [&set](const Node& source) { return set.contains(source); };
    };
    const bool computed = ir::is_arithmetic(node.op()) && std::ranges::all_of(node.sources(), among(scalars));
    if (computed || node.is(Op::Const) || node.is(Op::Symbol)) scalars.insert(node);
    if (node.is(Op::Symbol) || (computed && std::ranges::any_of(node.sources(), among(varying)))) varying.insert(node);
  }
  const auto is_hoisted = [&](const Node& node) {
    return varying.contains(node) && is_float(node.dtype()) && !is_half(node.dtype());
  };
  const auto visit = [&](const Node& node, Nodes sources) {
    if (!is_hoisted(node) && !node.is(Op::Symbol)) return node.with_sources(std::move(sources));
    const std::string name = is_hoisted(node) ? fmt::format("_f{}", bindings_.size()) : node.as<ir::SymbolInfo>().name;
    bindings_.emplace_back(name, scalars_.add(node));
    if (is_hoisted(node)) hoisted_.emplace(name, node);
    return is_hoisted(node) ? Node(Op::Symbol, node.dtype(), {}, ir::SymbolInfo{name}) : node;
  };
  return ir::transform(graph, visit, [&](const Node& node) { return !is_hoisted(node); });
}

void Replay::build_graph(const std::vector<const Contents*>& values) {
  Nodes tensors;
  for (const Contents* value : values) {
    const Node& node = value->node;
    Output& output = outputs_.emplace_back(Output{.dtype = node.dtype(), .shape = ir::tuple(node.shape())});
    if (value->number) {
      output.number = scalars_.add(node);
      continue;
    }
    output.buffer = static_cast<int>(tensors.size());
    tensors.push_back(node);
    for (int axis = 0; axis < node.rank(); ++axis) {
      if (!node.shape()[axis].is(Op::Const)) output.dynamic.emplace_back(axis, scalars_.add(node.shape()[axis]));
    }
  }
  // The nodes that have an origin ride along, so that they are renamed as the graph is.
  const Node outputs = ir::tuple(std::move(tensors));
  Nodes named = ir::toposort(outputs);
  std::erase_if(named, [&](const Node& node) { return node.rank() == 0 || !trace_.origins.contains(node); });
  const Canonical canonical = number_inputs(ir::tuple({outputs, ir::tuple(named)}));
  const Node renamed = hoist_scalars(canonical.outputs);
  graph_ = renamed[0];
  for (std::size_t i = 0; i < named.size(); ++i) origins_->emplace(renamed[1][i], trace_.origins.at(named[i]));
  trace_.origins.clear();

  ir::NodeMap<int> variables;
  for (int i = 0; i < std::ssize(trace_.variables); ++i) {
    if (const Node& stand_in = trace_.variables[i].stand_in.node) variables.emplace(stand_in, i);
  }
  Nodes written(trace_.variables.size());
  for (const Trace::Write& write : trace_.writes) written[write.variable] = write.value.node;
  for (const Node& node : canonical.inputs) {
    if (node.is(Op::Buffer)) {
      inputs_.push_back({.constant = buffer_of(node)});
      continue;
    }
    const int variable = variables.at(node);
    const Node& value = written[variable];
    const bool donated = value && value.dtype() == node.dtype() && value.shape() == node.shape();
    if (donated) options_.donated.push_back(static_cast<int>(inputs_.size()));
    inputs_.push_back({.variable = variable, .donated = donated});
  }
}

void Replay::find_constants() {
  std::vector<bool> written(trace_.variables.size());
  for (const int variable : written_) written[variable] = true;
  std::vector<int> slots;
  for (int slot = 0; slot < std::ssize(inputs_); ++slot) {
    const Input& input = inputs_[slot];
    const CellPtr& cell = input.constant ? nullptr : trace_.variables[input.variable].cell;
    if (input.constant || (cell && !written[input.variable] && !is_exposed(cell->load()))) slots.push_back(slot);
  }
  if (slots.empty() || device_->backend().traits().evaluates_graphs || is_group(*device_)) return;
  precomputed_ = std::make_unique<Precomputed>(
      Precomputed::Source{name_, graph_, device_, options_, origins_, static_cast<int>(inputs_.size()), slots});
}

void Replay::compile(Arguments arguments) const {
  if (precomputed_) {
    precomputed_->compile();
  } else if (Call call; is_group(*device_) && prepare(arguments, call) == Outcome::Done) {
    compile_for(executable(), call.inputs, call.bindings);
  } else {
    executable();
  }
}

const Executable& Replay::executable() const {
  if (compiled_.load(std::memory_order_acquire)) return *executable_;
  const std::lock_guard lock(compiling_);
  if (!executable_) executable_ = make_executable(graph_, *device_, options_);
  compiled_.store(true, std::memory_order_release);
  return *executable_;
}

bool Replay::is_stale() const {
  if (trace_.leaked) return true;
  return std::any_of(trace_.variables.begin() + static_cast<std::ptrdiff_t>(argument_count_), trace_.variables.end(),
                     [](const Variable& variable) { return variable.cell->generation != variable.generation; });
}

bool Replay::has_key(std::string_view key, const Numerics& callers_policy) const {
  const auto unchanged = [](const FlagValue& read) { return *read.flag == read.value; };
  return key == key_ && callers_policy == callers_policy_ && std::ranges::all_of(trace_.flags_read, unchanged);
}

Cell& Replay::cell_of(int variable, Arguments arguments) const {
  const CellPtr& cell = trace_.variables[variable].cell;
  return cell ? *cell : Cell::of(*arguments[variable].tensor);
}

bool Replay::fits(const CellLock& /*lock*/, Arguments arguments) const {
  if (arguments.size() != argument_count_) return false;
  for (int i = 0; i < std::ssize(trace_.variables); ++i) {
    const Variable& variable = trace_.variables[i];
    const Node& stand_in = variable.stand_in.node;
    if (!stand_in) continue;
    if (!variable.cell && arguments[i].tensor == nullptr) {
      if (stand_in.dtype() != DType::Index || !integer_fits(stand_in, arguments[i].integer)) return false;
      continue;
    }
    const Cell& cell = cell_of(i, arguments);
    if (cell.capture != 0 || !tensor_fits(variable.stand_in, cell.contents)) return false;
  }
  return true;
}

Replay::Outcome Replay::gather(const CellLock& lock, Arguments arguments, Call& call) const {
  // No cell was busy, so one that is now has been claimed under another name.
  for (const int variable : written_) {
    Cell& cell = cell_of(variable, arguments);
    if (cell.busy) return Outcome::Aliased;
    call.claim.add(lock, cell);
  }
  if (!options_.donated.empty()) call.claim.start_overwriting(lock);
  std::size_t claimed = 0;
  for (int i = 0; !written_.empty() && i < std::ssize(trace_.variables); ++i) {
    if ((trace_.variables[i].cell || arguments[i].tensor != nullptr) && cell_of(i, arguments).busy) ++claimed;
  }
  if (claimed != written_.size()) return Outcome::Aliased;

  for (const Source& source : sources_) {
    if (!trace_.variables[source.variable].cell && arguments[source.variable].tensor == nullptr) {
      call.sizes.push_back(arguments[source.variable].integer);
    } else {
      const Node& node = cell_of(source.variable, arguments).contents.node;
      call.sizes.push_back(ir::scalar_of(source.axis < 0 ? node : node.shape()[source.axis]).bits);
    }
  }
  call.inputs.reserve(inputs_.size());
  for (const Input& input : inputs_) {
    if (input.constant) {
      call.inputs.push_back(input.constant);
      continue;
    }
    const Contents& contents = cell_of(input.variable, arguments).contents;
    const Node& node = contents.node;
    if (precomputed_ && is_exposed(contents)) call.exposed.push_back(static_cast<int>(call.inputs.size()));
    if (input.donated && (node.use_count() != 1 || !is_writable(node))) call.to_copy.push_back(call.inputs.size());
    call.inputs.push_back(buffer_of(node));
  }
  return Outcome::Done;
}

void Replay::check(Call& call) const {
  call.registers = scalars_.initial();
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const Source& source = sources_[i];
    const auto& symbol = source.symbol.as<ir::SymbolInfo>();
    const std::int64_t earlier = std::exchange(call.registers[source.target].bits, call.sizes[i]);
    if (!source.first && earlier != call.sizes[i]) {
      fail<ValueError>("{}: {} is both {} and {}", name_, symbol.name, earlier, call.sizes[i]);
    }
  }
  const StandardFloats floats;
  scalars_.evaluate(call.registers);
  for (std::size_t i = 0; i < assumptions_.size(); ++i) {
    if (call.registers[assumptions_[i]].bits != 0) continue;
    std::string values;
    for (const Node& symbol : ir::find_all(trace_.assumptions[i].condition, Op::Symbol)) {
      const ir::Scalar value = call.registers[std::ranges::find(sources_, symbol, &Source::symbol)->target];
      values +=
          fmt::format("{} {} = {}", values.empty() ? "" : ",", symbol.as<ir::SymbolInfo>().name,
                      is_float(symbol.dtype()) ? fmt::format("{}", value.real()) : std::to_string(value.integer()));
    }
    trace_.assumptions[i].raise(fmt::format(" (in {}, with{})", name_, values));
  }
  for (const auto& [name, source] : bindings_) call.bindings.emplace(name, call.registers[source]);
}

Replay::Outcome Replay::prepare(Arguments arguments, Call& call) const {
  const auto any_busy = [&](const CellLock& lock) {
    for (int i = 0; i < std::ssize(trace_.variables); ++i) {
      if ((trace_.variables[i].cell || arguments[i].tensor != nullptr) && cell_of(i, arguments).must_wait(lock))
        return true;
    }
    return false;
  };
  do {
    if (!call.pending.empty()) evaluate(std::exchange(call.pending, {}), device_);
    CellLock lock;
    while (any_busy(lock)) lock.wait();
    if (!fits(lock, arguments)) return Outcome::Changed;
    for (const Input& input : inputs_) {
      if (input.constant) continue;
      if (Cell& cell = cell_of(input.variable, arguments); cell.contents.pending()) call.pending.push_back(&cell);
    }
    if (call.pending.empty() && gather(lock, arguments, call) == Outcome::Aliased) return Outcome::Aliased;
  } while (!call.pending.empty());
  check(call);
  return Outcome::Done;
}

Contents Replay::contents_for(const Output& output, const Call& call, const std::vector<BufferPtr>& buffers) const {
  if (output.buffer < 0) return {.node = ir::constant(output.dtype, call.registers[output.number]), .number = true};
  if (output.dynamic.empty()) return contents_in(buffers[output.buffer], output.shape);
  Nodes shape = output.shape.sources();
  for (const auto& [axis, source] : output.dynamic) shape[axis] = ir::index(call.registers[source].integer());
  return contents_of(buffers[output.buffer], shape);
}

Replay::Outcome Replay::run(Arguments arguments, JitCache::Values& results) const {
  Precomputed::ProgramPtr program = precomputed_ ? precomputed_->compile() : nullptr;
  const Executable* compiled = !program && graph_.size() > 0 ? &executable() : nullptr;
  Call call;
  if (const Outcome outcome = prepare(arguments, call); outcome != Outcome::Done) return outcome;
  for (const std::size_t slot : call.to_copy) {
    note_copy(name_, cell_of(inputs_[slot].variable, arguments).contents.node);
    call.inputs[slot] = copy_of(*call.inputs[slot], *device_);
  }
  if (program) {
    program = precomputed_->complete(call.inputs, call.exposed);
    compiled = program->executable.get();
  }
  const OriginsScope origins(program ? program->origins.get() : origins_.get());
  const auto buffers = compiled != nullptr ? compiled->run(call.inputs, call.bindings) : std::vector<BufferPtr>();

  const std::size_t count = outputs_.size() - written_.size();
  for (std::size_t i = 0; i < written_.size(); ++i) {
    const Output& output = outputs_[count + i];
    const Node& old = call.claim.cells()[i]->contents.node;
    const Node& stand_in = trace_.variables[written_[i]].stand_in.node;
    const bool in_place = output.buffer >= 0 && old.is(Op::Buffer) && stand_in &&
                          output.shape.sources() == stand_in.shape() &&
                          old.as<ir::BufferInfo>().storage == buffers[output.buffer];
    if (!in_place) call.claim.replace(i, contents_for(output, call, buffers));
  }
  for (const FlagValue& set : trace_.flags_set) *set.flag = set.value;
  for (std::size_t i = 0; i < count; ++i)
    results.tensors.push_back(Cell::tensor(contents_for(outputs_[i], call, buffers)));
  for (const int source : integer_results_) results.integers.emplace_back(call.registers[source].integer());
  results.structure = trace_.structure;
  return Outcome::Done;
}

CallForm Replay::form_of(Arguments arguments, const Call& call) const {
  const auto argument_of = [&](int variable) { return variable < 0 ? -1 : trace_.variables[variable].argument; };
  CallForm form{.graph = graph_, .hoisted = hoisted_, .assumptions = trace_.assumptions};
  form.precomputes = precomputed_ != nullptr;
  for (std::size_t i = 0; i < argument_count_; ++i)
    form.arguments.push_back({arguments[i].position, trace_.variables[i].stand_in.node});
  for (const Input& input : inputs_) form.slots.push_back(argument_of(input.variable));
  const std::size_t results = outputs_.size() - written_.size();
  for (std::size_t i = 0; i < outputs_.size(); ++i)
    form.outputs.push_back({outputs_[i].buffer, i >= results, i >= results ? argument_of(written_[i - results]) : -1});
  form.outputs.resize(form.outputs.size() + integer_results_.size());
  for (const Source& source : sources_) {
    if (argument_of(source.variable) >= 0) continue;
    form.captured_numbers.emplace(source.symbol.as<ir::SymbolInfo>().name,
                                  ir::constant(source.symbol.dtype(), call.registers[source.target]));
  }
  return form;
}

Replay::Outcome Replay::bind(Arguments arguments, BoundGraph& graph) const {
  Call call;
  const Outcome outcome = prepare(arguments, call);
  Precomputed::Program program{graph_, nullptr, origins_};
  if (precomputed_ && outcome == Outcome::Done) program = *precomputed_->complete(call.inputs, call.exposed);
  graph = {program.graph, device_, options_, std::move(call.inputs), std::move(call.bindings), program.origins};
  if (outcome == Outcome::Done) graph.form = std::make_shared<CallForm>(form_of(arguments, call));
  return outcome;
}

}  // namespace pellucid
