#include "pellucid/tensor/tensor.h"

#include "base/fail.h"
#include "base/float_environment.h"
#include "grad/backward.h"
#include "ops/calls.h"
#include "ops/movement.h"
#include "pellucid/device/group.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/tensor/distributed.h"
#include "pellucid/tensor/manipulation.h"
#include "tensor/builder.h"
#include "tensor/capture.h"
#include "tensor/evaluate.h"

namespace pellucid {
namespace {

Tensor number(ir::Node node) { return Cell::tensor({.node = std::move(node), .number = true}); }

void convert_element(DType from, ir::Scalar value, DType to, void* address) {
  ir::write_scalar(to, ir::compute(ir::Op::Cast, to, from, {&value, 1}), address);
}

}  // namespace

Tensor Tensor::of_number(bool number) { return pellucid::number(ir::boolean(number)); }
Tensor Tensor::of_number(std::int64_t number) { return pellucid::number(ir::constant(DType::Int64, number)); }
Tensor Tensor::of_number(double number) { return pellucid::number(ir::constant(DType::Float64, number)); }
Tensor Tensor::of_number(std::uint64_t number) {
  const auto bits = static_cast<std::int64_t>(number);
  return pellucid::number(ir::constant(bits < 0 ? DType::UInt64 : DType::Int64, bits));
}

Tensor::Tensor(const Size& number) : Tensor(pellucid::number(ops::convert(number.node(), DType::Int64))) {}

Tensor::Tensor(const Tensor& other) : Tensor(other.defined() ? Cell::tensor(other.cell_->read()) : Tensor()) {}

Tensor::Tensor(Tensor&& other) noexcept : cell_(std::move(other.cell_)) { retire(); }

Tensor::~Tensor() { retire(); }

void Tensor::retire() const noexcept {
  if (cell_) cell_->generation.fetch_add(1, std::memory_order_relaxed);
}

Tensor& Tensor::operator=(const Tensor& other) & {
  if (this == &other) return *this;
  if (defined() && other.defined()) {
    cell_->write(other.cell_->read());
  } else {
    alias(Tensor(other));
  }
  return *this;
}

Tensor& Tensor::operator=(Tensor&& other) & {  // NOLINT(performance-noexcept-move-constructor)
  if (this == &other) return *this;
  const Tensor taken = std::move(other);
  return *this = taken;
}

void Tensor::alias(const Tensor& other) & {
  if (cell_ == other.cell_) return;
  retire();
  cell_ = other.cell_;
}

ir::Node Tensor::node() const { return Cell::of(*this).read().node; }
Shape Tensor::shape() const { return shape_of(node().shape()); }
int Tensor::ndim() const { return node().rank(); }
Size Tensor::size() const { return Size(ir::product(node().shape())); }
bool Tensor::is_number() const { return Cell::of(*this).read().number; }

Size Tensor::shape(int axis) const {
  const ir::Node own = node();
  return Size(own.shape()[ops::normal_axis("shape", axis, own.rank())]);
}

DType Tensor::dtype() const {
  const Contents contents = Cell::of(*this).read();
  return ops::own_type({contents.node, contents.number});
}

std::string Tensor::device() const { return device_or_default(Cell::of(*this).read().device).name(); }

Tensor Tensor::T() const {
  return map_node("T", *this, [](const ir::Node& x) {
    const Ints order = ops::normal_axes("T", {}, x.rank());
    return ops::permute(x, {order.rbegin(), order.rend()});
  });
}

Tensor Tensor::mT() const { return matrix_transpose(*this); }

Tensor Tensor::to(const std::string& device) const {
  Device& target = device_named(device);
  const Device* own = Cell::of(*this).read().device;
  if (own == &target) return *this;
  if (own != nullptr && is_group(target) && !is_eager()) return distributed::replicate(*this, {target.name()});
  if (own != nullptr && ops::is_differentiating() && is_float(dtype()) && gradient::has_variable(node())) {
    fail<ValueError>("to: a gradient cannot pass from {} to {}. Move the inputs first, or use stop_gradient.",
                     target.name(), own->name());
  }
  if (own != nullptr) return Cell::tensor(contents_of(copy_of(*materialize("to", *this), target), node().shape()));
  Builder builder("to", target.name());
  return builder.tensor(builder.node(*this));
}

void Tensor::read(DType dtype, void* to, std::size_t count) const {
  const StandardFloats floats;
  if (const ir::Node own = node(); own.is(ir::Op::Const) && count == 1) {
    convert_element(own.dtype(), ir::scalar_of(own), dtype, to);
    return;
  }
  const BufferPtr buffer = materialize("reading a value", *this);
  if (size() != count) fail<ValueError>("cannot read a tensor of shape {} as {} element(s)", to_string(shape()), count);
  const DType own = buffer->dtype();
  if (own == dtype) {
    buffer->copy_out(to, count * size_of(dtype));
    return;
  }
  std::vector<std::byte> stored(count * size_of(own));
  buffer->copy_out(stored.data(), stored.size());
  for (std::size_t i = 0; i < count; ++i) {
    convert_element(own, ir::read_scalar(own, &stored[i * size_of(own)]), dtype,
                    static_cast<std::byte*>(to) + i * size_of(dtype));
  }
}

}  // namespace pellucid
