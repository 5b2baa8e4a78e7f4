// The call of a custom kernel, and its indices, control flow and subgroups.

#include <algorithm>

#include "base/fail.h"
#include "pellucid/symbolic/simplify.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"
#include "tensor/kernel_trace.h"

namespace pellucid::custom {
namespace {

Value coordinate(std::string_view op, const Node& number, const Nodes& extents, int axis) {
  const int at = ops::normal_axis(op, axis, static_cast<int>(extents.size()));
  const Node above = number / ir::product({extents.begin() + at + 1, extents.end()});
  return Trace::current().scoped(ir::simplify(at == 0 ? above : above % extents[at]));
}

/// Hardware moves words between lanes, so anything narrower travels as one.
Value across_lanes(const Value& value, const std::function<Node(const Node&)>& move) {
  Trace& trace = Trace::current();
  const Node x = trace.as("a subgroup operation", value, Trace::kept_type(value));
  if (trace.subgroup() == 1) return Trace::derived(x, {value});
  const Value moved = trace.let(move(size_of(x.dtype()) < 4 ? ir::cast(x, DType::Int32) : x));
  return moved.astype(x.dtype());
}

/// What the scheduler is given for a tensor. The kernel sees its elements in a row, whatever its shape.
Nodes operands_of(Nodes nodes, std::size_t inputs) {
  for (Node& node : std::span(nodes).first(inputs)) {
    while (node.is(Op::Reshape) && node[0].rank() > 0) node = Node(node[0]);
  }
  // Equal fills are one node, which all but one of their users would have to copy.
  for (std::size_t slot = inputs; slot < nodes.size(); ++slot) {
    Node source = nodes[slot];
    while (source.is(Op::Reshape) || source.is(Op::Expand)) source = Node(source[0]);
    if (!source.is(Op::Const)) continue;
    Nodes sources{nodes[slot], ir::index(static_cast<std::int64_t>(slot))};
    sources.insert(sources.end(), nodes.begin(), nodes.begin() + static_cast<std::ptrdiff_t>(inputs));
    nodes[slot] = Node(Op::After, source.type(), std::move(sources));
  }
  return nodes;
}

Tensors call(const std::string& name, const std::function<void(const Builder&)>& body, const Tensors& inputs,
             const Launch& launch) {
  if (launch.out.empty()) fail<ValueError>("{}: a kernel needs at least one output", name);
  Tensors tensors = inputs;
  tensors.insert(tensors.end(), launch.out.begin(), launch.out.end());
  pellucid::Builder probe(name);
  for (const Tensor& tensor : tensors) probe.value(tensor);
  // Tensors that are still formulas are tied to the device here, since the trace is made for it.
  const std::string where = probe.tensor(ir::boolean(false)).device();
  pellucid::Builder builder(name, where);
  Nodes nodes;
  for (const Tensor& tensor : tensors) nodes.push_back(builder.node(tensor));

  Trace trace(name, device(where).target(), launch, tensors);
  body(Builder());
  const auto [custom, written] = trace.finish(operands_of(nodes, inputs.size()));
  Tensors results;
  for (auto slot = static_cast<int>(inputs.size()); slot < std::ssize(nodes); ++slot) {
    const bool changes = std::ranges::find(written, slot) != written.end();
    results.push_back(builder.tensor(changes ? ir::output_of(custom, slot) : nodes[slot]));
  }
  // Outputs that were read one by one would each come from a run of their own, and atomics may make runs differ.
  if (results.size() > 1) evaluate_if_eager(results);
  return results;
}

}  // namespace

Array Builder::input(int number) const { return Trace::current().tensor(number, false); }

Array Builder::output(int number) const { return Trace::current().tensor(number, true); }

Shape Builder::blocks() const { return Trace::current().launch().blocks; }

std::vector<int> Builder::threads() const { return Trace::current().launch().threads; }

Value Builder::block(int axis) const {
  return coordinate("block", Trace::current().block_number(), nodes_of(blocks()), axis);
}

Value Builder::thread(int axis) const {
  Nodes extents;
  for (const int extent : threads()) extents.push_back(ir::index(extent));
  return coordinate("thread", Trace::current().thread_number(), extents, axis);
}

Array Builder::shared(const Shape& shape, DType dtype) const {
  return Trace::current().allocate(Op::Local, shape, dtype);
}

Array Builder::registers(const Shape& shape, DType dtype) const {
  const Array array = Trace::current().allocate(Op::Register, shape, dtype);
  Values at;
  for (const Size& extent : shape) at.push_back(begin_loop(0, extent, 1));
  array.store(at, false);
  for (std::size_t i = 0; i < shape.size(); ++i) end();
  return array;
}

Variable Builder::variable(const Value& initial, std::optional<DType> dtype) const {
  const Array place = Trace::current().allocate(Op::Register, {}, dtype.value_or(Trace::kept_type(initial)));
  place.store({}, initial);
  return Variable(place);
}

Value Builder::begin_loop(const Value& start, const Value& stop, const Value& step) const {
  Trace& trace = Trace::current();
  const Node first = trace.as_index("a loop", start);
  const Node limit = trace.as_index("a loop", stop);
  const Node stride = trace.as_index("a loop", step);
  if (stride.max() <= 0) fail<ValueError>("{}: a loop's step is positive", trace.name());
  const Node count = ir::where(ir::lt(0, stride), ir::ceil_div(limit - first, ir::maximum(stride, 1)), ir::index(0));
  // Range 0 is left for a processor's loop over the threads.
  const Node round = ir::range(trace.depth(), ir::simplify(count));
  const Node i = ir::simplify(first + round * stride);
  trace.open(round, ir::le(first, i) & ir::lt(i, limit));
  return trace.scoped(i);
}

void Builder::begin_when(const Value& condition) const {
  Trace& trace = Trace::current();
  const Node test = trace.as("when", condition, DType::Bool);
  trace.open(test, test);
}

void Builder::begin_otherwise() const { Trace::current().open(Trace::current().reopen_branch(), ir::boolean(true)); }

void Builder::end() const { Trace::current().close(); }

void Builder::loop(const Value& start, const Value& stop, const Value& step,
                   const std::function<void(const Value&)>& body) const {
  body(begin_loop(start, stop, step));
  end();
}

void Builder::when(const Value& condition, const std::function<void()>& then,
                   const std::function<void()>& otherwise) const {
  begin_when(condition);
  then();
  end();
  if (!otherwise) return;
  begin_otherwise();
  otherwise();
  end();
}

void Builder::barrier() const { Trace::current().emit(ir::statement(Op::Barrier, {}, ir::Scope::Block)); }

int Builder::subgroup_size() const { return Trace::current().subgroup(); }

Value Builder::subgroup() const { return Trace::current().scoped(Trace::current().thread_number()) / subgroup_size(); }

Value Builder::lane() const { return Trace::current().scoped(Trace::current().thread_number()) % subgroup_size(); }

void Builder::subgroup_barrier() const {
  if (subgroup_size() > 1) Trace::current().emit(ir::statement(Op::Barrier, {}, ir::Scope::Subgroup));
}

Value Builder::shuffle(const Value& value, const Value& lane) const {
  const Node from = ir::cast(Trace::current().as_index("shuffle", lane) % subgroup_size(), DType::Int32);
  return across_lanes(value, [&](const Node& x) { return Node(Op::FromLane, x.type(), {x, from}); });
}

Value Builder::subgroup_reduce(Combine how, const Value& value) const {
  Value total = value.astype(Trace::kept_type(value));
  Value::apply(op_of(how), {total, total});  // Refuses a wrong type on a device without subgroups too.
  for (std::int64_t mask = 1; mask < subgroup_size(); mask *= 2) {
    const Value other = across_lanes(total, [&](const Node& x) { return Node(Op::Exchange, x.type(), {x}, mask); });
    total = Value::apply(op_of(how), {total, other});
  }
  return total;
}

Value Builder::subgroup_scan(Combine how, const Value& value) const {
  Value total = value.astype(Trace::kept_type(value));
  Value::apply(op_of(how), {total, total});
  for (int distance = 1; distance < subgroup_size(); distance *= 2)
    total = where(lane() >= distance, Value::apply(op_of(how), {shuffle(total, lane() - distance), total}), total);
  return total;
}

}  // namespace pellucid::custom

pellucid::custom::Kernel pellucid::kernel(std::string name, std::function<void(const custom::Builder&)> body) {
  return [name = std::move(name), body = std::move(body)](const Tensors& inputs, const custom::Launch& launch) {
    return custom::call(name, body, inputs, launch);
  };
}
