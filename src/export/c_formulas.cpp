#include "export/c_formulas.h"

#include "base/fail.h"
#include "base/join.h"
#include "export/c_text.h"
#include "pellucid/ir/scalar.h"

namespace pellucid::exporting {
namespace {

using ir::Node;
using ir::Op;

std::string literal(std::int64_t value) { return value == INT64_MIN ? "INT64_MIN" : fmt::format("INT64_C({})", value); }

std::string_view infix_of(Op op) {
  switch (op) {
    case Op::Add: return "+";
    case Op::Sub: return "-";
    case Op::Mul: return "*";
    case Op::Div: return "/";
    case Op::And: return "&";
    case Op::Or: return "|";
    case Op::Xor: return "^";
    case Op::Lt: return "<";
    case Op::Le: return "<=";
    case Op::Eq: return "==";
    default: return {};
  }
}

/// Rounds or wraps a value to its type.
std::string as_type(DType dtype, const std::string& value) {
  if (dtype == DType::Float64 || dtype == DType::Index) return value;
  if (dtype == DType::Bool) return fmt::format("({}) != 0", value);
  return fmt::format("({})({})", dtype == DType::Float32 ? "float" : fmt::format("{}_t", name_of(dtype)), value);
}

[[noreturn]] void refuse(const Node& node) {
  fail<ValueError>("export: a run-time number goes through {} in {}, which exported code cannot do. Pass a tensor.",
                   name_of(node.op()), name_of(node.dtype()));
}

}  // namespace

void CFormulas::refuse_if(const std::string& condition, const std::string& message) {
  statements_ += fmt::format("  if ({}) return {};\n", condition, c_string(message));
}

void CFormulas::add_symbol(const Node& symbol, const std::string& value, const std::string& label) {
  const auto& info = symbol.as<ir::SymbolInfo>();
  if (symbols_.empty()) refuse_if("!sizes", "the sizes are missing");
  symbols_[info.name] = places_[symbol] = count_++;
  const std::string own = value_of(symbol);
  statements_ += fmt::format("  {} = {};\n", own, as_type(symbol.dtype(), value));
  if (is_float(symbol.dtype())) return;
  refuse_if(fmt::format("{0} < {1} || {0} > {2}", own, literal(info.min), literal(info.max)),
            fmt::format("{} is outside its bounds of {} to {}", label, info.min, info.max));
  if (info.multiple_of > 1) {
    refuse_if(fmt::format("{} % {} != 0", own, info.multiple_of),
              fmt::format("{} is not a multiple of {}", label, info.multiple_of));
  }
}

std::string CFormulas::value_of(const Node& node) const {
  return fmt::format("v[{}].{}", places_.at(node), is_float(node.dtype()) ? 'f' : 'i');
}

std::string CFormulas::integer_expression(const Node& node) const {
  const Node& last = node.sources().back();
  const std::string a = last.dtype() == DType::UInt64 ? "(uint64_t)" + value_of(node[0]) : value_of(node[0]);
  const std::string b = value_of(last);
  if (is_comparison(node.op())) return fmt::format("{} {} {}", a, infix_of(node.op()), b);
  if (!infix_of(node.op()).empty()) return fmt::format("(uint64_t){} {} (uint64_t){}", a, infix_of(node.op()), b);
  if (node.is(Op::Cast) && is_float(last.dtype()) && node.dtype() != DType::Bool) {
    const ir::Bounds limits = ir::bounds_of(node.dtype());
    if (node.dtype() == DType::UInt64) refuse(node);
    return fmt::format("pel_saturate({}, {}, {})", a, literal(limits.min), literal(limits.max));
  }
  if (node.dtype() == DType::UInt64 && (node.is(Op::FloorDiv) || node.is(Op::Mod))) refuse(node);
  switch (node.op()) {
    case Op::Cast:
    case Op::Floor: return a;
    case Op::Neg: return "-(uint64_t)" + a;
    case Op::FloorDiv: return fmt::format("pel_floor_div({}, {})", a, b);
    case Op::Mod: return fmt::format("pel_mod({}, {})", a, b);
    case Op::Max: return fmt::format("{0} > {1} ? {0} : {1}", a, b);
    case Op::Min: return fmt::format("{0} < {1} ? {0} : {1}", a, b);
    default: refuse(node);
  }
}

std::string CFormulas::real_expression(const Node& node) const {
  std::vector<std::string> in;
  for (const Node& source : node.sources()) in.push_back(value_of(source));
  if (!infix_of(node.op()).empty()) return joined(in, fmt::format(" {} ", infix_of(node.op())));
  switch (node.op()) {
    case Op::Cast: return node[0].dtype() == DType::UInt64 ? "(uint64_t)" + in[0] : in[0];
    case Op::Neg: return "-" + in[0];
    case Op::Max: return fmt::format("{0} > {1} || isnan({0}) ? {0} : {1}", in[0], in[1]);
    case Op::Min: return fmt::format("{0} < {1} || isnan({0}) ? {0} : {1}", in[0], in[1]);
    case Op::Fma: return fmt::format("fma{}({})", node.dtype() == DType::Float32 ? "f" : "", joined(in));
    case Op::Pow: return fmt::format("pow({})", joined(in));
    default: break;
  }
  // The ops from Floor to Erf have the names of their functions in C.
  if (node.op() < Op::Floor || node.op() > Op::Erf) refuse(node);
  return fmt::format("{}({})", name_of(node.op()), in[0]);
}

void CFormulas::define(const Node& node) {
  if (node.is(Op::Symbol)) {
    const auto found = symbols_.find(node.as<ir::SymbolInfo>().name);
    if (found == symbols_.end())
      fail<InternalError>("export: nothing gives {} a value", node.as<ir::SymbolInfo>().name);
    places_[node] = found->second;
    return;
  }
  const int place = places_[node] = count_++;
  if (node.is(Op::Const)) {
    statements_ += fmt::format("  v[{}].i = {};\n", place, literal(ir::scalar_of(node).bits));
    return;
  }
  if (!ir::is_arithmetic(node.op()) || is_half(node.dtype())) refuse(node);
  if (node.dtype() == DType::Index && (node.is(Op::Add) || node.is(Op::Mul))) {
    return refuse_if(fmt::format("__builtin_{}_overflow({}, {}, &{})", name_of(node.op()), value_of(node[0]),
                                 value_of(node[1]), value_of(node)),
                     "a size does not fit 64 bits");
  }
  std::string value;
  if (node.is(Op::Where)) {
    value = fmt::format("{} ? {} : {}", value_of(node[0]), value_of(node[1]), value_of(node[2]));
  } else {
    value = is_float(node.dtype()) ? real_expression(node) : integer_expression(node);
  }
  statements_ += fmt::format("  {} = {};\n", value_of(node), as_type(node.dtype(), value));
}

int CFormulas::add(const Node& expression) {
  for (const Node& node : ir::toposort(expression, [&](const Node& each) { return !places_.contains(each); })) {
    if (!places_.contains(node)) define(node);
  }
  return places_.at(expression);
}

void CFormulas::require(const Node& condition, const std::string& message) {
  if (!required_.insert(condition).second) return;
  add(condition);
  refuse_if("!" + value_of(condition), message);
}

}  // namespace pellucid::exporting
