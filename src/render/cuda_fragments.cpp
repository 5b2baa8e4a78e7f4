#include "render/cuda_fragments.h"

#include "base/fail.h"
#include "pellucid/target/tables.h"

namespace pellucid::render {
namespace {

using namespace ir;

constexpr int kWarp = 32;

constexpr std::string_view kTf32 =
    R"(__device__ __forceinline__ u32 tf32(f32 x) { u32 r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(x)); return r; })";

int words_of(int rows, int columns, DType dtype) { return rows * columns * size_of(dtype) / (4 * kWarp); }

/// What a lane's number adds to a coordinate.
std::string lane_part(const Layout& layout, int axis) {
  int below = 1;
  for (const Digit& digit : layout.threads) {
    if (digit.axis == axis) return fmt::format("threadIdx.x / {} % {} * {}", below, digit.extent, digit.place);
    below *= digit.extent;
  }
  return "0";
}

/// An address's offset as a value, and a constant that goes into the instruction. Neighbours then share one register.
struct Displaced {
  explicit Displaced(const Node& address) : base(address[1]) {
    constexpr std::int64_t kFarthest = std::int64_t{1} << 20;
    if (!base.is(Op::Add) || !base[1].is(Op::Const) || base[1].number() < 0 || base[1].number() > kFarthest) return;
    bytes = base[1].number() * size_of(address.dtype());
    base = Node(base[0]);
  }

  Node base;
  std::int64_t bytes = 0;
};

}  // namespace

std::string_view ptx_type(DType dtype) {
  switch (dtype) {
    case DType::Int8: return "s8";
    case DType::UInt8: return "u8";
    case DType::Float16: return "f16";
    case DType::BFloat16: return "bf16";
    case DType::Float32: return "f32";
    default: return "s32";
  }
}

std::string CudaFragmentPrinter::word(const Node& fragment, int i) const {
  if (fragment.is(Op::Fragment)) return fmt::format("{}[{}]", name(fragment), i);
  return fmt::format("{}[{} + {}]", name(fragment[0]), name(fragment), i);
}

std::string CudaFragmentPrinter::shared_operand(const Node& address) const {
  return fmt::format(R"("r"((u32)__cvta_generic_to_shared({}) + (u32){} * {}))", name(address[0]),
                     name(Displaced(address).base), size_of(address.dtype()));
}

/// A Fragment is a lane's registers of mma.sync, which it fills, loads and stores element by element.
void CudaFragmentPrinter::print_move(const Node& node) {
  const bool stores = node.is(Op::FragmentStore);
  const Node& fragment = node[stores ? 1 : 0];
  const Node& other = node[stores ? 0 : 1];
  const FragmentUse use = fragment.as<FragmentInfo>().use;
  const Layout layout =
      use == FragmentUse::Accumulator
          ? fragment_layout(MatrixRow{})
          : fragment_layout(use == FragmentUse::A ? MatrixOperand::A : MatrixOperand::B, other.dtype());
  const auto element = [&](int slot) {
    if (node.is(Op::FragmentFill)) return name(other);
    // The layout of a b is that of its transpose.
    const int major = (node.number() != 0) != (use == FragmentUse::B) ? 1 : 0;
    return fmt::format("{}[{} + (i64)({} + {}) * {} + {} + {}]", name(other[0]), name(other), lane_part(layout, major),
                       layout.coordinate(major, slot, 0), name(node[2]), lane_part(layout, 1 - major),
                       layout.coordinate(1 - major, slot, 0));
  };
  const int bits = 8 * size_of(fragment.dtype());
  const int lanes = 32 / bits;
  for (int first = 0; first < layout.slot_count(); first += lanes) {
    const std::string held = word(fragment, first / lanes);
    Strings parts;
    for (int i = 0; i < lanes; ++i) {
      if (stores) line("{} = {}{};", element(first + i), held, i > 0 ? fmt::format(" >> {}", bits * i) : "");
      parts.push_back(lanes == 1 ? element(first)
                                 : fmt::format("(u32)(u{}){} << {}", bits, element(first + i), bits * i));
    }
    if (!stores) line("{} = {};", held, joined(parts, " | "));
  }
}

void CudaFragmentPrinter::print_product(const Node& node) {
  const auto& info = node.as<MmaInfo>();
  const bool rounds = node[1].dtype() == DType::Float32;
  if (rounds) require("tf32", std::string(kTf32));
  Strings outputs;
  Strings inputs;
  const auto registers = [&](std::size_t source, int rows, int columns) {
    Strings slots;
    for (int i = 0; i < words_of(rows, columns, node[source].dtype()); ++i) {
      slots.push_back(fmt::format("%{}", outputs.size() + inputs.size()));
      const std::string held = word(node[source], i);
      if (source == 0) {
        outputs.push_back(fmt::format(R"("+{}"({}))", node[0].dtype() == DType::Float32 ? 'f' : 'r', held));
      } else {
        inputs.push_back(fmt::format(R"("r"({}))", rounds ? "tf32(" + held + ")" : held));
      }
    }
    return "{" + joined(slots, ",") + "}";
  };
  const std::string sums = registers(0, info.m, info.n);
  const std::string a = registers(1, info.m, info.k);
  const std::string b = registers(2, info.k, info.n);
  line(R"(asm volatile("mma.sync.aligned.m{0}n{1}k{2}.row.col.{3}.{4}.{5}.{3} {6}, {7}, {8}, {6};" : {9} : {10});)",
       info.m, info.n, info.k, ptx_type(node[0].dtype()), rounds ? "tf32" : ptx_type(node[1].dtype()),
       rounds ? "tf32" : ptx_type(node[2].dtype()), sums, a, b, joined(outputs), joined(inputs));
}

void CudaFragmentPrinter::print_load_matrices(const Node& node) {
  const Ints& how = node.as<Ints>();
  Strings slots;
  Strings outputs;
  for (int i = 0; i < how[0]; ++i) {
    slots.push_back(fmt::format("%{}", i));
    outputs.push_back(fmt::format(R"("={}"({}))", node[0].dtype() == DType::Float32 ? 'f' : 'r', word(node[0], i)));
  }
  line(R"(asm volatile("ldmatrix.sync.aligned.m8n8.x{0}{1}.shared.b16 {{{2}}}, [%{0}+{5}];" : {3} : {4} : "memory");)",
       how[0], how[1] != 0 ? ".trans" : "", joined(slots, ","), joined(outputs), shared_operand(node[1]),
       Displaced(node[1]).bytes);
}

bool CudaFragmentPrinter::print_fragments(const Node& node) {
  switch (node.op()) {
    case Op::Fragment: {
      const auto& info = node.as<FragmentInfo>();
      const int depth = 32 / size_of(node.dtype());
      if (info.rows != (info.use == FragmentUse::B ? depth : 16) ||
          info.columns != (info.use == FragmentUse::A ? depth : 8) || size_of(node.dtype()) > 4) {
        fail<ValueError>("mma.sync has no fragment of {}x{} {}. Its products are 16x8, over 32 bytes of k", info.rows,
                         info.columns, name_of(node.dtype()));
      }
      alias(node, fmt::format("m{}", fragments_++));
      line("{} {}[{}];", node.dtype() == DType::Float32 ? "f32" : "u32", name(node),
           words_of(info.rows, info.columns, node.dtype()));
      break;
    }
    case Op::FragmentFill:
    case Op::FragmentLoad:
    case Op::FragmentStore: print_move(node); break;
    case Op::FragmentMma: print_product(node); break;
    case Op::LoadMatrices: print_load_matrices(node); break;
    case Op::AsyncCopy:
      // Only 16 bytes can pass by the first level of cache. With a size of 0 the source is not read.
      line(
          R"(asm volatile("cp.async.{0}.shared.global [%0+{6}], [%1+{7}], {1}, %2;" :: {2}, "l"({3} + {4}), "r"({5} ? {1} : 0) : "memory");)",
          node.number() == 16 ? "cg" : "ca", node.number(), shared_operand(node[0]), name(node[1][0]),
          name(Displaced(node[1]).base), name(node[2]), Displaced(node[0]).bytes, Displaced(node[1]).bytes);
      break;
    case Op::AsyncCommit: line(R"(asm volatile("cp.async.commit_group;" ::: "memory");)"); break;
    case Op::AsyncWait: line(R"(asm volatile("cp.async.wait_group {};" ::: "memory");)", node.number()); break;
    default: return false;
  }
  return true;
}

}  // namespace pellucid::render
