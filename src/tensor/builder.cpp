#include "tensor/builder.h"

#include <algorithm>

#include "base/fail.h"
#include "base/float_environment.h"
#include "grad/rules.h"
#include "ops/calls.h"
#include "pellucid/base/decisions.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/tensor/gradients.h"
#include "pellucid/tensor/names.h"
#include "tensor/capture.h"
#include "tensor/evaluate.h"
#include "tensor/names.h"
#include "tensor/placing.h"

namespace pellucid {
namespace {

/// A longer chain of lazy ops is computed before it grows, so that neither a kernel nor the memory that a loop's
/// history holds is without bound.
constexpr int kMaxDepth = 512;

thread_local Numerics thread_policy;

}  // namespace

NumericsScope::NumericsScope(const Numerics& policy) : outer_(std::exchange(thread_policy, policy)) {}

NumericsScope::~NumericsScope() { thread_policy = outer_; }

Numerics current_numerics() { return thread_policy; }

Numerics strictest(const Numerics& a, const Numerics& b) {
  if (a == b) return a;
  publish({.site = "numerics",
           .op = "graph",
           .chose = "the permissions that both policies give",
           .instead_of = "each op's own policy",
           .because = "ops that were built under two policies run as one graph",
           .slow_path = true});
  return {.tf32 = a.tf32 && b.tf32,
          .fp16_accumulate = std::min(a.fp16_accumulate, b.fp16_accumulate),
          .bf16_accumulate = std::min(a.bf16_accumulate, b.bf16_accumulate),
          .flush_denormals = a.flush_denormals && b.flush_denormals,
          .deterministic = a.deterministic || b.deterministic};
}

Builder::Builder(std::string_view op, const std::string& device)
    : op_(op), result_{.device = device.empty() ? nullptr : &pellucid::device(device), .policy = thread_policy} {}

ops::Value Builder::value(const Tensor& x) {
  if (!x.defined()) fail<ValueError>("{}: a tensor is needed, but this one holds nothing", op_);
  Cell& cell = Cell::of(x);
  Contents contents = cell.read();
  if (Capture::current() != nullptr && owner_.empty() && !has_name_scope()) {
    const CellLock lock;
    owner_ = cell.owner;
  }
  const bool other_policy = contents.policy && contents.policy != thread_policy && contents.device != nullptr;
  if ((contents.depth >= kMaxDepth || other_policy) && is_eager()) {
    contents = {};
    evaluate({&cell}, result_.device);
    contents = cell.read();
  }
  if (contents.device != nullptr && result_.device != nullptr && contents.device != result_.device) {
    Device* common = common_device(*result_.device, *contents.device);
    if (common == nullptr) {
      fail<ValueError>("{}: its operands are on {} and {}. Move one with to().", op_, result_.device->name(),
                       contents.device->name());
    }
    contents.device = common;
  }
  if (contents.device != nullptr) result_.device = contents.device;
  if (contents.policy && result_.policy) result_.policy = strictest(*result_.policy, *contents.policy);
  result_.depth = std::max(result_.depth, contents.depth + 1);
  numbers_only_ = numbers_only_ && contents.number;
  return {std::move(contents.node), contents.number};
}

ir::Node Builder::node(const Tensor& x) {
  const ops::Value operand = value(x);
  return ops::convert(operand.node, ops::own_type(operand));
}

ir::Node autocast_operand(const ir::Node& x) {
  const std::optional<DType> dtype = current_autocast();
  return x && dtype && x.dtype() == DType::Float32 ? ops::convert(x, *dtype) : x;
}

ir::Nodes Builder::promoted(const Tensors& tensors) {
  ops::Values values;
  for (const Tensor& tensor : tensors) values.push_back(value(tensor));
  DType dtype = ops::promote(values);
  if (numbers_only_ && is_float(dtype)) dtype = DType::Float32;
  ir::Nodes nodes;
  for (const ops::Value& each : values) nodes.push_back(ops::convert(op_, each, dtype));
  return nodes;
}

Tensor Builder::tensor(ir::Node result) const {
  if (result.is(ir::Op::Buffer) || result.is(ir::Op::Param)) {
    return Cell::tensor({.node = std::move(result), .device = result_.device});
  }
  if (Capture* capture = Capture::current()) {
    const NameScope scope(owner_);
    capture->note(op_, result);
  }
  Contents contents = result_;
  contents.node = std::move(result);
  return Cell::tensor(std::move(contents));
}

Tensor Builder::tensor_or_number(ir::Node result) const {
  if (!numbers_only_) return tensor(std::move(result));
  if (ir::find_all(result, ir::Op::Symbol).empty()) result = ir::constant(result.dtype(), ir::evaluate(result, {}));
  return Cell::tensor({.node = std::move(result), .number = true});
}

Tensor map_elements(std::string_view op, ops::Domain domain, std::initializer_list<const Tensor*> operands,
                    const ops::Definition& definition) {
  const StandardFloats floats;
  Builder builder(op);
  ops::Values values;
  for (const Tensor* operand : operands) values.push_back(builder.value(*operand));
  const bool named =
      ops::is_differentiating() && gradient::has_function_rule(op) && !std::ranges::all_of(values, &ops::Value::number);
  const ops::Definition with_name = [&](const ir::Nodes& in, DType stored) {
    const ir::Node result = definition(in, stored);
    return is_float(result.dtype()) ? ops::named(op, result, in) : result;
  };
  return builder.tensor_or_number(ops::elementwise(op, domain, values, named ? with_name : definition));
}

void check_dtype(std::string_view op, DType dtype) {
  if (dtype >= DType::Index) fail<TypeError>("{}: a tensor cannot have the type {}", op, name_of(dtype));
}

ir::Nodes nodes_of(const Shape& shape) {
  ir::Nodes extents;
  for (const Size& extent : shape) extents.push_back(extent.node());
  return extents;
}

Shape shape_of(const ir::Nodes& extents) { return {extents.begin(), extents.end()}; }

}  // namespace pellucid
