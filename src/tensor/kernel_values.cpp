// The arithmetic of a custom kernel's values, and the accesses to its arrays.

#include "base/fail.h"
#include "ops/math.h"
#include "pellucid/spec/stages.h"
#include "tensor/builder.h"
#include "tensor/kernel_trace.h"

namespace pellucid::custom {
namespace {

Node widen(const Node& x) { return ir::cast(x, widened(x.dtype())); }

/// `expected` is for Eq alone.
Value update(const Array& array, Op op, const Values& at, const Value& value, const Value* expected = nullptr) {
  Trace& trace = Trace::current();
  const DType dtype = array.dtype();
  if (is_float(dtype) ? dtype != DType::Float32 || op != Op::Add : size_of(dtype) < 4) {
    fail<TypeError>("{}: atomics take integers of 32 or 64 bits, and an atomic add float32 too, not {}", trace.name(),
                    name_of(dtype));
  }
  if (is_float(dtype) && current_numerics().deterministic) {
    fail<ValueError>("{}: an atomic add of floats has no fixed order, and the numerics policy is deterministic",
                     trace.name());
  }
  const auto [address, valid] = trace.locate("an atomic", array, at, true);
  if (address[0].is(Op::Register)) fail<ValueError>("{}: atomics are for outputs and shared memory", trace.name());
  const Node old = trace.new_register(dtype);
  Nodes sources{address, trace.as("an atomic", value, dtype), old};
  if (expected != nullptr) sources.push_back(trace.as("an atomic", *expected, dtype));
  trace.emit_checked(valid, ir::statement(Op::Atomic, sources, ir::ReduceInfo{op, {}}),
                     {ir::store(old, ir::constant(dtype, 0))});
  return trace.scoped(ir::load(old));
}

}  // namespace

Op op_of(Combine how) {
  constexpr std::array kOps{Op::Add, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor};
  return kOps.at(static_cast<std::size_t>(how));
}

Value::Value(const Size& size)
    : node_(size.is_constant() ? ir::constant(DType::Int64, size.value()) : size.node()), number_(size.is_constant()) {}

Value::Value(const Tensor& number) : number_(true) {
  if (!number.defined() || !number.is_number())
    fail<TypeError>("kernel: a tensor cannot be used as a value. Pass it as an input, and index it.");
  node_ = Cell::of(number).read().node;
}

Value Value::astype(DType dtype) const {
  Trace& trace = Trace::current();
  check_dtype("astype", dtype);
  const bool adopts = number_ && (is_float(dtype) || (is_integer(dtype) && is_integer(this->dtype())));
  return Trace::derived(widen(adopts ? trace.as("astype", *this, dtype) : ir::cast(trace.node(*this), dtype)), {*this});
}

Value Value::bitcast(DType dtype) const {
  Trace& trace = Trace::current();
  const Node x = trace.node(*this);
  const auto is_plain = [](DType type) { return type > DType::Bool && type < DType::Index; };
  if (!is_plain(x.dtype()) || !is_plain(dtype) || size_of(x.dtype()) != size_of(dtype))
    fail<TypeError>("{}: the bits of {} cannot be read as {}", trace.name(), name_of(x.dtype()), name_of(dtype));
  return Trace::derived(widen(ir::bitcast(x, dtype)), {*this});
}

Value Value::apply(Op op, const Values& operands) {
  Trace& trace = Trace::current();
  const std::string_view name = ir::name_of(op);
  if (op < Op::Neg || op > Op::Where || operands.size() != (op <= Op::Erf ? 1U : (op < Op::Fma ? 2U : 3U)))
    fail<ValueError>("{}: {} is no arithmetic on {} operands", trace.name(), name, operands.size());
  const Values alike(operands.begin() + (op == Op::Where ? 1 : 0), operands.end());
  const DType dtype = trace.common_type(name, alike);
  Nodes sources;
  if (op == Op::Where) sources.push_back(trace.as("where", operands[0], DType::Bool));
  for (const Value& operand : alike) {
    sources.push_back(dtype == DType::Index && !operand.number_ ? trace.as_index(name, operand)
                                                                : trace.as(name, operand, dtype));
  }
  if (op == Op::FloorDiv && is_float(dtype)) return Trace::derived(ops::floor_divide(sources[0], sources[1]), operands);
  Node result = ir::apply(op, std::move(sources));
  if (!accepts(ir::shared_spec(), result))
    fail<TypeError>("{}: {} does not take {}. Convert it with astype.", trace.name(), name, name_of(dtype));
  return Trace::derived(std::move(result), operands);
}

Value Value::operator~() const {
  if (dtype() == DType::Bool) return *this ^ true;
  if (is_float(dtype())) fail<TypeError>("{}: a float has no bits to invert", Trace::current().name());
  return is_signed(dtype()) ? -1 - *this : *this ^ Trace::derived(ir::constant(dtype(), -1), {});
}

Value abs(const Value& x) { return Trace::derived(ops::abs(Trace::current().node(x)), {x}); }

Size Array::shape(int axis) const { return shape_[ops::normal_axis("shape", axis, static_cast<int>(shape_.size()))]; }

Value Array::load(const Values& at) const {
  Trace& trace = Trace::current();
  const auto [address, valid] = trace.locate("a load", *this, at, false);
  const Node value = widen(ir::load(address));
  if (!writable_ && ir::is_constant(valid, 1)) return trace.scoped(value);
  const Node copy = trace.new_register(value.dtype());
  trace.emit_checked(valid, ir::store(copy, value), {ir::store(copy, ir::constant(value.dtype(), 0))});
  return trace.scoped(ir::load(copy));
}

Value Array::load(const Values& at, const Value& outside) const {
  Trace& trace = Trace::current();
  const auto [address, valid] = trace.locate("a load", *this, at, false);
  return trace.let(ir::where(valid, widen(ir::load(address, valid)), trace.as("a load", outside, widened(dtype()))));
}

void Array::store(const Values& at, const Value& value) const {
  Trace& trace = Trace::current();
  const auto [address, valid] = trace.locate("a store", *this, at, true);
  trace.emit_checked(valid, ir::store(address, trace.as("a store", value, dtype())));
}

Value Array::atomic(Combine how, const Values& at, const Value& value) const {
  return update(*this, op_of(how), at, value);
}

Value Array::exchange(const Values& at, const Value& value) const { return update(*this, Op::Store, at, value); }

Value Array::compare_exchange(const Values& at, const Value& expected, const Value& value) const {
  return update(*this, Op::Eq, at, value, &expected);
}

}  // namespace pellucid::custom
