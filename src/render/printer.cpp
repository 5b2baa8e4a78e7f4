#include "render/printer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "pellucid/ir/build.h"

namespace pellucid::render {
namespace {

using namespace ir;

constexpr std::string_view kTypes =
    R"(typedef signed char i8; typedef short i16; typedef int i32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef u16 f16; typedef u16 bf16; typedef float f32;
)";
constexpr std::string_view kWideTypes = "typedef long long i64; typedef unsigned long long u64; typedef double f64;\n";
constexpr std::string_view kLongTypes = "typedef long i64; typedef unsigned long u64;\n";

constexpr std::array kScalarTypes{"pred", "i8",  "i16", "i32",  "i64", "u8",  "u16",
                                  "u32",  "u64", "f16", "bf16", "f32", "f64", "i64"};

std::string_view unsigned_type(DType dtype) { return size_of(dtype) == 8 ? "u64" : "u32"; }

std::string real_literal(double value, DType dtype) {
  // Not fmt's {:a}, which before version 10 takes its decimal mark from the host's locale.
  std::array<char, 32> digits{};
  std::to_chars(digits.begin(), digits.end() - 1, std::fabs(value), std::chars_format::hex);
  return fmt::format("({}0x{}{})", std::signbit(value) ? "-" : "", digits.data(), dtype == DType::Float32 ? "f" : "");
}

}  // namespace

Printer::Printer(const Program& program) : program_(program) {
  for (const Node& node : program.instructions) {
    if (node.is(Op::Store) || node.is(Op::FragmentStore) || node.is(Op::Atomic)) written_.insert(node[0][0]);
  }
}

std::string Printer::body() {
  open_scope();
  for (const Node& node : program_.instructions) {
    if (!print_special(node)) print(node);
  }
  return std::move(text_);
}

std::string Printer::prelude() const {
  return fmt::format("{}{}{}", kTypes, has_long_long() ? kWideTypes : kLongTypes, helpers_);
}

std::string Printer::type_name(Type type) {
  return type.lanes > 1 ? vector_type(type) : kScalarTypes.at(static_cast<std::size_t>(type.dtype));
}

Strings Printer::names(const Nodes& nodes) const {
  Strings result;
  for (const Node& node : nodes) result.push_back(name(node));
  return result;
}

void Printer::alias(const Node& node, std::string text) {
  names_[node].push_back(std::move(text));
  scopes_.back().push_back(node);
}

void Printer::define(const Node& node, const std::string& value) {
  const std::string variable = fmt::format("v{}", variables_++);
  line("{} {}{}{};", type_name(node.type()), variable, value.empty() ? "" : " = ", value);
  alias(node, variable);
}

void Printer::require(const std::string& key, const std::string& definition) {
  if (required_.insert(key).second)
    helpers_ += fmt::format("#ifndef has_{0}\n#define has_{0}\n{1}\n#endif\n", key, definition);
}

void Printer::close_scope() {
  for (const Node& node : scopes_.back()) names_.at(node).pop_back();
  scopes_.pop_back();
}

std::string Printer::lvalue(const Node& address, Type type, std::string_view suffix) {
  if (type == address.type()) return fmt::format("{}[{}]", name(address[0]), name(address));
  return fmt::format("*({}{}{}*)({} + {})", address_space(address[0]), type_name(type), suffix, name(address[0]),
                     name(address));
}

void Printer::print(const Node& node) {
  switch (node.op()) {
    case Op::Const: alias(node, literal(node)); break;
    case Op::Param: alias(node, fmt::format("p{}", node.number())); break;
    case Op::Index: alias(node, name(node[1])); break;
    case Op::Symbol:
      define(node, scalar_argument(std::ranges::find(program_.scalars, node) - program_.scalars.begin(), node));
      break;
    case Op::Local:
      alias(node, fmt::format("l{}", node.as<StorageInfo>().id));
      line("{0}{1}* const {2} = ({0}{1}*)(local + {3});", address_space(node), type_name(node.type()), name(node),
           node.as<StorageInfo>().offset);
      break;
    case Op::Register:
      alias(node, fmt::format("r{}", node.as<StorageInfo>().id));
      line("{} {}[{}];", type_name(node.type()), name(node), node.as<StorageInfo>().size);
      break;
    case Op::Range: {
      const std::string variable = fmt::format("i{}_{}", scopes_.size(), variables_++);
      line("for ({0} {1} = 0; {1} < {2}; {1}++) {{", type_name(node.type()), variable, name(node[0]));
      open_scope();
      alias(node, variable);
      break;
    }
    case Op::If:
      line("if ({}) {{", name(node[0]));
      open_scope();
      break;
    case Op::Else:
      close_scope();
      line("}} else {{");
      open_scope();
      break;
    case Op::End:
    case Op::EndIf:
      close_scope();
      line("}}");
      break;
    case Op::Load:
      define(node, node.size() == 1 ? lvalue(node[0], node.type()) : name(node[1]));
      if (node.size() > 1) line("if ({}) {} = {};", name(node[2]), name(node), lvalue(node[0], node.type()));
      break;
    case Op::Store:
      line("{}{} = {};", node.size() > 2 ? fmt::format("if ({}) ", name(node[2])) : "", lvalue(node[0], node[1].type()),
           name(node[1]));
      break;
    default: define(node, scalar(node, names(node.sources())));
  }
}

std::string Printer::literal(const Node& constant) {
  const DType dtype = constant.dtype();
  const std::string type = type_name(dtype);
  if (is_half(dtype)) return fmt::format("(({}){:#x})", type, half_bits(dtype, constant.as<double>()));
  if (is_float(dtype)) {
    const double value = constant.as<double>();
    if (std::isfinite(value)) return real_literal(value, dtype);
    const std::string bits = fmt::format("{:#x}u", std::bit_cast<std::uint32_t>(static_cast<float>(value)));
    return fmt::format("(({}){})", type, reinterpret(bits, DType::UInt32, DType::Float32));
  }
  const std::int64_t value = constant.number();
  if (dtype == DType::Int32 && value >= 0) return std::to_string(value);
  const std::string_view suffix = has_long_long() ? "ll" : "l";
  if (is_unsigned(dtype) || value == INT64_MIN)
    return fmt::format("(({}){}u{})", type, static_cast<std::uint64_t>(value), suffix);
  return size_of(dtype) == 8 && value >= 0 ? fmt::format("{}{}", value, suffix) : fmt::format("(({}){})", type, value);
}

bool Printer::may_wrap(const Node& node) {
  return is_integer(node.dtype()) && node.bounds() == bounds_of(node.dtype());
}

std::string_view Printer::infix(Op op) {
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
    default: return "";
  }
}

std::string Printer::integer_division(const Node& node, const std::string& a, const std::string& b) {
  const bool quotient = node.is(Op::FloorDiv);
  const std::string_view wide = unsigned_type(node.dtype());
  const std::string plain = fmt::format("({0}){1} {2} ({0}){3}", wide, a, quotient ? '/' : '%', b);
  const bool positive = node[1].min() > 0;
  if (!is_signed(node.dtype()) || (node[0].min() >= 0 && node[1].min() >= 0))
    return positive ? plain : fmt::format("{} ? {} : 0", b, plain);
  if (const auto divisor = integer_of(node[1]); positive && divisor && std::has_single_bit<std::uint64_t>(*divisor)) {
    return quotient ? fmt::format("{} >> {}", a, std::countr_zero<std::uint64_t>(*divisor))
                    : fmt::format("{} & ({} - 1)", a, b);
  }
  const std::string rounds_up = fmt::format("({0} % {1} != 0 && ({0} < 0) != ({1} < 0))", a, b);
  const std::string floored = quotient ? fmt::format("{} / {} - {}", a, b, rounds_up)
                                       : fmt::format("{0} % {1} + ({2} ? {1} : 0)", a, b, rounds_up);
  if (positive) return floored;
  // The least integer divided by -1 traps in hardware.
  const std::string by_minus_one = quotient ? fmt::format("({})-({}){}", type_name(node.dtype()), wide, a) : "0";
  return fmt::format("{0} == 0 ? 0 : {0} == -1 ? {1} : {2}", b, by_minus_one, floored);
}

std::string Printer::shift(const Node& node, const std::string& a, const std::string& b) {
  const int bits = 8 * size_of(node.dtype());
  const std::string shifted =
      node.is(Op::Shl) ? fmt::format("({}){} << {}", unsigned_type(node.dtype()), a, b) : fmt::format("{} >> {}", a, b);
  if (node[1].bounds().within({0, bits - 1})) return shifted;
  const bool keeps_sign = node.is(Op::Shr) && is_signed(node.dtype());
  return fmt::format("(u64){} < {} ? {} : {}", b, bits, shifted,
                     keeps_sign ? fmt::format("{} >> {}", a, bits - 1) : "0");
}

std::string Printer::conversion(const Node& node, const std::string& a) {
  const DType to = node.dtype();
  const DType from = node[0].dtype();
  if (to == DType::Bool) return a + " != 0";
  if (is_half(to) || is_half(from))
    fail<InternalError>("lowering left a cast from {} to {}", name_of(from), name_of(to));
  const std::string plain = fmt::format("({}){}", type_name(to), a);
  if (!is_float(from) || is_float(to)) return plain;
  const double limit = std::ldexp(1.0, 8 * size_of(to) - (is_signed(to) ? 1 : 0));
  return fmt::format("{0} != {0} ? 0 : {0} >= {1} ? {2} : {0} <= {3} ? {4} : {5}", a, real_literal(limit, from),
                     literal(identity_of(Op::Min, to)), real_literal(is_signed(to) ? -limit : 0, from),
                     literal(identity_of(Op::Max, to)), plain);
}

std::string Printer::scalar(const Node& node, const Strings& sources) {
  const Op op = node.op();
  const DType dtype = node.dtype();
  if (!is_arithmetic(op)) fail<InternalError>("{} cannot be rendered for this target", name_of(op));
  const std::string& a = sources.front();
  const std::string& b = sources.back();
  const auto call = [&](std::string_view function) {
    return fmt::format("{}({})", math_function(function, dtype), joined(sources));
  };
  const std::string wide = may_wrap(node) ? fmt::format("({})", unsigned_type(dtype)) : "";
  switch (op) {
    case Op::Neg: return fmt::format("-{}{}", wide, a);
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return fmt::format("{0}{1} {2} {0}{3}", wide, a, infix(op), b);
    case Op::Fma:
      return is_float(dtype) ? call("fma") : fmt::format("{0}{1} * {0}{2} + {0}{3}", wide, a, sources[1], b);
    case Op::Floor: return is_float(dtype) ? call("floor") : a;
    case Op::FloorDiv: return integer_division(node, a, b);
    case Op::Mod:
      if (!is_float(dtype)) return integer_division(node, a, b);
      return fmt::format("{0} == 0 ? {1}({0}, {2}) : ({0} < 0) != ({2} < 0) ? {0} + {2} : {0}", call("fmod"),
                         math_function("copysign", dtype), b);
    case Op::Max:
    case Op::Min:
      return fmt::format("{0} {2} {1}{3} ? {0} : {1}", a, b, op == Op::Max ? '>' : '<',
                         is_float(dtype) ? fmt::format(" || {0} != {0}", a) : "");
    case Op::Shl:
    case Op::Shr: return shift(node, a, b);
    case Op::Where: return fmt::format("{} ? {} : {}", a, sources[1], b);
    case Op::Cast:
    case Op::Narrow: return conversion(node, a);
    case Op::Bitcast: return reinterpret(a, node[0].dtype(), dtype);
    default: return infix(op).empty() ? call(name_of(op)) : fmt::format("{} {} {}", a, infix(op), b);
  }
}

}  // namespace pellucid::render
