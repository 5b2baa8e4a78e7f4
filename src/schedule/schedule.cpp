#include "schedule/schedule.h"

#include <algorithm>

#include "ir/custom.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/fuse.h"
#include "schedule/movement.h"
#include "schedule/streamed.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// A rough Exp2 may flush a result that bfloat16 can hold, so only lowering and the families ask for one.
bool has_accuracy(Op op) { return (op >= Op::Exp && op <= Op::Erf && op != Op::Exp2) || op == Op::Div; }

/// Inside a kernel a 16-bit float is held as a float32, so only a cast or a store rounds it.
Node widen(const Node& value) { return cast(value, widened(value.dtype())); }

Node arithmetic(const Node& node, Nodes values) {
  if (node.is(Op::Narrow)) return values[0];
  if (node.is(Op::Cast)) return widen(cast(values[0], node.dtype()));
  if (node.is(Op::Bitcast)) return widen(bitcast(cast(values[0], node[0].dtype()), node.dtype()));
  const bool rough = is_half(node.dtype()) && has_accuracy(node.op());
  return apply(node.op(), std::move(values), rough ? Argument(Accuracy::Half) : node.argument());
}

Node reduction(Op op, const Node& value, const Nodes& ranges) {
  if (is_constant(product(extents_of(ranges)), 0)) return identity_of(op, value.dtype());
  Nodes sources{value};
  sources.insert(sources.end(), ranges.begin(), ranges.end());
  return {Op::Reduce, value.type(), sources, ReduceInfo{op, {}}};
}

/// Builds the kernel of one cluster.
class Emitter {
 public:
  explicit Emitter(Rewriter& simplify, bool rounds_products = false)
      : simplify_(simplify), rounds_products_(rounds_products) {}

  Step emit(const Cluster& cluster) {
    for (auto use = cluster.uses.rbegin(); use != cluster.uses.rend(); ++use) {
      const Node& node = (*use)->tensor;
      if (!is_write(node)) {
        // What is stored on the way is used as later kernels will see it.
        const bool stored = std::ranges::find(cluster.outputs, *use) != cluster.outputs.end();
        values_.emplace(*use, stored ? widen(cast(compute(**use), node.dtype())) : compute(**use));
      }
      const std::string name = node.is(Op::Call) ? node.as<std::string>() : std::string(name_of(node.op()));
      if (node.is(Op::After)) step_.after.insert(step_.after.end(), node.sources().begin() + 1, node.sources().end());
      if (node.size() == 0 || is_view(node)) continue;
      step_.fused.push_back(node);
      if (std::ranges::find(step_.ops, name) == step_.ops.end()) step_.ops.push_back(name);
    }
    Nodes stores;
    for (const Use* use : cluster.outputs) stores.push_back(write(*use));
    step_.decisions = cluster.decisions;
    const Node body = substitute(with_gathered_indices(statement(Op::Group, stores)), cluster.renamed);
    return finish(cluster.root().is(Op::Scatter) ? "scatter" : name_, body, cluster.ranges);
  }

  Step copy(const Node& from, const Node& to) {
    const Node at = range(0, product(from.shape()));
    const Node value = is_fill(from) ? under_views(from) : load(address(buffer(from), at));
    step_.fused = {to};
    step_.ops = {is_fill(from) ? "fill" : "copy"};
    step_.decisions = {{.site = "in_place",
                        .op = std::string(name_of(to.op())),
                        .chose = "a copy",
                        .instead_of = "writing in place",
                        .because = "the old value is still needed",
                        .slow_path = true}};
    if (is_fill(from)) step_.decisions.clear();
    return finish("copy", statement(Op::Group, {store(address(output(to), at), value)}), {at});
  }

  /// Makes reads of `old` go through the slot that `written` is stored to, so that no two slots overlap.
  void share_slot(const Node& written, const Node& old) { buffers_.emplace(old, buffer(written)); }

 private:
  Node add_slot(const Node& tensor, DType dtype, const Node& elements) {
    step_.tensors.push_back(tensor);
    return step_.slots.emplace_back(param(static_cast<int>(step_.slots.size()), dtype, {elements}));
  }

  Node buffer(const Node& tensor) {
    const auto [at, fresh] = buffers_.try_emplace(tensor);
    if (fresh) at->second = add_slot(tensor, tensor.dtype(), product(tensor.shape()));
    return at->second;
  }

  Node output(const Node& tensor) {
    Node slot = buffer(tensor);
    step_.written.push_back(static_cast<int>(slot.number()));
    return slot;
  }

  Node checked(const Node& position, const Node& extent, const Node& gate) {
    if (!error_word_) {
      step_.written.push_back(static_cast<int>(step_.slots.size()));
      error_word_ = address(add_slot({}, DType::Int32, index(1)), 0);
    }
    return {Op::CheckIndex, DType::Index, {position, extent, gate, error_word_}};
  }

  /// True, but opaque to the simplifier: it keeps the check of an index that no address depends on.
  static Node after_check(const Node& position) {
    return le(0, bitcast(bitcast(cast(position, DType::Int64), DType::UInt64), DType::Int64));
  }

  Node value_of(const Use& use) {
    if (use.computed) return values_.at(&use);
    if (use.tensor.is(Op::Const) || use.tensor.is(Op::Symbol)) return widen(use.tensor);
    if (is_constant(product(use.tensor.shape()), 0)) return constant(widened(use.tensor.dtype()), 0);
    return widen(load(address(buffer(use.tensor), flatten(use.coordinates, use.tensor.shape())), use.gate));
  }

  /// Whether a Narrow stays in the kernel. It must see each use after its operands.
  bool is_first_rounding(const Use& use) {
    if (!rounds_products_ || use.cluster->anchor != Cluster::Anchor::Tiled) return false;
    const auto is_unrounded = [&](const Use* operand) { return unrounded_.contains(operand->tensor); };
    if (!use.tensor.is(Op::Reduce) && std::ranges::none_of(use.operands, is_unrounded)) return false;
    if (!is_half(use.tensor.dtype())) unrounded_.insert(use.tensor);
    return use.tensor.is(Op::Narrow);
  }

  Node compute(const Use& use) {
    const Node& node = use.tensor;
    Nodes values;
    for (const Use* operand : use.operands) values.push_back(value_of(*operand));
    if (is_first_rounding(use)) return widen(cast(values[0], node.dtype()));
    switch (node.op()) {
      case Op::Const:
      case Op::Symbol: return widen(node);
      case Op::Iota: return use.coordinates[0];
      case Op::Reduce: return reduction(node.as<ReduceInfo>().op, values[0], use.extra);
      case Op::Call:
        if (is_constant(use.extra[0][0], 0)) return constant(node.dtype(), 0);
        name_ = streamed_kernel(node);
        return streamed_value(node, values, use.extra);
      case Op::Scan:
      case Op::Sort: return {node.op(), node.type(), {values[0], use.cluster->ranges.back()}, node.argument()};
      case Op::Gather: {
        const Node position = checked(values[1], node[0].shape()[node.number()], use.gate);
        gathered_.emplace(use.extra[0], position);
        const Nodes symbols = find_all(simplify_(values[0]), Op::Symbol);
        if (position.max() > 0 && std::ranges::find(symbols, use.extra[0]) != symbols.end()) return values[0];
        return where(after_check(position), values[0], constant(values[0].dtype(), is_constant(values[0], 0) ? 1 : 0));
      }
      case Op::Concat: {
        Node value = values.empty() ? constant(widened(node.dtype()), 0) : values.back();
        for (std::size_t i = values.size(); i-- > 1;) value = where(use.extra[i - 1], values[i - 1], value);
        return value;
      }
      default: return is_arithmetic(node.op()) ? arithmetic(node, std::move(values)) : values[0];
    }
  }

  Node write(const Use& use) {
    const Node& node = use.tensor;
    Nodes at = node.is(Op::Update) ? use.extra : use.coordinates;
    Node value = value_of(is_write(node) ? *use.operands.back() : use);
    if (!node.is(Op::Scatter))
      return store(address(output(node), flatten(at, node.shape())), cast(value, node.dtype()));

    const Node row = value_of(*use.operands[0]);
    const Node& rows = node.shape()[0];
    at[0] = checked(row, rows, boolean(true));
    const Node place = address(output(node), flatten(at, node.shape()));
    const Node wide = cast(row, DType::Int64);
    const Node limit = cast(rows, DType::Int64);
    const Node gate =
        after_check(at[0]) & le(is_signed(row.dtype()) ? -limit : constant(DType::Int64, 0), wide) & lt(wide, limit);
    if (const Op op = node.as<ReduceInfo>().op; op != Op::Store) value = binary(op, widen(load(place, gate)), value);
    return store(place, cast(value, node.dtype()), gate);
  }

  /// An index may itself be read at a gathered position, so this repeats until no stand-in is left.
  [[nodiscard]] Node with_gathered_indices(Node body) const {
    for (Node before; !gathered_.empty() && before != body;) before = std::exchange(body, substitute(body, gathered_));
    return body;
  }

  Step finish(const std::string& name, Node body, const Nodes& ranges) {
    Nodes sources{std::move(body)};
    sources.insert(sources.end(), ranges.begin(), ranges.end());
    const Node kernel = statement(Op::Kernel, sources, name);
    NodeMap<Node> numbered;
    Nodes others = find_all(kernel, Op::Range);
    std::ranges::stable_sort(others, {}, &Node::number);
    for (const Nodes& group : {ranges, others}) {
      for (const Node& old : group) numbered.emplace(old, range(static_cast<int>(numbered.size()), old[0]));
    }
    step_.kernel = simplify_(substitute(kernel, numbered));
    return std::move(step_);
  }

  Rewriter& simplify_;
  bool rounds_products_;
  NodeSet unrounded_;  ///< A product, and what follows from it before its first rounding.
  Step step_;
  NodeMap<Node> buffers_;
  std::unordered_map<const Use*, Node> values_;
  NodeMap<Node> gathered_;
  Node error_word_;
  std::string name_ = "fused";
};

/// Adds a custom kernel's launch, after a copy of each tensor that it writes and may not overwrite.
void add_custom(const Cluster& cluster, Rewriter& simplify, Schedule& schedule) {
  const Node& custom = cluster.root();
  const Node grid = kernel_of(custom).grid;
  Step step{.tensors = {custom.sources().begin() + 1, custom.sources().end()},
            .written = written_slots(grid),
            .ops = {grid.as<GridInfo>().name}};
  for (const Node& tensor : step.tensors)
    step.slots.push_back(param(static_cast<int>(step.slots.size()), tensor.dtype(), {product(tensor.shape())}));
  Nodes sources = step.slots;
  sources.insert(sources.begin(), custom[0]);
  step.kernel = custom.with_sources(std::move(sources));
  NodeSet free = cluster.overwritten;
  for (const int slot : step.written) {
    if (slot == std::ssize(step.slots)) {
      step.slots.push_back(param(slot, DType::Int32, {index(1)}));
      step.tensors.emplace_back();
      continue;
    }
    const Node output = step.fused.emplace_back(output_of(custom, slot));
    const Node old = std::exchange(step.tensors[slot], output);
    if (free.erase(old) != 0) {
      schedule.overwrites.emplace(output, old);
    } else {
      schedule.steps.push_back(Emitter(simplify).copy(old, output));
    }
  }
  schedule.steps.push_back(std::move(step));
}

}  // namespace

Schedule schedule(const Prepared& graph, const std::vector<int>& donated) {
  const Fusion fusion = fuse(graph, donated);
  Rewriter simplify(simplify_rules());
  Schedule result;
  for (auto cluster = fusion.clusters.rbegin(); cluster != fusion.clusters.rend(); ++cluster) {
    const Node& root = cluster->root();
    if (root.is(Op::Custom)) {
      add_custom(*cluster, simplify, result);
      continue;
    }
    Emitter emitter(simplify, graph.rounds_products);
    if (cluster->in_place) {
      result.overwrites.emplace(root, root[0]);
      emitter.share_slot(root, root[0]);
    } else if (is_write(root)) {
      result.steps.push_back(Emitter(simplify).copy(root[0], root));
    }
    if (!is_constant(product(extents_of(cluster->ranges)), 0)) result.steps.push_back(emitter.emit(*cluster));
  }
  return result;
}

}  // namespace pellucid::schedule
