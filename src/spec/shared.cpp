#include "base/lasting.h"
#include "ir/facts.h"
#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace {

using namespace rules;

/// Whether there are `count` sources, which are values of one shape or none.
bool has_operands(const Node& n, std::size_t count) {
  const bool approximates = (n.op() >= Op::Exp && n.op() <= Op::Erf) || n.is(Op::Div);
  if (n.size() != count || n.dtype() == DType::Void || n.lanes() < 1) return false;
  if (argument<std::monostate>(n) == nullptr && !(approximates && argument<Accuracy>(n) != nullptr)) return false;
  return std::ranges::all_of(
      n.sources(), [&](const Node& x) { return is_value(x) && (x.rank() == 0 || may_be_equal(x.shape(), n.shape())); });
}

bool keeps_type(const Node& n) {
  const std::size_t count = n.op() <= Op::Erf ? 1 : 2;
  return has_operands(n, n.is(Op::Fma) ? 3 : count) &&
         std::ranges::all_of(n.sources(), [&](const Node& x) { return x.type() == n.type(); });
}

bool is_gate(const Node& gate, int lanes) {
  return is_value(gate) && gate.dtype() == DType::Bool && (gate.lanes() == 1 || gate.lanes() == lanes);
}

bool reaches(const Node& address, Type type) {
  return is_address(address) && type.dtype != DType::Void && type.lanes >= 1 && address.dtype() == type.dtype &&
         (address.lanes() == 1 || address.lanes() == type.lanes);
}

bool converts(const Node& n) { return has_operands(n, 1) && n[0].lanes() == n.lanes(); }

Rules value_rules() {
  return {
      require("a constant is a value of its type", {Op::Const}, is_literal),
      require("a symbol is a named scalar with sound bounds", {Op::Symbol},
              [](const Node& n) {
                const auto* info = argument<SymbolInfo>(n);
                return info != nullptr && is_scalar(n) && n.size() == 0 && !info->name.empty() &&
                       info->min <= info->max && info->multiple_of >= 1;
              }),
      require("a tuple holds values", {Op::Tuple}, [](const Node& n) { return is_void(n) && takes(n, {}, is_value); }),
      require("a param has a slot, a shape and an element type", {Op::Param},
              [](const Node& n) {
                return has_number(n, 0) && takes(n, {is_shape}) && is_element_type(n.dtype()) && n.lanes() == 1;
              }),
      require("float arithmetic keeps one float type",
              {Op::Sqrt, Op::Exp, Op::Exp2, Op::Log, Op::Sin, Op::Cos, Op::Tanh, Op::Erf, Op::Div, Op::Pow},
              [](const Node& n) { return keeps_type(n) && is_float(n.dtype()); }),
      require("integer arithmetic keeps one integer type", {Op::FloorDiv, Op::Shl, Op::Shr},
              [](const Node& n) { return keeps_type(n) && is_integer(n.dtype()); }),
      require("arithmetic on numbers keeps one type that is not bool", {Op::Neg, Op::Floor, Op::Sub, Op::Mod, Op::Fma},
              [](const Node& n) { return keeps_type(n) && n.dtype() != DType::Bool; }),
      require("arithmetic keeps one type", {Op::Add, Op::Mul, Op::Max, Op::Min}, keeps_type),
      require("logic keeps one type that is not a float", {Op::And, Op::Or, Op::Xor},
              [](const Node& n) { return keeps_type(n) && !is_float(n.dtype()); }),
      require("a comparison takes one type and gives a bool", {Op::Lt, Op::Le, Op::Eq},
              [](const Node& n) {
                return has_operands(n, 2) && n[0].type() == n[1].type() && n.type() == Type(DType::Bool, n[0].lanes());
              }),
      require("a bool selects between values of one type", {Op::Where},
              [](const Node& n) {
                return has_operands(n, 3) && is_gate(n[0], n.lanes()) && n[1].type() == n.type() &&
                       n[2].type() == n.type();
              }),
      require("a cast keeps a value's lanes or an address's element type", {Op::Cast},
              [](const Node& n) { return is_address(n) ? reaches(n[0], n.type()) : converts(n); }),
      require("narrowing goes from float32 to 16 bits", {Op::Narrow},
              [](const Node& n) { return converts(n) && n[0].dtype() == DType::Float32 && is_half(n.dtype()); }),
      require("a bitcast keeps a value's size", {Op::Bitcast},
              [](const Node& n) {
                return converts(n) && size_of(n.dtype()) == size_of(n[0].dtype()) && is_element_type(n.dtype()) &&
                       is_element_type(n[0].dtype());
              }),
  };
}

Rules memory_rules() {
  return {
      require("storage has a size and an element type", {Op::Local, Op::Register},
              [](const Node& n) {
                const auto* info = argument<StorageInfo>(n);
                return info != nullptr && n.size() == 0 && info->size >= 1 && info->offset >= 0 &&
                       n.dtype() != DType::Void && n.lanes() >= 1 && info->offset % size_of(n.dtype()) == 0;
              }),
      require("an address is a buffer and an integer, and has no gate", {Op::Index},
              [](const Node& n) {
                const Test is_buffer = [](const Node& x) {
                  return x.is(Op::Param) || x.is(Op::Local) || x.is(Op::Register);
                };
                return takes(n, {is_buffer, is_whole}) && n.type() == n[0].type();
              }),
      require("a load is (address) or (address, alternative, gate)", {Op::Load},
              [](const Node& n) {
                const bool gated =
                    n.size() == 3 && is_value(n[1]) && n[1].type() == n.type() && is_gate(n[2], n.lanes());
                return (n.size() == 1 || gated) && reaches(n[0], n.type());
              }),
      require("a store is (address, value) or (address, value, gate)", {Op::Store},
              [](const Node& n) {
                return is_void(n) && (n.size() == 2 || (n.size() == 3 && is_gate(n[2], n[1].lanes()))) &&
                       is_value(n[1]) && n[1].rank() == 0 && reaches(n[0], n[1].type());
              }),

  };
}

Rules control_rules() {
  return {
      require("a range has an id and the integer type of its extent", {Op::Range},
              [](const Node& n) { return has_number(n, 0) && takes(n, {is_whole}) && n.type() == n[0].type(); }),
      require("an end closes a range", {Op::End},
              [](const Node& n) { return is_void(n) && takes(n, {is<Op::Range>}); }),
      require("a launch index has the type of its size, index or int32", {Op::Launch},
              [](const Node& n) {
                return argument<LaunchAxis>(n) != nullptr && takes(n, {is_whole}) && n.type() == n[0].type() &&
                       (n.dtype() == DType::Index || n.dtype() == DType::Int32);
              }),
      require("a group holds stores", {Op::Group},
              [](const Node& n) { return is_void(n) && takes(n, {}, is<Op::Store>); }),
      require("a block holds statements", {Op::Block},
              [](const Node& n) { return is_void(n) && takes(n, {}, is_statement); }),
      require("a prefetch has a buffer and an offset", {Op::Prefetch},
              [](const Node& n) { return is_void(n) && takes(n, {is<Op::Param>, is_whole}); }),
      require("a barrier has a scope", {Op::Barrier},
              [](const Node& n) { return is_void(n) && n.size() == 0 && argument<Scope>(n) != nullptr; }),
      require("a matrix instruction adds the product of two operands of one type to registers", {Op::MmaIssue},
              [](const Node& n) {
                const auto* info = argument<MmaInfo>(n);
                return info != nullptr && std::min({info->m, info->n, info->k}) >= 1 && is_void(n) &&
                       takes(n, {is_address, is_address, is_address, is_condition}) &&
                       is_address_in(n[0], Op::Register) && !is_address_in(n[1], Op::Param) &&
                       !is_address_in(n[2], Op::Param) && n[1].dtype() == n[2].dtype();
              }),
  };
}

}  // namespace

const Spec& shared_spec() {
  return lasting([] { return Spec("shared", value_rules() + memory_rules() + control_rules()); });
}

}  // namespace pellucid::ir
