#include "tensor/capture.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/collectives.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/scalar.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

thread_local Capture* running = nullptr;

}  // namespace

bool is_capturing() { return running != nullptr; }

bool Flag::get() const { return running != nullptr ? running->read(value_) : value_->load(); }

void Flag::set(bool value) {
  if (running != nullptr) {
    running->write(value_, value);
  } else {
    *value_ = value;
  }
}

Device& device_or_default(Device* device) {
  if (device == nullptr && running != nullptr) device = running->device();
  return device != nullptr ? *device : default_device();
}

Device& device_named(const std::string& name) { return name.empty() ? device_or_default(nullptr) : device(name); }

Capture* Capture::current() { return running; }

Capture::Capture() {
  static std::atomic<std::uint64_t> next_id{1};
  id_ = next_id++;
  running = this;
  ops::restart_turns();
}

Capture::~Capture() { running = nullptr; }

Trace Capture::run(std::span<const JitCache::Argument> arguments, const JitOptions& options,
                   const JitCache::Body& body) {
  Capture capture;
  Trace& trace = capture.trace_;
  {
    ops::Assumptions assumptions;
    JitCache::Values stand_ins;
    for (const JitCache::Argument& argument : arguments) capture.add_argument(argument, options, stand_ins);
    JitCache::Values results = body(stand_ins);
    for (const Tensor& result : results.tensors) trace.results.push_back(Cell::of(result).read());
    for (const Size& result : results.integers) trace.integer_results.push_back(result.node());
    trace.structure = std::move(results.structure);
    trace.assumptions = std::move(assumptions.list);
    capture.collect_writes(arguments, stand_ins);
  }
  capture.resolve_escaped();
  return std::move(trace);
}

int Capture::variable_of(Cell& cell) {
  const auto [entry, added] = variables_.emplace(&cell, static_cast<int>(trace_.variables.size()));
  if (added) trace_.variables.push_back({.cell = cell.shared_from_this(), .generation = cell.generation});
  return entry->second;
}

Contents Capture::read(Cell& cell) {
  const int variable = variable_of(cell);
  if (const auto found = written_.find(variable); found != written_.end()) return found->second;
  Contents& stand_in = trace_.variables[variable].stand_in;
  if (!stand_in.node) {
    const Contents actual = cell.load();
    stand_in = stand_in_for(actual, actual.node.shape());
  }
  return stand_in;
}

void Capture::write(Cell& cell, Contents next) {
  cell.check_not_escaped(id_);
  written_[variable_of(cell)] = std::move(next);
}

bool Capture::read(const std::shared_ptr<std::atomic<bool>>& flag) {
  for (const auto* known : {&trace_.flags_set, &trace_.flags_read}) {
    const auto found = std::ranges::find(*known, flag, &FlagValue::flag);
    if (found != known->end()) return found->value;
  }
  return trace_.flags_read.emplace_back(FlagValue{flag, *flag}).value;
}

void Capture::write(const std::shared_ptr<std::atomic<bool>>& flag, bool value) {
  std::erase_if(trace_.flags_set, [&](const FlagValue& earlier) { return earlier.flag == flag; });
  trace_.flags_set.push_back({flag, value});
}

// The sign is part of the signature, since it decides which end a position counts from. So is needing 64 bits.
Node Capture::symbol_for(std::int64_t value, const std::string& name) {
  constexpr std::int64_t kWide = std::int64_t{1} << 62;
  for (const ir::Bounds bounds : {ir::Bounds{0, INT32_MAX}, {INT32_MIN, -1}, {0, kWide}, {-kWide, -1}}) {
    if (value < bounds.min || value > bounds.max) continue;
    return actuals_.emplace(ir::symbol(name, bounds.min, bounds.max), ir::index(value)).first->first;
  }
  return ir::index(value);
}

Node Capture::symbol_for(std::int64_t value, const Dim& dim, const JitOptions& options) {
  if (value < dim.min || value > dim.max) {
    fail<ValueError>("{}: {} is {}, outside its bounds [{}, {}]", options.name, dim.name, value, dim.min, dim.max);
  }
  if (value % dim.multiple_of != 0) {
    fail<ValueError>("{}: {} is {}, not a multiple of {}", options.name, dim.name, value, dim.multiple_of);
  }
  // An empty axis has a capture of its own. In the other one x[:1] and x[-1:] then have extent 1, and so broadcast.
  const auto is_named = [&](const JitOptions::Axis& axis) { return axis.dim.name == dim.name; };
  const bool is_extent = std::ranges::any_of(options.dynamic, is_named);
  if (is_extent && value == 0) return ir::index(0);
  const std::int64_t least = is_extent ? std::max(dim.min, dim.multiple_of) : dim.min;
  return actuals_.emplace(ir::symbol(dim.name, least, dim.max, dim.multiple_of), ir::index(value)).first->first;
}

Contents Capture::stand_in_for(const Contents& actual, const Nodes& shape) {
  const DType dtype = actual.node.dtype();
  const auto slot = static_cast<int>(actuals_.size());
  const std::string name = fmt::format("_n{}", slot);
  if (device_ == nullptr) device_ = actual.device;
  Contents stand_in{.node = actual.node, .device = actual.device, .number = actual.number};
  if (actual.number && dtype == DType::Int64) {
    const Node symbol = symbol_for(actual.node.number(), name);
    if (symbol.is(Op::Symbol)) stand_in.node = ir::cast(symbol, dtype);
  } else if (!actual.number || is_float(dtype)) {
    stand_in.node = actual.number ? Node(Op::Symbol, dtype, {}, ir::SymbolInfo{name}) : ir::param(slot, dtype, shape);
    actuals_.emplace(stand_in.node, actual.node);
  }
  return stand_in;
}

void Capture::add_argument(const JitCache::Argument& argument, const JitOptions& options, JitCache::Values& stand_ins) {
  Variable variable{.argument = static_cast<int>(trace_.variables.size())};
  if (argument.tensor == nullptr) {
    const auto named = std::ranges::find(options.integers, argument.position, &JitOptions::Integer::argument);
    variable.stand_in.node = named != options.integers.end()
                                 ? symbol_for(argument.integer, named->dim, options)
                                 : symbol_for(argument.integer, fmt::format("_n{}", actuals_.size()));
    stand_ins.integers.emplace_back(variable.stand_in.node);
  } else {
    Cell& cell = Cell::of(*argument.tensor);
    cell.check_not_escaped(0);
    const Contents actual = cell.load();
    Nodes shape = actual.node.shape();
    for (const JitOptions::Axis& dynamic : options.dynamic) {
      if (dynamic.argument != argument.position || actual.number) continue;
      const int axis = ops::normal_axis(options.name + ": dynamic", dynamic.axis, actual.node.rank());
      shape[axis] = symbol_for(actual.node.shape()[axis].number(), dynamic.dim, options);
    }
    variable.stand_in = stand_in_for(actual, shape);
    stand_ins.tensors.push_back(Cell::tensor(variable.stand_in));
  }
  trace_.variables.push_back(std::move(variable));
}

void Capture::collect_writes(std::span<const JitCache::Argument> arguments, const JitCache::Values& stand_ins) {
  auto left = stand_ins.tensors.begin();
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (arguments[i].writable != nullptr) written_[i] = Cell::of(*left).read();
    if (arguments[i].tensor != nullptr) ++left;
  }
  for (int i = 0; i < std::ssize(trace_.variables); ++i) {
    const auto found = written_.find(i);
    if (found == written_.end() || found->second.node == trace_.variables[i].stand_in.node) continue;
    trace_.writes.push_back({i, found->second});
  }
}

// A tensor that the function made and left somewhere becomes the lazy value that it has in this call.
void Capture::resolve_escaped() {
  std::vector<CellPtr> cells;
  Nodes nodes;
  for (const std::weak_ptr<Cell>& made : made_) {
    if (const CellPtr cell = made.lock(); cell && cell->capture == id_) {
      cells.push_back(cell);
      nodes.push_back(cell->load().node);
    }
  }
  trace_.leaked = !cells.empty();
  const Node resolved = ir::transform(ir::tuple(nodes), [&](const Node& node, Nodes sources) {
    if (const auto actual = actuals_.find(node); actual != actuals_.end()) return actual->second;
    const auto is_constant = [](const Node& source) { return source.is(Op::Const); };
    const bool folds = ir::is_arithmetic(node.op()) && std::ranges::all_of(sources, is_constant);
    const Node rebuilt = node.with_sources(std::move(sources));
    return folds ? ir::constant(node.dtype(), ir::evaluate(rebuilt, {})) : rebuilt;
  });
  for (std::size_t i = 0; i < cells.size(); ++i) {
    Contents contents = cells[i]->load();
    contents.node = resolved[i];
    cells[i]->capture = 0;
    cells[i]->store(std::move(contents));
  }
}

}  // namespace pellucid
