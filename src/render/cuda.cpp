#include <algorithm>

#include "base/fail.h"
#include "ir/windows.h"
#include "pellucid/ir/build.h"
#include "render/cuda_groups.h"
#include "render/render.h"
#include "target/overlap.h"

namespace pellucid::render {
namespace {

using namespace ir;

constexpr std::string_view kBasics = R"(typedef bool pred;
struct __align__(8) words2 { u32 w0, w1; };
struct __align__(16) words4 { u32 w0, w1, w2, w3; };
struct __align__(64) TensorMap { u64 opaque[16]; };
template <class To, class From> __device__ __forceinline__ To bit_cast(From x) { return *reinterpret_cast<To*>(&x); })";

/// After the shuffle the assembler knows that a warp shares its number, and keeps what follows from it, such as the
/// descriptors of products, in uniform registers.
constexpr std::string_view kStartOfRoles = R"(  const u32 local_start = __cvta_generic_to_shared(local);
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
)";
constexpr int kWarp = 32;

/// Whether a node divides the number of the thread by some whole warps.
bool counts_warps(const Node& node) {
  return node.is(Op::FloorDiv) && node[0].is(Op::Launch) && node[0].as<LaunchAxis>() == LaunchAxis::Thread &&
         node[1].is(Op::Const) && node[1].number() > 0 && node[1].number() % kWarp == 0;
}

int bytes_of(Type type) { return size_of(type.dtype) * type.lanes; }

bool touches_global_memory(const Node& node) {
  const auto is_global = [](const Node& source) {
    return source.is(Op::View) || (source.is(Op::Index) && source[0].is(Op::Param));
  };
  return std::ranges::any_of(node.sources(), is_global);
}

/// The position of the outermost statement around the first access to global memory, or of the end.
std::size_t first_access(const Nodes& instructions) {
  std::size_t start = 0;
  int depth = 0;
  for (std::size_t at = 0; at < instructions.size(); ++at) {
    const Node& node = instructions[at];
    if (depth == 0) start = at;
    if (touches_global_memory(node)) return start;
    depth += node.is(Op::Range) || node.is(Op::If) ? 1 : node.is(Op::End) || node.is(Op::EndIf) ? -1 : 0;
  }
  return instructions.size();
}

/// CUDA C with inline PTX. Arithmetic is scalar, and a vector is the raw words that one load or store moves.
class CudaPrinter final : public CudaGroupPrinter {
 public:
  CudaPrinter(const Program& program, bool overlaps) : CudaGroupPrinter(program), overlaps_(overlaps) {}

  std::string source() {
    require("basics", std::string(kBasics));
    Strings parameters;
    for (const Node& buffer : program().buffers) {
      // A compiler may move the load of what it takes for constant above the wait for the launch that writes it.
      parameters.push_back(fmt::format("{}{}*{} p{}", is_written(buffer) ? "" : "const ", type_name(buffer.type()),
                                       overlaps_ ? "" : " __restrict__", buffer.number()));
    }
    for (std::size_t i = 0; i < program().scalars.size(); ++i) {
      parameters.push_back(fmt::format("{} s{}", is_float(program().scalars[i].dtype()) ? "f64" : "i64", i));
    }
    for (std::size_t i = 0; i < program().views.size(); ++i)
      parameters.push_back(fmt::format("const __grid_constant__ TensorMap view{}", i));
    if (overlaps_) effect("griddepcontrol.launch_dependents;");
    declare_sums();
    std::string instructions = body();
    if (overlaps_ && waits_at_ == position_)
      instructions += fmt::format("  asm volatile(\"{}\");\n", kWaitForEarlierLaunches);

    const std::string cluster =
        program().cluster > 1 ? fmt::format(" __cluster_dims__({}, 1, 1)", program().cluster) : "";
    return fmt::format(
        "{}\nextern \"C\" __global__ __launch_bounds__({}, 1){} void {}({}) {{\n"
        "  extern __shared__ __align__(1024) char local[];\n{}{}}}\n",
        prelude(), program().threads, cluster, program().name, joined(parameters), has_roles_ ? kStartOfRoles : "",
        instructions);
  }

 private:
  std::string vector_type(Type type) override {
    const int bytes = bytes_of(type);
    if (bytes > 16) fail<InternalError>("lowering left a vector of {} bytes", bytes);
    return bytes > 4 ? fmt::format("words{}", bytes / 4) : fmt::format("u{}", 8 * bytes);
  }

  std::string reinterpret(const std::string& value, DType from, DType to) override {
    return fmt::format("bit_cast<{}, {}>({})", type_name(to), type_name(from), value);
  }

  [[nodiscard]] std::string math_function(std::string_view name, DType dtype) const override {
    return fmt::format("{}{}", name, dtype == DType::Float32 ? "f" : "");
  }

  std::string scalar_argument(std::size_t number, const Node& /*symbol*/) override {
    return fmt::format("s{}", number);
  }

  bool print_special(const Node& node) override {
    if (position_++ == waits_at_ && overlaps_) effect(std::string(kWaitForEarlierLaunches));
    if (print_groups(node)) return true;
    if (has_roles_ && counts_warps(node)) {
      define(node, fmt::format("warp / {}", node[1].number() / kWarp));
      return true;
    }
    switch (node.op()) {
      case Op::Prefetch: return true;
      case Op::Launch:
        define(node, node.as<LaunchAxis>() == LaunchAxis::Block ? "blockIdx.x" : "threadIdx.x");
        return true;
      case Op::Range:
        // Unrolled, the loops of a producer outgrow its few registers, and those of a consumer gain nothing.
        if (has_roles_) line("#pragma unroll 1");
        return false;
      case Op::View:
        alias(node, fmt::format("&view{}", std::ranges::find(program().views, node) - program().views.begin()));
        line(R"(if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" :: "l"({}));)", name(node));
        return true;
      case Op::Vector: define(node, packed(node)); return true;
      case Op::Extract: define(node, extracted(node)); return true;
      case Op::FromLane:
        define(node, fmt::format("__shfl_sync(~0u, {}, {})", name(node[0]), name(node[1])));
        return true;
      case Op::Atomic: print_atomic(node); return true;
      case Op::Exchange:
        define(node, fmt::format("__shfl_xor_sync(~0u, {}, {})", name(node[0]), node.number()));
        return true;
      default:
        return is_arithmetic(node.op()) ? print_native(node)
                                        : print_synchronization(node) || print_copy(node) || print_fragments(node);
    }
  }

  void print_atomic(const Node& node) {
    const Op op = node.as<ReduceInfo>().op;
    const Type type = node[1].type();
    std::string function = op == Op::Store ? "Exch" : (op == Op::Eq ? "CAS" : std::string(name_of(op)));
    function[0] = static_cast<char>(std::toupper(function[0]));
    // Only the comparing atomics have a form for signed words of 64 bits.
    const std::string word =
        type_name(type.dtype == DType::Int64 && op != Op::Min && op != Op::Max ? Type(DType::UInt64) : type);
    const std::string expected = op == Op::Eq ? fmt::format("({}){}, ", word, name(node[3])) : "";
    line("{0} = atomic{1}(({2}*)&{3}, {4}({2}){5});", lvalue(node[2], type), function, word, lvalue(node[0], type),
         expected, name(node[1]));
  }

  /// Defines a node by one PTX instruction without side effects.
  void instruction(const Node& node, const std::string& text) {
    const auto constraint = [](const Node& value) { return is_half(value.dtype()) ? 'h' : 'f'; };
    Strings operands{"%0"};
    Strings inputs;
    for (const Node& source : node.sources()) {
      operands.push_back(fmt::format("%{}", operands.size()));
      inputs.push_back(fmt::format("\"{}\"({})", constraint(source), name(source)));
    }
    define(node, "");
    line(R"(asm("{} {};" : "={}"({}) : {});)", text, joined(operands), constraint(node), name(node), joined(inputs));
  }

  bool print_native(const Node& node) {
    if (node.is(Op::Cast) && is_half(node.dtype())) {
      // Where a sum is rounded alone, or into the low half of a pair, the assembler serializes the products before it.
      if (reads_sum(node[0])) {
        define(node, rounded_pair(node.dtype(), "0.f", name(node[0])) + " >> 16");
      } else {
        instruction(node, fmt::format("cvt.rn.{}.f32", ptx_type(node.dtype())));
      }
      unrounded_[name(node)] = name(node[0]);
      return true;
    }
    if (node.dtype() != DType::Float32) return false;
    const bool rough = std::holds_alternative<Accuracy>(node.argument());
    if (node.is(Op::Cast) && node[0].dtype() == DType::BFloat16) {
      // Rounding one value takes a slower unit than rounding a pair, whose upper half is widened already.
      const auto wide = unrounded_.find(name(node[0]));
      const std::string bits = wide != unrounded_.end() ? rounded_pair(DType::BFloat16, "0", wide->second)
                                                        : fmt::format("(u32){} << 16", name(node[0]));
      define(node, fmt::format("__uint_as_float({})", bits));
    } else if (node.is(Op::Cast) && node[0].dtype() == DType::Float16) {
      instruction(node, "cvt.f32.f16");
    } else if (node.is(Op::Max) || node.is(Op::Min)) {
      instruction(node, fmt::format("{}.NaN.f32", name_of(node.op())));
    } else if (rough && node.is(Op::Exp2)) {
      instruction(node, "ex2.approx.ftz.f32");
    } else if (rough && node.is(Op::Tanh)) {
      instruction(node, "tanh.approx.f32");
    } else if (rough && node.is(Op::Div)) {
      instruction(node, "div.full.f32");
    } else {
      return false;
    }
    return true;
  }

  std::string rounded_pair(DType dtype, const std::string& low, const std::string& high) {
    const std::string function = fmt::format("pair_{}", ptx_type(dtype));
    require(
        function,
        fmt::format(
            R"(__device__ __forceinline__ u32 {}(f32 low, f32 high) {{ u32 r; asm("cvt.rn.{}x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r; }})",
            function, ptx_type(dtype)));
    return fmt::format("{}({}, {})", function, low, high);
  }

  /// The 32 bits that lanes from `first` on make up.
  std::string word(const Node& vector, int first, int count) {
    const DType dtype = vector.dtype();
    const auto lane = [&](int i) { return name(vector[first + i]); };
    if (size_of(dtype) == 4) return reinterpret(lane(0), dtype, DType::UInt32);
    if (is_half(dtype) && unrounded_.contains(lane(0)) && unrounded_.contains(lane(1))) {
      return rounded_pair(dtype, unrounded_.at(lane(0)), unrounded_.at(lane(1)));
    }
    Strings parts;
    for (int i = 0; i < count; ++i)
      parts.push_back(fmt::format("(u32)(u{}){} << {}", 8 * size_of(dtype), lane(i), 8 * size_of(dtype) * i));
    return joined(parts, " | ");
  }

  std::string packed(const Node& vector) {
    const int size = size_of(vector.dtype());
    Strings words;
    for (int first = 0; first < vector.lanes(); first += std::max(4 / size, 1)) {
      if (size < 8) {
        words.push_back(word(vector, first, std::min(4 / size, vector.lanes())));
        continue;
      }
      const std::string bits = reinterpret(name(vector[first]), vector.dtype(), DType::UInt64);
      words.insert(words.end(), {"(u32)" + bits, "(u32)(" + bits + " >> 32)"});
    }
    return words.size() == 1 ? words[0] : "{" + joined(words) + "}";
  }

  std::string extracted(const Node& node) {
    const int size = size_of(node.dtype());
    const auto byte = static_cast<int>(node.number()) * size;
    const auto word_at = [&](int at) {
      return bytes_of(node[0].type()) > 4 ? fmt::format("{}.w{}", name(node[0]), at / 4) : name(node[0]);
    };
    if (size == 8)
      return reinterpret(fmt::format("(u64){} << 32 | {}", word_at(byte + 4), word_at(byte)), DType::UInt64,
                         node.dtype());
    if (size == 4) return reinterpret(word_at(byte), DType::UInt32, node.dtype());
    return fmt::format("(u{})({} >> {})", 8 * size, word_at(byte), 8 * (byte % 4));
  }

  /// Where an element of a Local lies in the shared window.
  std::string shared(const Node& address) {
    return fmt::format("local_start + {} + {} * {}", address[0].as<StorageInfo>().offset, name(address),
                       size_of(address.dtype()));
  }

  bool print_synchronization(const Node& node) {
    const auto signal = [&] { return input(shared(node[0])); };
    switch (node.op()) {
      case Op::Barrier:
        if (node.as<Scope>() == Scope::Cluster) {
          effect("barrier.cluster.arrive; barrier.cluster.wait;");
        } else {
          line("{}();", node.as<Scope>() == Scope::Block ? "__syncthreads" : "__syncwarp");
        }
        break;
      case Op::TeamSync: effect(fmt::format("bar.sync %0, {};", node.number()), {input(name(node[0]))}); break;
      case Op::TeamArrive: effect(fmt::format("bar.arrive %0, {};", node.number()), {input(name(node[0]))}); break;
      case Op::SignalInit:
        effect(fmt::format("mbarrier.init.shared::cta.b64 [%0], {};", node.number()), {signal()});
        break;
      case Op::SignalExpect:
        effect(fmt::format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {};", node.number()), {signal()});
        break;
      case Op::SignalArrive:
        if (node.size() == 1) {
          effect("mbarrier.arrive.shared::cta.b64 _, [%0];", {signal()});
        } else {
          effect("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }",
                 {signal(), input(name(node[1]))});
        }
        break;
      case Op::SignalWait:
        effect("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }",
               {signal(), input(name(node[1]))});
        break;
      case Op::SetRegisters: {
        const bool grows = node.number() * program().threads > 65536;
        effect(fmt::format("setmaxnreg.{}.sync.aligned.u32 {};", grows ? "inc" : "dec", node.number()));
        break;
      }
      default: return false;
    }
    return true;
  }

  void print_bulk(const Node& node) {
    const bool loads = node.is(Op::BulkLoad);
    Strings inputs{input(shared(node[0])), fmt::format(R"("l"({}))", name(node[1]))};
    if (loads) inputs.push_back(input(shared(node[2])));
    const auto operand = [&](std::string constraint) {
      inputs.push_back(std::move(constraint));
      return fmt::format("%{}", inputs.size() - 1);
    };
    // PTX lists the innermost coordinate first.
    Strings coordinates;
    std::string taps;
    if (const std::optional<WindowSweeps> sweeps = sweeps_of(node[1])) {
      coordinates.push_back(operand(input(name(node[6]))));
      std::string window = fmt::format("(u32){}", name(node[5]));
      Strings offsets;
      for (const int axis : {1, 0}) {
        const WindowSweep& sweep = sweeps->at(axis);
        coordinates.push_back(
            operand(input(fmt::format("({} % {} * {} - {})", window, sweep.windows, sweep.stride, sweep.before))));
        offsets.push_back(operand(fmt::format(R"("h"((u16)({} * {})))", name(node[3 + axis]), sweep.dilation)));
        window += fmt::format(" / {}", sweep.windows);
      }
      coordinates.push_back(operand(input("(" + window + ")")));
      taps = fmt::format(", {{{}}}", joined(offsets));
    } else {
      for (std::size_t i = node.size(); i-- > (loads ? 3U : 2U);) coordinates.push_back(operand(input(name(node[i]))));
    }
    const std::string copy = fmt::format("cp.async.bulk.tensor.{}d", coordinates.size());
    const std::string box = fmt::format("[%1, {{{}}}]", joined(coordinates));
    if (!loads) {
      effect(fmt::format("{}.global.shared::cta.bulk_group {}, [%0]; cp.async.bulk.commit_group;", copy, box), inputs);
      return;
    }
    const bool to_all = node.number() > 1;
    const std::string receivers = to_all ? fmt::format(", %{}", inputs.size()) : "";
    if (to_all) inputs.push_back(fmt::format(R"("h"((u16){}))", (1 << node.number()) - 1));
    effect(fmt::format("{}.shared::cluster.global{}.mbarrier::complete_tx::bytes{} [%0], {}, [%2]{}{};", copy,
                       taps.empty() ? "" : ".im2col", to_all ? ".multicast::cluster" : "", box, taps, receivers),
           inputs);
  }

  bool print_copy(const Node& node) {
    switch (node.op()) {
      case Op::BulkLoad:
      case Op::BulkStore: print_bulk(node); break;
      case Op::BulkWait: effect(fmt::format("cp.async.bulk.wait_group.read {};", node.number())); break;
      case Op::ProxyFence: effect("fence.proxy.async.shared::cta;"); break;
      default: return false;
    }
    return true;
  }

  bool overlaps_;
  std::size_t waits_at_ = first_access(program().instructions);
  std::size_t position_ = 0;
  bool has_roles_ = std::ranges::any_of(program().instructions, [](const Node& node) { return node.is(Op::BulkLoad); });
  /// For a variable that holds a rounded 16-bit float, the float32 before rounding: one instruction rounds a pair.
  std::unordered_map<std::string, std::string> unrounded_;
};

}  // namespace

std::string render_cuda(const Program& program, const Target& target) {
  return CudaPrinter(program, overlaps_launches(target)).source();
}

}  // namespace pellucid::render
