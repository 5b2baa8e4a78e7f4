#include "interp/tensor.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "interp/custom.h"
#include "interp/reduction.h"
#include "interp/sample.h"
#include "interp/strided.h"
#include "pellucid/ir/graph.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;
using ir::Scalar;

/// One node to evaluate, with the values of its operands.
struct Task {
  const Node& node;
  std::vector<Strided> operands;
  std::span<const Memory> inputs;
  const ir::Bindings& bindings;
  const Options& options;

  const Strided& operator[](std::size_t i) const { return operands.at(i); }
  [[nodiscard]] Strided allocate(Ints shape) const {
    return Strided::allocate(node.dtype(), std::move(shape), options.mode);
  }
  [[nodiscard]] Strided copy_of(const Strided& x) const {
    Strided result = allocate(x.shape);
    copy(result, x, options.threads);
    return result;
  }
  /// The items of operand `i`, which is a Tuple.
  [[nodiscard]] Ints ints(std::size_t i) const {
    Ints items;
    for (std::int64_t k = 0; k < operands.at(i).shape.at(0); ++k)
      items.push_back(operands[i].storage->get(k).integer());
    return items;
  }
  [[nodiscard]] Value compute(const Operation& operation, std::span<const Value> sources) const {
    return options.mode == Mode::Bounded ? compute_bounded(operation, sources) : compute_strict(operation, sources);
  }
};

/// A sum of products takes its factors, so that the products of a matmul are never stored.
bool sums_products(const Node& node) {
  return node.is(Op::Reduce) && node.as<ir::ReduceInfo>().op == Op::Add && node[0].is(Op::Mul);
}

Nodes operands_of(const Node& node) {
  if (sums_products(node)) return {node[0][0], node[1], node[0][1]};
  if (node.is(Op::Call) || node.is(Op::After)) return {node[0]};
  if (node.is(Op::Output)) return {node[0].sources().begin() + 1, node[0].sources().end()};
  return node.is(Op::Bind) ? Nodes{} : node.sources();
}

/// The shape of elementwise operands, which are scalars or of one shape.
Ints common_shape(const Strided& a, const Strided& b) { return a.shape.empty() ? b.shape : a.shape; }

/// `x` with extent 1 along `axis`, to walk over the starts of the lines along it.
Strided line_starts(Strided x, std::size_t axis) {
  x.shape.at(axis) = std::min<std::int64_t>(x.shape.at(axis), 1);
  return x;
}

std::int64_t checked_index(const Task& task, const Value& index, std::int64_t extent) {
  const std::int64_t i = index.integer();
  const bool sign = is_signed(task.node[1].dtype());
  if (i >= extent || i < (sign ? -extent : 0)) {
    fail<IndexError>("index {} is out of range for an axis of extent {}",
                     sign ? std::to_string(i) : std::to_string(static_cast<std::uint64_t>(i)), extent);
  }
  return i < 0 ? i + extent : i;
}

Strided scalar(const Task& task) {
  Strided result = task.allocate({});
  result.storage->set(0, {ir::evaluate(task.node, task.bindings)});
  return result;
}

Strided tuple(const Task& task) {
  Strided result = Strided::allocate(DType::Index, {std::ssize(task.operands)}, Mode::Strict);
  for (std::int64_t i = 0; i < result.shape[0]; ++i) result.storage->set(i, task[i].storage->get(task[i].offset));
  return result;
}

Strided param(const Task& task) {
  const std::int64_t slot = task.node.number();
  if (slot < 0 || slot >= std::ssize(task.inputs)) fail<ValueError>("the graph's input {} was not given", slot);
  return Strided::borrow(task.node.dtype(), task.ints(0), task.inputs[slot]);
}

Strided arithmetic(const Task& task) {
  Ints shape;
  for (const Strided& x : task.operands) shape = x.shape.empty() ? shape : x.shape;
  std::vector<Strided> sources;
  for (const Strided& x : task.operands) sources.push_back(x.expanded(shape));
  // An axis along which every source repeats is computed once.
  Ints distinct = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const bool repeats = std::ranges::all_of(sources, [&](const Strided& x) { return x.strides[axis] == 0; });
    if (repeats && shape[axis] > 0) distinct[axis] = 1;
  }
  const Strided result = task.allocate(distinct);
  std::vector<const Strided*> tensors{&result};
  for (const Strided& x : sources) tensors.push_back(&x);
  const Operation operation = Operation::of(task.node);
  const int count = static_cast<int>(sources.size());
  for_each_row(tensors, task.options.threads, [&](const Row& row) {
    Value values[3];
    for (std::int64_t i = 0; i < row.length; ++i) {
      for (int k = 0; k < count; ++k) values[k] = sources[k].storage->get(row.at(k + 1, i));
      result.storage->set(row.at(0, i), task.compute(operation, {values, sources.size()}));
    }
  });
  return result.expanded(shape);
}

Strided iota(const Task& task) {
  Strided result = task.allocate(task.ints(0));
  for (std::int64_t i = 0; i < result.shape.at(0); ++i) result.storage->set(i, {Scalar::of(i)});
  return result;
}

Strided reshape(const Task& task) {
  Strided result = task[0].reshaped(task.ints(1));
  return result.storage ? result : task.copy_of(task[0]).reshaped(task.ints(1));
}

Strided expand(const Task& task) { return task[0].expanded(task.ints(1)); }

Strided permute(const Task& task) {
  Strided result{task[0].storage, task[0].offset, {}, {}};
  for (const std::int64_t axis : task.node.as<Ints>()) {
    result.shape.push_back(task[0].shape.at(axis));
    result.strides.push_back(task[0].strides.at(axis));
  }
  return result;
}

Strided slice(const Task& task) { return task[0].sliced(task.ints(1), task.ints(2), task.node.as<Ints>()); }

Strided concat(const Task& task) {
  Strided result = task.allocate(task.ints(0));
  const Ints steps(result.shape.size(), 1);
  Ints starts(result.shape.size());
  for (const Strided& part : std::span(task.operands).subspan(1)) {
    copy(result.sliced(starts, part.shape, steps), part, task.options.threads);
    starts.at(task.node.number()) += part.shape.at(task.node.number());
  }
  return result;
}

Strided gather(const Task& task) {
  const std::size_t axis = task.node.number();
  const Strided& indices = task[1];
  Strided lines = task[0];
  const std::int64_t extent = std::exchange(lines.shape.at(axis), 1);
  lines = lines.expanded(indices.shape);
  const std::int64_t stride = task[0].strides[axis];
  Strided result = task.allocate(indices.shape);
  for_each_row({&result, &indices, &lines}, 1, [&](const Row& row) {
    for (std::int64_t i = 0; i < row.length; ++i) {
      const Value index = indices.storage->get(row.at(1, i));
      Value value = lines.storage->get(row.at(2, i) + checked_index(task, index, extent) * stride);
      if (index.radius != 0) value.radius = kUnknown;
      result.storage->set(row.at(0, i), value);
    }
  });
  return result;
}

Strided update(const Task& task) {
  Strided result = task.copy_of(task[0]);
  copy(result.sliced(task.ints(2), task[1].shape, task.node.as<Ints>()), task[1], task.options.threads);
  return result;
}

Strided scatter(const Task& task) {
  Strided result = task.copy_of(task[0]);
  const Strided& indices = task[1];
  const Operation operation{task.node.as<ir::ReduceInfo>().op, task.node.dtype(), task.node.dtype()};
  bool certain = true;
  for (std::int64_t n = 0; n < indices.shape.at(0); ++n) {
    const Value index = indices.storage->get(indices.offset + n * indices.strides[0]);
    certain = certain && index.radius == 0;
    Strided to = line_starts(result, 0);
    Strided from = line_starts(task[2], 0);
    to.offset += checked_index(task, index, result.shape[0]) * to.strides[0];
    from.offset += n * from.strides[0];
    for_each_row({&to, &from}, 1, [&](const Row& row) {
      for (std::int64_t i = 0; i < row.length; ++i) {
        const Value both[] = {to.storage->get(row.at(0, i)), from.storage->get(row.at(1, i))};
        to.storage->set(row.at(0, i), operation.op == Op::Store ? both[1] : task.compute(operation, both));
      }
    });
  }
  if (!certain && result.storage->radii != nullptr) {
    std::fill_n(result.storage->radii, element_count(result.shape), kUnknown);
  }
  return result;
}

Strided call(const Task& task) { return task[0]; }

Strided output(const Task& task) { return run_custom(task.node, task.operands, task.bindings, task.options); }

float float_at(const std::byte* at) {
  float value = 0;
  std::memcpy(&value, at, sizeof value);
  return value;
}

/// Adds float products to `sums`. Nearly all the time of a model is spent here.
void add_products(const Task& task, const Storage& a, const Storage& b, const Row& row, Sum* sums) {
  const DType dtype = task.node.dtype();
  Sum* sum = sums + row.start[0];
  const std::int64_t sum_step = row.step[0];
  if (task.options.mode == Mode::Bounded) {
    const bool rough = task.options.numerics.tf32 && dtype == DType::Float32;
    const auto factor = [&](Value x) { return rough ? Value{x.scalar, as_tf32(x).radius} : x; };
    for (std::int64_t i = 0; i < row.length; ++i, sum += sum_step) {
      sum->add_product(factor(a.get(row.at(1, i))), factor(b.get(row.at(2, i))));
    }
  } else if (dtype == DType::Float32) {
    const std::byte* x = a.bytes + 4 * row.start[1];
    const std::byte* y = b.bytes + 4 * row.start[2];
    const std::int64_t x_step = 4 * row.step[1];
    const std::int64_t y_step = 4 * row.step[2];
    for (std::int64_t i = 0; i < row.length; ++i) {
      sum[i * sum_step].total += float_at(x + i * x_step) * float_at(y + i * y_step);
    }
  } else {
    for (std::int64_t i = 0; i < row.length; ++i, sum += sum_step) {
      sum->total += round_to(dtype, a.get(row.at(1, i)).real() * b.get(row.at(2, i)).real());
    }
  }
}

/// The narrowest type that a matrix unit may sum the products in.
DType roughest_sum(const Task& task) {
  const Numerics& policy = task.options.numerics;
  if (task.options.mode != Mode::Bounded || task.node.dtype() != DType::Float32) return task.node.dtype();
  if (policy.bf16_accumulate == Accumulate::Narrow) return DType::BFloat16;
  return policy.fp16_accumulate == Accumulate::Narrow ? DType::Float16 : DType::Float32;
}

Strided reduce(const Task& task) {
  const DType dtype = task.node.dtype();
  const bool products = task.operands.size() == 3;
  const Ints shape = products ? common_shape(task[0], task[2]) : task[0].shape;
  Strided result = task.allocate(task.ints(1));
  const std::int64_t outputs = element_count(result.shape);
  const Strided target = result.expanded(shape);
  const Strided a = task[0].expanded(shape);
  const Strided b = products ? task[2].expanded(shape) : a;

  if (products && is_float(dtype)) {
    std::vector<Sum> sums(outputs);
    for_each_row({&target, &a, &b}, task.options.threads,
                 [&](const Row& row) { add_products(task, *a.storage, *b.storage, row, sums.data()); });
    const std::int64_t terms = outputs == 0 ? 0 : element_count(shape) / outputs;
    for (std::int64_t i = 0; i < outputs; ++i) result.storage->set(i, sums[i].result(roughest_sum(task), terms));
    return result;
  }

  std::vector<Accumulator> totals(outputs, {task.node.as<ir::ReduceInfo>().op, dtype, task.options.mode});
  for_each_row({&target, &a, &b}, task.options.threads, [&](const Row& row) {
    for (std::int64_t i = 0; i < row.length; ++i) {
      const Value factors[] = {a.storage->get(row.at(1, i)), products ? b.storage->get(row.at(2, i)) : Value{}};
      totals[row.at(0, i)].add(products ? task.compute({Op::Mul, dtype, dtype}, factors) : factors[0]);
    }
  });
  for (std::int64_t i = 0; i < outputs; ++i) result.storage->set(i, totals[i].result());
  return result;
}

/// Replaces each line along the last axis by what `change` makes of it.
Strided map_lines(const Task& task, const std::function<void(std::vector<Value>&)>& change) {
  const Strided& x = task[0];
  Strided result = task.allocate(x.shape);
  const Strided to = line_starts(result, x.shape.size() - 1);
  const Strided from = line_starts(x, x.shape.size() - 1);
  for_each_row({&to, &from}, task.options.threads, [&](const Row& row) {
    std::vector<Value> line(x.shape.back());
    for (std::int64_t i = 0; i < row.length; ++i) {
      for (std::int64_t k = 0; k < x.shape.back(); ++k) line[k] = x.storage->get(row.at(1, i) + k * x.strides.back());
      change(line);
      for (std::int64_t k = 0; k < x.shape.back(); ++k) result.storage->set(row.at(0, i) + k, line[k]);
    }
  });
  return result;
}

Strided scan(const Task& task) {
  const Accumulator empty(task.node.as<ir::ReduceInfo>().op, task.node.dtype(), task.options.mode);
  return map_lines(task, [&](std::vector<Value>& line) {
    Accumulator total = empty;
    for (Value& value : line) {
      total.add(value);
      value = total.result();
    }
  });
}

Strided sort(const Task& task) {
  return map_lines(task, [&](std::vector<Value>& line) { line = sorted_positions(task.node[0].dtype(), line); });
}

using Evaluator = Strided (*)(const Task&);

Evaluator evaluator_of(Op op) {
  switch (op) {
    case Op::Const:
    case Op::Symbol:
    case Op::Bind: return scalar;
    case Op::Tuple: return tuple;
    case Op::Param: return param;
    case Op::Iota: return iota;
    case Op::Reshape: return reshape;
    case Op::Expand: return expand;
    case Op::Permute: return permute;
    case Op::Slice: return slice;
    case Op::Concat: return concat;
    case Op::Gather: return gather;
    case Op::Update: return update;
    case Op::Scatter: return scatter;
    case Op::After:
    case Op::Call: return call;
    case Op::Custom:  // Each of its outputs runs it.
    case Op::Output: return output;
    case Op::Reduce: return reduce;
    case Op::Scan: return scan;
    case Op::Sort: return sort;
    default: return ir::is_arithmetic(op) ? arithmetic : nullptr;
  }
}

Array to_array(DType dtype, const Strided& value, const Options& options) {
  const DType format = options.mode == Mode::Bounded && is_float(dtype) ? DType::Float64 : dtype;
  Strided dense = Strided::allocate(format, value.shape, options.mode);
  copy(dense, value, options.threads);
  Storage& storage = *std::const_pointer_cast<Storage>(dense.storage);
  return {format, value.shape, std::move(storage.owned_bytes), std::move(storage.owned_radii)};
}

}  // namespace

bool evaluates_tensor_op(Op op) { return evaluator_of(op) != nullptr; }

std::vector<Array> run_tensor(const Node& outputs, std::span<const Memory> inputs, const ir::Bindings& bindings,
                              const Options& options) {
  const Node root = options.mode == Mode::Bounded ? with_calls_opened(outputs) : outputs;
  const Nodes wanted = root.is(Op::Tuple) ? root.sources() : Nodes{root};
  const Nodes order = ir::toposort(root);
  ir::NodeMap<int> uses;
  for (const Node& node : wanted) ++uses[node];
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!uses.contains(*node)) continue;
    if (!evaluates_tensor_op(node->op())) fail<ValueError>("{} is not an op of the tensor stage", name_of(node->op()));
    for (const Node& operand : operands_of(*node)) ++uses[operand];
  }

  ir::NodeMap<Strided> values;
  const auto take = [&](const Node& node) {
    Strided value = values.at(node);
    if (--uses.at(node) == 0) values.erase(node);
    return value;
  };
  for (const Node& node : order) {
    if (!uses.contains(node)) continue;
    Task task{node, {}, inputs, bindings, options};
    for (const Node& operand : operands_of(node)) task.operands.push_back(take(operand));
    values.emplace(node, evaluator_of(node.op())(task));
  }

  std::vector<Array> results;
  for (const Node& node : wanted) results.push_back(to_array(node.dtype(), take(node), options));
  return results;
}

}  // namespace pellucid::interp
