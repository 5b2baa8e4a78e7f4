#pragma once

#include "device/support.h"
#include "pellucid/runtime/executable.h"

/// Small tensor-stage graphs, spelled in primitives so that these tests depend on nothing above the runtime.
namespace pellucid::testing {

using Floats = std::vector<float>;

inline ir::Node input(int slot, const ir::Node& length, DType dtype = DType::Float32) {
  return ir::param(slot, dtype, {length});
}
inline ir::Node input(int slot, int length, DType dtype = DType::Float32) {
  return input(slot, ir::index(length), dtype);
}

inline ir::Node moved(ir::Op op, const ir::Node& x, ir::Nodes shape) {
  return {op, x.dtype(), {x, ir::tuple(std::move(shape))}};
}

inline ir::Node sum_of_last_axis(const ir::Node& x) {
  ir::Nodes shape = x.shape();
  shape.back() = ir::index(1);
  return {ir::Op::Reduce, x.dtype(), {x, ir::tuple(shape)}, ir::ReduceInfo{ir::Op::Add, {x.rank() - 1}}};
}

inline ir::Node take(const ir::Node& x, const ir::Node& indices) {
  return {ir::Op::Gather, x.dtype(), {x, indices}, std::int64_t{0}};
}

inline ir::Node updated(const ir::Node& x, const ir::Node& value, const ir::Node& start) {
  return {ir::Op::Update, x.dtype(), {x, value, ir::tuple({start})}, Ints{1}};
}

/// a[m, k] times the transpose of b[n, k].
inline ir::Node product(const ir::Node& a, const ir::Node& b) {
  const ir::Node one = ir::index(1);
  const ir::Nodes all = {a.shape()[0], b.shape()[0], a.shape()[1]};
  const auto spread = [&](const ir::Node& x, ir::Nodes shape) {
    return moved(ir::Op::Expand, moved(ir::Op::Reshape, ir::cast(x, widened(x.dtype())), std::move(shape)), all);
  };
  return moved(ir::Op::Reshape, sum_of_last_axis(spread(a, {all[0], one, all[2]}) * spread(b, {one, all[1], all[2]})),
               {all[0], all[1]});
}

/// x w^4 for x[rows, 4] and w[4, 4]: four launches with temporaries between them.
inline ir::Node chain_of_products(const ir::Node& rows) {
  ir::Node x = ir::param(0, DType::Float32, {rows, ir::index(4)});
  for (int i = 0; i < 4; ++i) x = product(x, ir::param(1, DType::Float32, {ir::index(4), ir::index(4)}));
  return ir::tuple({x});
}

inline Floats diagonal(float value) { return {value, 0, 0, 0, 0, value, 0, 0, 0, 0, value, 0, 0, 0, 0, value}; }

inline BufferPtr indices(Device& device, const std::vector<std::int64_t>& values) {
  return upload(device, DType::Int64, values);
}

inline BufferPtr first_of(const ExecutablePtr& executable, const std::vector<BufferPtr>& inputs,
                          const ir::Bindings& bindings = {}) {
  return executable->run(inputs, bindings).front();
}

}  // namespace pellucid::testing
