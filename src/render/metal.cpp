#include <algorithm>

#include "base/fail.h"
#include "render/printer.h"
#include "render/render.h"

namespace pellucid::render {
namespace {

using namespace ir;

// Metal's default is fast math, which assumes that there is no NaN and fuses multiplies and adds.
constexpr std::string_view kOpening = R"(#include <metal_stdlib>
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
using namespace metal;
)";

constexpr std::string_view kBasics = R"(typedef bool pred;
template <class T, int N> struct alignas(sizeof(T) * N) Lanes { T at[N]; };)";

constexpr std::string_view kBothMemories = "mem_flags::mem_threadgroup | mem_flags::mem_device";

/// The type that Metal computes with. A 16-bit float is otherwise kept as its bits.
std::string_view native_type(DType dtype) {
  if (dtype == DType::Float32) return "float";
  if (!is_half(dtype)) fail<ValueError>("Metal has no matrices of {}", name_of(dtype));
  return dtype == DType::Float16 ? "half" : "bfloat";
}

/// The Metal Shading Language, version 3.2. Arithmetic is scalar, and a vector is what one load or store moves.
class MetalPrinter final : public Printer {
 public:
  using Printer::Printer;

  std::string source() {
    require("basics", std::string(kBasics));
    Strings parameters;
    for (const Node& buffer : program().buffers) {
      parameters.push_back(fmt::format("{0}device {1}* p{2} [[buffer({2})]]", is_written(buffer) ? "" : "const ",
                                       type_name(buffer.type()), buffer.number()));
    }
    // The one threadgroup argument gets index 0 without an attribute.
    parameters.insert(parameters.end(), {fmt::format("constant i64* scalars [[buffer({})]]", program().buffers.size()),
                                         "threadgroup char* local", "uint block [[threadgroup_position_in_grid]]",
                                         "uint member [[thread_index_in_threadgroup]]"});
    const std::string instructions = body();
    return fmt::format("{}{}\n[[max_total_threads_per_threadgroup({})]]\nkernel void {}(\n    {}) {{\n{}}}\n", kOpening,
                       prelude(), program().threads, program().name, joined(parameters, ",\n    "), instructions);
  }

 private:
  std::string vector_type(Type type) override {
    return fmt::format("Lanes<{}, {}>", type_name(type.dtype), type.lanes);
  }

  std::string reinterpret(const std::string& value, DType from, DType to) override {
    if (from == DType::Bool || to == DType::Bool) return fmt::format("({}){}", type_name(to), value);
    return fmt::format("as_type<{}>(({})({}))", type_name(to), type_name(from), value);
  }

  [[nodiscard]] std::string math_function(std::string_view name, DType /*dtype*/) const override {
    return fmt::format("precise::{}", name);
  }

  std::string scalar_argument(std::size_t number, const Node& symbol) override {
    const std::string bits = fmt::format("scalars[{}]", number);
    return is_float(symbol.dtype()) ? reinterpret(bits, DType::UInt32, DType::Float32) : bits;
  }

  [[nodiscard]] bool has_long_long() const override { return false; }

  [[nodiscard]] std::string_view address_space(const Node& buffer) const override {
    if (buffer.is(Op::Param)) return is_written(buffer) ? "device " : "const device ";
    return buffer.is(Op::Local) ? "threadgroup " : "thread ";
  }

  bool print_special(const Node& node) override {
    switch (node.op()) {
      case Op::Launch: define(node, node.as<LaunchAxis>() == LaunchAxis::Block ? "block" : "member"); break;
      case Op::Vector: define(node, "{{" + joined(names(node.sources())) + "}}"); break;
      case Op::Extract: define(node, fmt::format("{}.at[{}]", name(node[0]), node.number())); break;
      case Op::Exchange: print_shuffle(node, "simd_shuffle_xor", std::to_string(node.number())); break;
      case Op::FromLane: print_shuffle(node, "simd_shuffle", name(node[1])); break;
      case Op::Atomic: print_atomic(node); break;
      case Op::Prefetch: break;
      case Op::Barrier:
        line("{}_barrier({});", node.as<Scope>() == Scope::Subgroup ? "simdgroup" : "threadgroup", kBothMemories);
        break;
      case Op::Cast: return print_half_conversion(node);
      default: return print_matrix(node);
    }
    return true;
  }

  std::string as_native(const Node& value) {
    return is_half(value.dtype()) ? fmt::format("as_type<{}>({})", native_type(value.dtype()), name(value))
                                  : name(value);
  }

  bool print_half_conversion(const Node& node) {
    if (is_half(node.dtype()) && node[0].dtype() == DType::Float32) {
      define(node, fmt::format("as_type<u16>(({}){})", native_type(node.dtype()), name(node[0])));
    } else if (is_half(node[0].dtype()) && node.dtype() == DType::Float32) {
      define(node, "(float)" + as_native(node[0]));
    } else {
      return false;
    }
    return true;
  }

  /// Metal shuffles neither bools nor 64 bits.
  void print_shuffle(const Node& node, std::string_view function, const std::string& lane) {
    const auto moved = [&](const std::string& value) {
      return fmt::format("{}({}, (ushort){})", function, value, lane);
    };
    const std::string value = name(node[0]);
    if (size_of(node.dtype()) == 8) {
      define(node, fmt::format("(u64){} << 32 | {}", moved("(u32)((u64)" + value + " >> 32)"), moved("(u32)" + value)));
    } else {
      define(node, moved(node.dtype() == DType::Bool ? "(u32)" + value : value));
    }
  }

  void print_atomic(const Node& node) {
    const Op op = node.as<ReduceInfo>().op;
    const DType dtype = node[1].dtype();
    if (size_of(dtype) != 4) fail<ValueError>("Metal has no atomics on {}. Use 32 bits", name_of(dtype));
    const bool is_int = dtype == DType::Int32;
    const std::string place =
        fmt::format("({}atomic_{}*)&{}", address_space(node[0][0]), is_int ? "int" : "uint", lvalue(node[0], dtype));
    const std::string old = lvalue(node[2], dtype);
    const auto swap = [&](const std::string& wanted) {
      return fmt::format(
          "atomic_compare_exchange_weak_explicit({}, &seen, {}, memory_order_relaxed, memory_order_relaxed)", place,
          wanted);
    };
    if (op == Op::Eq) {
      // The weak exchange, which is the only one, may fail although the element is as expected.
      line("{{ {0} seen = {1}; while (!{2} && seen == {1}) {{}} {3} = seen; }}", type_name(dtype), name(node[3]),
           swap(name(node[1])), old);
    } else if (is_float(dtype)) {
      line("{{ u32 seen = 0; while (!{}) {{}} {} = as_type<f32>(seen); }}",
           swap(fmt::format("as_type<u32>(as_type<f32>(seen) + {})", name(node[1]))), old);
    } else {
      line("{} = atomic_{}_explicit({}, {}, memory_order_relaxed);", old,
           op == Op::Store ? "exchange" : fmt::format("fetch_{}", name_of(op)), place, name(node[1]));
    }
  }

  void print_move(const Node& node, std::string_view function, const Node& fragment, const Node& address) {
    line("{}({}, ({}{}*)({} + {}), (ulong){}, ulong2(0, 0), {});", function, name(fragment), address_space(address[0]),
         native_type(fragment.dtype()), name(address[0]), name(address), name(node[2]), node.number() != 0);
  }

  bool print_matrix(const Node& node) {
    switch (node.op()) {
      case Op::Fragment: {
        const auto& info = node.as<FragmentInfo>();
        if (info.rows != 8 || info.columns != 8)
          fail<ValueError>("Metal's matrices are 8x8, not {}x{}", info.rows, info.columns);
        alias(node, fmt::format("m{}", matrices_++));
        line("simdgroup_matrix<{}, 8, 8> {};", native_type(node.dtype()), name(node));
        break;
      }
      case Op::FragmentFill:
        line("{} = make_filled_simdgroup_matrix<{}, 8, 8>({});", name(node[0]), native_type(node[0].dtype()),
             as_native(node[1]));
        break;
      case Op::FragmentLoad: print_move(node, "simdgroup_load", node[0], node[1]); break;
      case Op::FragmentStore: print_move(node, "simdgroup_store", node[1], node[0]); break;
      case Op::FragmentMma:
        line("simdgroup_multiply_accumulate({0}, {1}, {2}, {0});", name(node[0]), name(node[1]), name(node[2]));
        break;
      default: return false;
    }
    return true;
  }

  int matrices_ = 0;
};

}  // namespace

std::string render_metal(const Program& program) {
  if (std::ranges::count(program.instructions, DType::Float64, &Node::dtype) != 0)
    fail<ValueError>("kernel {} needs float64, which Metal does not have. Cast to float32", program.name);
  return MetalPrinter(program).source();
}

}  // namespace pellucid::render
