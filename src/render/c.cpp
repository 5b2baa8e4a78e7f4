#include <algorithm>
#include <cmath>

#include "ir/pairs.h"
#include "pellucid/ir/build.h"
#include "render/printer.h"
#include "render/render.h"
#include "render/x86.h"

namespace pellucid::render {
namespace {

using namespace ir;

int bytes_of(Type type) { return size_of(type.dtype) * type.lanes; }

DType integer_of_size(int bytes, bool is_signed) {
  const int step = std::countr_zero<unsigned>(bytes);
  return static_cast<DType>(static_cast<int>(is_signed ? DType::Int8 : DType::UInt8) + step);
}

DType integer_like(DType dtype, bool is_signed) { return integer_of_size(size_of(dtype), is_signed); }

/// C with the vector extensions of GCC and Clang. A vector of bools has a 32-bit lane of zeros or of ones for each.
/// Builtins stand in for immintrin.h, which takes longer to parse than most kernels take to compile.
class CPrinter final : public Printer {
 public:
  using Printer::Printer;

  std::string source() {
    require("pred", "typedef _Bool pred;");
    std::string arguments;
    for (const Node& buffer : program().buffers) {
      // What is only read may lie in a mapped file, at any address.
      const std::string element = type_name(buffer.type());
      require(element + "u", fmt::format("typedef {0} {0}u __attribute__((aligned(1)));", element));
      arguments += fmt::format("  {0}* const p{1} = buffers[{1}];\n",
                               is_written(buffer) ? element : "const " + element + "u", buffer.number());
    }
    const std::string instructions = body();
    return fmt::format(
        "{}\nvoid {}(void* const* buffers, const i64* scalars, i64 first_block, i64 end_block, char* local) {{\n{}"
        "  for (i64 block = first_block; block < end_block; block++) {{\n{}  }}\n}}\n",
        prelude(), program().name, arguments, instructions);
  }

 private:
  std::string vector_type(Type type) override {
    const DType lane = type.dtype == DType::Bool ? DType::Int32 : type.dtype;
    std::string name = fmt::format("{}x{}", type_name(lane), type.lanes);
    require(name, fmt::format("typedef {0} {1} __attribute__((vector_size({2})));\n"
                              "typedef {0} {1}u __attribute__((vector_size({2}), aligned(1), may_alias));",
                              type_name(lane), name, bytes_of({lane, type.lanes})));
    return name;
  }

  std::string reinterpret(const std::string& value, DType from, DType to) override {
    return fmt::format("((union {{ {} from; {} to; }}){{{}}}).to", type_name(from), type_name(to), value);
  }

  [[nodiscard]] std::string math_function(std::string_view name, DType dtype) const override {
    return fmt::format("__builtin_{}{}", name, dtype == DType::Float32 ? "f" : "");
  }

  std::string scalar_argument(std::size_t number, const Node& symbol) override {
    const std::string bits = fmt::format("scalars[{}]", number);
    return is_float(symbol.dtype()) ? reinterpret(bits, DType::Int64, DType::Float64) : bits;
  }

  bool print_special(const Node& node) override {
    const bool wide_access = (node.is(Op::Load) && node.lanes() > 1) || (node.is(Op::Store) && node[1].lanes() > 1);
    if (wide_access && !node[0][0].is(Op::Register)) {
      node.is(Op::Load) ? print_load(node) : print_store(node);
    } else if (node.is(Op::Launch)) {
      alias(node, "block");
    } else if (node.is(Op::Prefetch)) {
      // As an integer, since the address may lie outside the buffer.
      line("__builtin_prefetch((void*)((u64){} + (u64){} * {}), 0, 2);", name(node[0]), name(node[1]),
           size_of(node[0].dtype()));
    } else if (node.is(Op::Atomic)) {
      print_atomic(node);
    } else if (node.is(Op::Extract)) {
      define(node, fmt::format("{}[{}]", name(node[0]), node.number()));
    } else if (node.is(Op::Vector)) {
      print_vector(node);
    } else if (node.is(Op::Shuffle)) {
      Strings arguments = names(node.sources());
      for (const std::int64_t pick : node.as<Ints>()) arguments.push_back(std::to_string(pick));
      define(node, fmt::format("__builtin_shufflevector({})", joined(arguments)));
    } else if (node.is(Op::Cast) && node[0].dtype() == DType::Float16 && node.dtype() == DType::Float32) {
      print_widened_float16(node);
    } else if (is_arithmetic(node.op()) && node.lanes() > 1) {
      print_arithmetic(node);
    } else {
      return false;
    }
    return true;
  }

  void print_atomic(const Node& node) {
    const Op op = node.as<ReduceInfo>().op;
    const Type type = node[1].type();
    const std::string at = "&" + lvalue(node[0], type);
    const std::string old = lvalue(node[2], type);
    const std::string& value = name(node[1]);
    const std::string order = "__ATOMIC_RELAXED";
    if (op == Op::Store) {
      line("{} = __atomic_exchange_n({}, {}, {});", old, at, value, order);
    } else if (op == Op::Eq) {
      line("{0} = {1}; __atomic_compare_exchange_n({2}, &{0}, {3}, 0, {4}, {4});", old, name(node[3]), at, value,
           order);
    } else if (op == Op::Min || op == Op::Max || is_float(type.dtype)) {
      const std::string next = scalar(binary(op, load(node[2]), node[1]), {old, value});
      line("__atomic_load({}, &{}, {});", at, old, order);
      line("while (!__atomic_compare_exchange({}, &{}, &({}){{{}}}, 1, {}, {})) {{}}", at, old, type_name(type), next,
           order, order);
    } else {
      line("{} = __atomic_fetch_{}({}, {}, {});", old, name_of(op), at, value, order);
    }
  }

  std::string converted(const std::string& value, Type to) {
    return fmt::format("__builtin_convertvector({}, {})", value, type_name(to));
  }

  void print_vector(const Node& node) {
    Strings lanes = names(node.sources());
    for (std::string& lane : lanes) lane.insert(0, node.dtype() == DType::Bool ? "-(i32)" : "");
    const bool uniform = std::ranges::count(node.sources(), node[0]) == node.lanes();
    // Subtracting zero changes no value, not even a zero's sign.
    define(node, uniform ? fmt::format("{} - ({}){{0}}", lanes[0], type_name(node.type()))
                         : fmt::format("{{{}}}", joined(lanes)));
  }

  /// A helper for an access that is gated by lane, which never touches memory behind a closed gate.
  std::string masked(std::string_view verb, Type type) {
    const bool loads = verb == "load";
    const std::string vector = type_name(type);
    const std::string mask = type_name({DType::Bool, type.lanes});
    const int size = size_of(type.dtype);
    std::string native;
    if (type.lanes == 16 && (size == 4 || size == 2)) {
      const std::string raw = type_name({integer_like(type.dtype, true), type.lanes});
      const std::string call =
          fmt::format("__builtin_ia32_{}dqu{}_mask((void*)at, ({})value, __builtin_ia32_cvtd2mask512(gate))", verb,
                      size == 4 ? "si512" : "hi256", raw);
      native =
          fmt::format("#if defined(__AVX512VL__) && defined(__AVX512DQ__) && defined(__AVX512BW__)\n  {}{};\n#else\n",
                      loads ? "value = (" + vector + ")" : "", call);
    } else if (type.lanes == 8 && size == 4) {
      const std::string call =
          loads ? fmt::format("value = ({0})(__builtin_ia32_maskloadd256((void*)at, gate) | (({1})value & ~gate))",
                              vector, mask)
                : fmt::format("__builtin_ia32_maskstored256((void*)at, gate, ({})value)", mask);
      native = fmt::format("#ifdef __AVX2__\n  {};\n#else\n", call);
    }
    std::string function = fmt::format("{}_{}", verb, vector);
    require(function,
            fmt::format("static inline {0} {1}({2}{3}* at, {0} value, {4} gate) {{\n{5}  for (int i = 0; i < {6}; i++) "
                        "if (gate[i]) {7};\n{8}  return value;\n}}",
                        vector, function, loads ? "const " : "", type_name(type.dtype), mask, native, type.lanes,
                        loads ? "value[i] = at[i]" : "at[i] = value[i]", native.empty() ? "" : "#endif\n"));
    return function;
  }

  static Type stored_type(Type type) { return {type.dtype == DType::Bool ? DType::UInt8 : type.dtype, type.lanes}; }

  std::string pointer(const Node& address) { return fmt::format("(void*)({} + {})", name(address[0]), name(address)); }

  void print_load(const Node& node) {
    const Type stored = stored_type(node.type());
    const bool flags = node.dtype() == DType::Bool;
    std::string value = lvalue(node[0], stored, "u");
    if (node.size() > 1) {
      const std::string other = flags ? converted(name(node[1]), stored) : name(node[1]);
      value = node[2].lanes() == 1
                  ? fmt::format("{} ? ({}){} : {}", name(node[2]), type_name(stored), value, other)
                  : fmt::format("{}({}, {}, {})", masked("load", stored), pointer(node[0]), other, name(node[2]));
    }
    define(node, flags ? converted("(" + value + ")", node.type()) + " != 0" : value);
  }

  void print_store(const Node& node) {
    const Type stored = stored_type(node[1].type());
    const std::string value = node[1].dtype() == DType::Bool ? converted("-" + name(node[1]), stored) : name(node[1]);
    if (node.size() > 2 && node[2].lanes() > 1) {
      line("{}({}, {}, {});", masked("store", stored), pointer(node[0]), value, name(node[2]));
    } else {
      line("{}{} = {};", node.size() > 2 ? fmt::format("if ({}) ", name(node[2])) : "", lvalue(node[0], stored, "u"),
           value);
    }
  }

  std::string select(const std::string& mask, const Node& a, const Node& b) {
    const std::string raw =
        type_name({integer_like(a.dtype() == DType::Bool ? DType::Int32 : a.dtype(), true), a.lanes()});
    return fmt::format("({0})((({1}){2} & {4}) | (({1}){3} & ~{4}))", type_name(a.type()), raw, name(a), name(b),
                       fmt::format("__builtin_convertvector({}, {})", mask, raw));
  }

  std::string fused(const Node& node) {
    const std::string vector = type_name(node.type());
    const int bytes = bytes_of(node.type());
    const char kind = node.dtype() == DType::Float32 ? 's' : 'd';
    std::string native;
    if (bytes == 64)
      native = fmt::format(
          "#elif defined(__AVX512F__)\n#define fma_{}(a, b, c) __builtin_ia32_vfmaddp{}512_mask(a, b, c, -1, 4)\n",
          vector, kind);
    if (bytes == 32 || bytes == 16)
      native = fmt::format("#elif defined(__FMA__)\n#define fma_{}(a, b, c) __builtin_ia32_vfmaddp{}{}(a, b, c)\n",
                           vector, kind, bytes == 32 ? "256" : "");
    if (bytes == 16) {
      native += fmt::format(
          "#elif __has_builtin(__builtin_aarch64_fmav4sf)\n#define fma_{0} __builtin_aarch64_fmav{1}{2}f\n"
          "#elif defined(__aarch64__)\n#include <arm_neon.h>\n#define fma_{0}(a, b, c) vfmaq_f{3}(c, a, b)\n",
          vector, node.lanes(), kind, 8 * size_of(node.dtype()));
    }
    require("fma_" + vector, fmt::format("#if __has_builtin(__builtin_elementwise_fma) && defined(__FMA__)\n#define "
                                         "fma_{0} __builtin_elementwise_fma\n"
                                         "{1}#else\n#define fma_{0}(a, b, c) (a * b + c)\n#endif",
                                         vector, native));
    return fmt::format("fma_{}({})", vector, joined(names(node.sources())));
  }

  /// A call of a helper that is one instruction on x86 and runs `portable` elsewhere, or nothing if x86 has none. The
  /// helper's arguments are `a`, `b` and `c`.
  std::string native(std::string_view operation, Type from, DType to, const Strings& arguments,
                     const std::string& portable) {
    const std::string source = type_name(from);
    const std::string result = type_name({to, from.lanes});
    const std::string body = x86_body(operation, from, to, result, portable);
    if (body.empty()) return "";
    require("V", "#define V(type, bytes) type __attribute__((vector_size(bytes)))");
    const std::string function = fmt::format("{}_{}_{}", operation, source, type_name(to));
    Strings parameters;
    for (std::size_t i = 0; i < arguments.size(); ++i) parameters.push_back(fmt::format("{} {}", source, "abc"[i]));
    require(function, fmt::format("static inline {} {}({}) {{\n{}\n}}", result, function, joined(parameters), body));
    return fmt::format("{}({})", function, joined(arguments));
  }

  /// The body of a helper that gives `lane` for each i.
  std::string by_lane(Type result, std::string_view lane) {
    return fmt::format("{} r; for (int i = 0; i < {}; i++) r[i] = {}; return r;", type_name(result), result.lanes,
                       lane);
  }

  /// Lowering leaves this cast only to a target that has F16C.
  std::string widened_float16(const std::string& value) {
    require("widen_f16",
            "static inline f32 widen_f16(f16 a) {\n#ifdef __clang__\n"
            "  return ((union { f16 bits; __fp16 value; }){a}).value;\n#else\n"
            "  return __builtin_ia32_vcvtph2ps((short __attribute__((vector_size(16)))){a})[0];\n#endif\n}");
    return fmt::format("widen_f16({})", value);
  }

  void print_widened_float16(const Node& node) {
    const std::string& half = name(node[0]);
    if (node.lanes() == 1) return define(node, widened_float16(half));
    const std::string whole =
        native("convert", node[0].type(), DType::Float32, {half}, by_lane(node.type(), widened_float16("a[i]")));
    define(node, whole);
    if (whole.empty())
      line("for (int i = 0; i < {}; i++) {}[i] = {};", node.lanes(), name(node), widened_float16(half + "[i]"));
  }

  /// Between integers of any two sizes, or from integers to floats.
  std::string resized(std::string value, Type from, DType to) {
    const int goal = is_float(to) ? std::max(size_of(to), size_of(from.dtype)) : size_of(to);
    const DType integer = is_float(to) ? DType::Int32 : to;
    const std::string direct =
        native("convert", from, integer, {value}, fmt::format("return {};", converted("a", {integer, from.lanes})));
    if (!direct.empty()) return converted(direct, {to, from.lanes});
    // GCC converts lane by lane unless each step at most doubles or halves an integer.
    for (int size = size_of(from.dtype); size != goal;) {
      size = size < goal ? 2 * size : size / 2;
      value =
          converted(value, {integer_of_size(size, is_signed(from.dtype) || size > size_of(from.dtype)), from.lanes});
    }
    return converted(value, {to, from.lanes});
  }

  /// From float32 to integers that int32 holds. Only lanes that are in range are converted.
  std::string truncated(const Node& node) {
    const Bounds range = bounds_of(node.dtype());
    if (node[0].dtype() != DType::Float32 || !range.within(bounds_of(DType::Int32))) return "";
    const Type words{DType::Int32, node.lanes()};
    const std::string function = fmt::format("truncate_{}", type_name(node.type()));
    require(function,
            fmt::format("static inline {0} {1}({2} a) {{\n  const {0} low = a <= {3}.0f, high = a >= {4}.0f;\n"
                        "  const {2} inside = ({2})(({0})a & (a > {3}.0f) & ~high);\n"
                        "  return __builtin_convertvector(inside, {0}) | (low & (i32){3}) | (high & {4});\n}}",
                        type_name(words), function, type_name(node[0].type()), range.min, range.max));
    return resized(fmt::format("{}({})", function, name(node[0])), words, node.dtype());
  }

  std::string vector_cast(const Node& node) {
    const DType from = node[0].dtype();
    if (node.dtype() == DType::Bool) return converted(name(node[0]) + " != 0", node.type());
    if (from == DType::Bool) return converted("-" + name(node[0]), node.type());
    if (is_integer(from)) return resized(name(node[0]), node[0].type(), node.dtype());
    return is_float(node.dtype()) ? converted(name(node[0]), node.type()) : truncated(node);
  }

  std::string integer_fma(const Node& node) {
    const std::string type = type_name(node.type());
    const std::string wraps = type_name({integer_like(node.dtype(), false), node.lanes()});
    if (const auto found = find_pair_products(node)) {
      const auto spread = [&](const Node& x) { return fmt::format("{} - ({}){{0}}", name(x), type); };
      const auto& [a, b, sum] = *found;
      const auto in_two_steps = [&](const std::string& x, const std::string& y, const std::string& z) {
        const std::string products =
            native("pair_products", node.type(), DType::Int32, {x, y},
                   by_lane(node.type(), "(u32)((i16)a[i] * (i16)b[i]) + (u32)((a[i] >> 16) * (b[i] >> 16))"));
        return products.empty() ? "" : fmt::format("({0})(({1}){2} + ({1}){3})", type, wraps, z, products);
      };
      std::string whole = native("add_pair_products", node.type(), DType::Int32, {spread(a), spread(b), name(sum)},
                                 fmt::format("return {};", in_two_steps("a", "b", "c")));
      if (whole.empty()) whole = in_two_steps(spread(a), spread(b), name(sum));
      if (!whole.empty()) return whole;
    }
    return fmt::format("({0})(({1}){2} * ({1}){3} + ({1}){4})", type, wraps, name(node[0]), name(node[1]),
                       name(node[2]));
  }

  /// The instruction passes on a NaN of its second operand only, which is enough where the other is a number.
  std::string bounded_by_constant(const Node& node) {
    const auto is_number = [](const Node& lane) { return lane.is(Op::Const) && !std::isnan(lane.as<double>()); };
    for (const std::size_t side : {0, 1}) {
      if (!is_float(node.dtype()) || !node[side].is(Op::Vector) ||
          !std::ranges::all_of(node[side].sources(), is_number))
        continue;
      return native(name_of(node.op()), node.type(), node.dtype(), {name(node[side]), name(node[1 - side])},
                    by_lane(node.type(), node.is(Op::Max) ? "a[i] > b[i] ? a[i] : b[i]" : "a[i] < b[i] ? a[i] : b[i]"));
    }
    return "";
  }

  /// The expression for a whole vector, or nothing if the extensions have none with the op's meaning.
  std::string vector_expression(const Node& node) {
    const Op op = node.op();
    const Node& a = node[0];
    const Node& b = node.sources().back();
    const std::string type = type_name(node.type());
    const auto as_unsigned = [&](const Node& x) {
      return fmt::format("({}){}", type_name({integer_like(x.dtype(), false), x.lanes()}), name(x));
    };
    if (op == Op::Cast) return vector_cast(node);
    if (op == Op::Bitcast)
      return a.dtype() == DType::Bool || node.dtype() == DType::Bool ? "" : fmt::format("({}){}", type, name(a));
    if (op == Op::Where) return a.lanes() == 1 ? scalar(node, names(node.sources())) : select(name(a), node[1], b);
    if (a.dtype() == DType::Bool) {
      if (op == Op::Max || op == Op::Add || op == Op::Min || op == Op::Mul)
        return fmt::format("{} {} {}", name(a), op == Op::Max || op == Op::Add ? '|' : '&', name(b));
      return is_comparison(op) ? fmt::format("-{} {} -{}", name(a), infix(op), name(b))
                               : fmt::format("{} {} {}", name(a), infix(op), name(b));
    }
    if (is_comparison(op)) return converted(fmt::format("{} {} {}", name(a), infix(op), name(b)), node.type());
    switch (op) {
      case Op::Neg: return may_wrap(node) ? fmt::format("({})-{}", type, as_unsigned(a)) : "-" + name(a);
      case Op::Fma: return is_float(node.dtype()) ? fused(node) : integer_fma(node);
      case Op::Floor:
      case Op::Sqrt:
        return native(name_of(op), node.type(), node.dtype(), {name(a)}, by_lane(node.type(), scalar(node, {"a[i]"})));
      case Op::Max:
      case Op::Min: {
        if (std::string direct = bounded_by_constant(node); !direct.empty()) return direct;
        const std::string is_nan = is_float(node.dtype()) ? fmt::format(" | ({0} != {0})", name(a)) : "";
        return select(fmt::format("({} {} {}){}", name(a), op == Op::Max ? '>' : '<', name(b), is_nan), a, b);
      }
      case Op::Shl:
      case Op::Shr:
        if (!b.bounds().within({0, 8 * size_of(node.dtype()) - 1})) return "";
        return op == Op::Shl ? fmt::format("({})({} << {})", type, as_unsigned(a), as_unsigned(b))
                             : fmt::format("{} >> {}", name(a), name(b));
      default: break;
    }
    if (infix(op).empty()) return "";
    if (may_wrap(node)) return fmt::format("({})({} {} {})", type, as_unsigned(a), infix(op), as_unsigned(b));
    return fmt::format("{} {} {}", name(a), infix(op), name(b));
  }

  void print_arithmetic(const Node& node) {
    const std::string whole = vector_expression(node);
    Strings lanes = names(node.sources());
    define(node, whole);
    if (!whole.empty()) return;
    for (std::string& lane : lanes) lane = node[0].dtype() == DType::Bool ? "(-" + lane + "[i])" : lane + "[i]";
    line("for (int i = 0; i < {}; i++) {}[i] = {}({});", node.lanes(), name(node),
         node.dtype() == DType::Bool ? "-" : "", scalar(node, lanes));
  }
};

}  // namespace

std::string render_c(const Program& program) { return CPrinter(program).source(); }

}  // namespace pellucid::render
