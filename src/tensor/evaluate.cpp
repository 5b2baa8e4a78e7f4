#include "tensor/evaluate.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/lasting.h"
#include "ops/calls.h"
#include "pellucid/base/decisions.h"
#include "pellucid/ir/graph.h"
#include "pellucid/tensor/graph.h"
#include "tensor/builder.h"
#include "tensor/canonical.h"
#include "tensor/capture.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

/// What tensors must agree in to be computed by one graph.
struct Group {
  Device* device = nullptr;
  Numerics policy;

  [[nodiscard]] bool holds(const Contents& contents) const {
    return contents.device == device && contents.policy.value_or(policy) == policy;
  }
};

bool is_view(const Node& node) { return ir::is_movement(node.op()) && !node.is(Op::Concat) && !node.is(Op::Gather); }

const Node& under_views(const Node& node) {
  const Node* at = &node;
  while (is_view(*at)) at = &(*at)[0];
  return *at;
}

/// Whether storing a value spares later graphs any work, and takes no more memory than its source.
bool is_worth_storing(const Node& node) {
  const Node* at = &node;
  while (is_view(*at) && !at->is(Op::Expand)) at = &(*at)[0];
  return !at->is(Op::Expand) && !at->is(Op::Buffer) && !at->is(Op::Const);
}

Node outputs_of(const Claim& claim) {
  Nodes outputs;
  ir::NodeSet seen;
  for (const CellPtr& cell : claim.cells()) {
    if (seen.insert(cell->contents.node).second) outputs.push_back(cell->contents.node);
  }
  return ir::tuple(std::move(outputs));
}

/// Claims those of the cells that are pending and can be computed with the first of them.
Group claim_group(const std::vector<Cell*>& cells, Device* fallback, Claim& claim) {
  CellLock lock;
  while (std::ranges::any_of(cells, [&](const Cell* cell) { return cell->must_wait(lock); })) lock.wait();
  Group group;
  for (Cell* cell : cells) {
    Contents& contents = cell->contents;
    if (!contents.pending() || cell->busy) continue;
    if (contents.device == nullptr) contents.device = fallback;
    if (claim.cells().empty()) group = {contents.device, contents.policy.value_or(Numerics{})};
    if (group.holds(contents)) claim.add(lock, *cell);
  }
  return group;
}

/// A live tensor inside the graph is fused away the first time. If a later graph computes it again, the program is
/// reusing it or carrying it round a loop, so then it is stored, and so are the live tensors that follow from it.
void claim_recomputed(const Group& group, Claim& claim) {
  constexpr std::size_t kRemembered = 1 << 14;
  auto& fused = lasting([] { return std::unordered_set<std::uint64_t>(); });

  const Nodes order = ir::toposort(outputs_of(claim));
  ir::NodeSet again;
  std::vector<std::vector<CellPtr>> live;  // Outlives the lock.
  const CellLock lock;
  if (fused.size() > kRemembered) fused.clear();
  for (const Node& node : order) {
    const auto is_again = [&](const Node& source) { return again.contains(source); };
    if (fused.contains(node.hash()) || std::ranges::any_of(node.sources(), is_again)) again.insert(node);
    std::vector<CellPtr> cells = pending_cells(lock, node);
    if (cells.empty()) continue;
    for (const CellPtr& cell : live.emplace_back(std::move(cells))) {
      if (cell->busy || !group.holds(cell->contents) || !is_worth_storing(node)) continue;
      if (is_again(node)) claim.add(lock, *cell);
      fused.insert(node.hash());
    }
  }
}

/// The Buffers that the graph writes to, and that nothing but the graph and its claimed cells can reach.
ir::NodeSet donatable(const Node& outputs, const Claim& claim) {
  struct Use {
    std::size_t known = 2;  // The list and the map below.
    bool reachable = false;
    bool written = false;
  };
  Nodes order = ir::toposort(outputs);
  order.pop_back();
  ir::NodeMap<Use> uses;
  for (const Node& node : order) {
    uses.emplace(node, Use{});
    for (const Node& source : node.sources()) ++uses.at(source).known;
  }
  for (const Node& output : outputs.sources()) ++uses.at(output).known;
  for (const CellPtr& cell : claim.cells()) ++uses.at(cell->contents.node).known;

  ir::NodeSet buffers;
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    const Use& use = uses.at(*node);
    const bool reachable = use.reachable || node->use_count() > use.known;
    for (const Node& source : node->sources()) uses.at(source).reachable |= reachable;
    if (node->is(Op::Update) || node->is(Op::Scatter) || (node->is(Op::Reshape) && use.written)) {
      uses.at((*node)[0]).written = true;
    }
    if (!node->is(Op::Buffer) || !use.written) continue;
    if (!reachable && is_writable(*node)) {
      buffers.insert(*node);
    } else {
      note_copy("assignment", *node);
    }
  }
  return buffers;
}

BoundGraph bound_graph(const Node& outputs, const Group& group, const ir::NodeSet& donated) {
  const Canonical canonical = number_inputs(outputs);
  BoundGraph graph{.outputs = canonical.outputs, .device = group.device, .options = {.numerics = group.policy}};
  for (const Node& input : canonical.inputs) {
    if (donated.contains(input)) graph.options.donated.push_back(static_cast<int>(graph.inputs.size()));
    graph.inputs.push_back(buffer_of(input));
  }
  return graph;
}

std::vector<BufferPtr> run(const Node& outputs, const Group& group, const Claim& claim) {
  const auto is_stored = [](const Node& node) { return node.is(Op::Reshape) && node[0].is(Op::Buffer); };
  if (std::ranges::all_of(outputs.sources(), is_stored)) {
    std::vector<BufferPtr> buffers;
    for (const Node& output : outputs.sources()) buffers.push_back(buffer_of(output[0]));
    return buffers;
  }
  BoundGraph graph = bound_graph(outputs, group, donatable(outputs, claim));
  graph.outputs = lift_changing_constants(graph.outputs, graph.bindings);
  const ExecutablePtr executable = make_executable(graph.outputs, *graph.device, graph.options);
  if (!graph.options.donated.empty()) claim.start_overwriting(CellLock());
  return executable->run(graph.inputs, graph.bindings);
}

/// Computes one group of the cells. Gives the Buffer node of each value that other graphs should now refer to.
ir::NodeMap<Node> compute(const Group& group, Claim& claim) {
  if (!ops::is_differentiating()) claim_recomputed(group, claim);
  const Node outputs = outputs_of(claim);
  const std::vector<BufferPtr> buffers = run(outputs, group, claim);
  ir::NodeMap<Node> stored;
  for (std::size_t i = 0; i < buffers.size(); ++i)
    stored[outputs[i]] = contents_of(buffers[i], outputs[i].shape()).node;

  // A fill costs less to compute than to load, and each tensor that starts as one is likely to be written.
  const auto is_fill = [](const Node& node) { return under_views(node).is(Op::Const); };
  ir::NodeSet given;
  for (std::size_t i = 0; i < claim.cells().size(); ++i) {
    const Node& node = claim.cells()[i]->contents.node;
    const Node& buffer = stored.at(node);
    const bool needs_own = !given.insert(node).second && is_fill(node);
    claim.replace(i, needs_own ? contents_of(copy_of(*buffer_of(buffer), *group.device), node.shape())
                               : Contents{.node = buffer, .device = group.device});
  }
  for (const auto& [node, buffer] : stored) {
    if (is_fill(node)) stored.erase(node);
  }
  return stored;
}

/// Makes the lazy tensors that contain a stored value refer to its buffer.
void redirect_pending(const Group& group, ir::NodeMap<Node> stored) {
  for (const auto& [node, buffer] : stored) {
    if (node.use_count() == 1) stored.erase(node);
  }
  if (stored.empty()) return;
  std::vector<CellPtr> all;
  std::vector<Cell*> cells;
  Nodes before;
  {
    const CellLock lock;
    all = pending_cells(lock, {});
    for (const CellPtr& cell : all) {
      if (cell->busy || !group.holds(cell->contents)) continue;
      cells.push_back(cell.get());
      before.push_back(cell->contents.node);
    }
  }
  const Node after = ir::substitute(ir::tuple(before), stored);
  const CellLock lock;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (after[i] == before[i] || cells[i]->busy || cells[i]->contents.node != before[i]) continue;
    Contents next = after[i].is(Op::Buffer) ? Contents{.device = group.device} : cells[i]->contents;
    next.node = after[i];
    cells[i]->swap(lock, next);
  }
}

/// The cell whose evaluation gives a tensor's value. Reading must not tie a formula to the default device, nor change a
/// capture's view, nor cut a graph that is being differentiated, so that may be a cell of its own.
CellPtr cell_to_evaluate(std::string_view op, const Tensor& x) {
  Contents contents = Cell::of(x).read();
  if (is_eager() && contents.device != nullptr) return Cell::of(x).shared_from_this();
  const auto is_stand_in = [](const Node& node) { return node.is(Op::Param) || node.is(Op::Symbol); };
  if (is_capturing() && std::ranges::any_of(ir::toposort(contents.node), is_stand_in)) {
    fail<ValueError>(
        "{}: a tensor has no value while a jitted function is captured. Return it and use it outside, or choose with "
        "where().",
        op);
  }
  contents.node = ops::convert(contents.node, ops::own_type({contents.node, contents.number}));
  contents.number = false;
  return std::make_shared<Cell>(std::move(contents), 0);
}

}  // namespace

void evaluate(const std::vector<Cell*>& cells, Device* fallback) {
  for (const Cell* cell : cells) {
    if (fallback == nullptr) fallback = cell->load().device;
  }
  if (fallback == nullptr && !cells.empty()) fallback = &default_device();
  while (true) {
    Group group;
    ir::NodeMap<Node> stored;
    {
      Claim claim;
      group = claim_group(cells, fallback, claim);
      if (claim.cells().empty()) return;
      stored = compute(group, claim);
    }
    if (!ops::is_differentiating()) redirect_pending(group, std::move(stored));
  }
}

bool is_eager() { return Capture::current() == nullptr && !ops::is_differentiating(); }

void evaluate_if_eager(const Tensors& tensors) {
  if (!is_eager()) return;
  std::vector<Cell*> cells;
  for (const Tensor& tensor : tensors) cells.push_back(&Cell::of(tensor));
  evaluate(cells);
}

BufferPtr materialize(std::string_view op, const Tensor& x) {
  const CellPtr cell = cell_to_evaluate(op, x);
  Contents contents = cell->load();
  while (contents.pending()) {
    contents = {};
    evaluate({cell.get()});
    contents = cell->load();
  }
  return buffer_of(contents.node);
}

BufferPtr copy_of(const Buffer& buffer, Device& device) {
  BufferPtr copy = device.create_buffer(buffer.size(), buffer.dtype());
  copy->copy_from(buffer);
  return copy;
}

bool is_writable(const Node& buffer_node) {
  const BufferSpec& spec = static_cast<const Buffer*>(buffer_node.as<ir::BufferInfo>().storage.get())->spec();
  return holders_of(buffer_node) == 1 && !spec.read_only && spec.external == nullptr;
}

void note_copy(std::string_view op, const Node& buffer_node) {
  publish({.site = "donation",
           .op = std::string(op),
           .chose = fmt::format("a copy of {} {}", name_of(buffer_node.dtype()), ops::describe(buffer_node.shape())),
           .instead_of = "writing in place",
           .because = "something else still holds the old value",
           .slow_path = true});
}

void eval(std::span<const Tensor* const> tensors) {
  if (Capture::current() != nullptr) {
    fail<ValueError>(
        "eval: a tensor has no value while a jitted function is captured. Return it and evaluate it outside.");
  }
  if (ops::is_differentiating()) return;
  std::vector<Cell*> cells;
  for (const Tensor* tensor : tensors) {
    if (!Cell::of(*tensor).read().number) cells.push_back(&Cell::of(*tensor));
  }
  evaluate(cells);
  for (const Cell* cell : cells) {
    if (const Node node = cell->load().node; node.is(Op::Buffer)) buffer_of(node)->wait();
  }
}

void eval(const Tensors& tensors) {
  std::vector<const Tensor*> all;
  for (const Tensor& tensor : tensors) all.push_back(&tensor);
  eval(all);
}

BoundGraph bind_graph(const Tensors& tensors) {
  if (Capture::current() != nullptr) fail<ValueError>("bind_graph: cannot be used inside a jitted function");
  Group group{.policy = current_numerics()};
  Nodes outputs;
  for (const Tensor& tensor : tensors) {
    const Contents contents = Cell::of(tensor).read();
    if (group.device == nullptr) group.device = contents.device;
    if (contents.device != nullptr && contents.device != group.device) {
      fail<ValueError>("bind_graph: the tensors are on {} and {}", group.device->name(), contents.device->name());
    }
    if (contents.policy) group.policy = outputs.empty() ? *contents.policy : strictest(group.policy, *contents.policy);
    outputs.push_back(ops::convert(contents.node, tensor.dtype()));
  }
  if (group.device == nullptr) group.device = &default_device();
  return bound_graph(ir::tuple(std::move(outputs)), group, {});
}

}  // namespace pellucid
