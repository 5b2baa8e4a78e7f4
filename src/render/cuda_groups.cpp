#include "render/cuda_groups.h"

#include <algorithm>

namespace pellucid::render {
namespace {

using namespace ir;

/// The name in PTX of element `i` from a Register address on.
std::string sum_name(const Node& address, int i) {
  return fmt::format("sum{}_{}", address[0].as<StorageInfo>().id, address[1].number() + i);
}

}  // namespace

void CudaGroupPrinter::effect(const std::string& text, const Strings& inputs) {
  line(R"(asm volatile("{}" :: {} : "memory");)", text, joined(inputs));
}

/// A kernel that also computes in its accumulators, as attention does, leaves them all to the compiler.
void CudaGroupPrinter::declare_sums() {
  for (const Node& node : program().instructions) {
    if (node.is(Op::MmaIssue)) sums_.insert(node[0][0]);
  }
  const auto needs_variable = [&](const Node& node) {
    if ((!node.is(Op::Load) && !node.is(Op::Store)) || !sums_.contains(node[0][0])) return false;
    return node.size() > 1 || node.type() != Type(DType::Float32) || !node[0][1].is(Op::Const);
  };
  if (std::ranges::any_of(program().instructions, needs_variable)) return sums_.clear();
  for (const Node& sums : sums_)
    effect(fmt::format(".reg .f32 sum{}_<{}>;", sums.as<StorageInfo>().id, sums.as<StorageInfo>().size));
}

/// Keeps the compiler from moving uses of these registers across the instruction beside it.
void CudaGroupPrinter::pin(const Nodes& buffers) {
  for (const Node& buffer : buffers) {
    if (sums_.contains(buffer)) continue;
    line(R"(_Pragma("unroll") for (int i = 0; i < {}; i++) asm volatile("" : "+{}"({}[i]) :: "memory");)",
         buffer.as<StorageInfo>().size, buffer.type() == Type(DType::Float32) ? 'f' : 'r', name(buffer));
  }
}

/// A matrix descriptor: the address and the step between panels in units of 16 bytes, 1024 bytes between groups of
/// eight rows, and the 128-byte swizzle. The offset's constant is added last, so that a step's operands share the rest.
std::string CudaGroupPrinter::descriptor(const Node& address, bool transposed, int panel) {
  const Node& offset = address[1];
  const bool split = offset.is(Op::Add) && offset[1].is(Op::Const);
  const std::int64_t constant_bytes = address[0].as<StorageInfo>().offset + 2 * (split ? offset[1].number() : 0);
  const std::int64_t low = constant_bytes / 16 + (std::int64_t{transposed ? panel / 8 : 1} << 16);
  return fmt::format(R"("l"(0x4000004000000000ull | (u32)(((local_start & 0x3ffff) >> 4) + ((u32){} >> 3) + {})))",
                     name(split ? offset[0] : offset), low);
}

/// The instructions on one accumulator are one statement, since NVRTC's time grows with the square of their number.
void CudaGroupPrinter::print_issues() {
  if (issues_.empty()) return;
  Strings outputs;
  Strings inputs;
  const auto operand = [&](Strings& list, std::string constraint) {
    list.push_back(std::move(constraint));
    return fmt::format("%{}", outputs.size() + inputs.size() - 1);
  };
  const auto registers = [&](const Node& address, int count, Strings& list, std::string_view constraint) {
    Strings slots;
    for (int i = 0; i < count; ++i) {
      const std::string variable =
          fmt::format(R"("{}"({}[{}]))", constraint, name(address[0]), address[1].number() + i);
      slots.push_back(sums_.contains(address[0]) ? sum_name(address, i) : operand(list, variable));
    }
    return "{" + joined(slots, ",") + "}";
  };
  const std::string sums = registers(issues_[0][0], issues_[0].as<MmaInfo>().n / 2, outputs, "+f");
  std::string instructions;
  for (const Node& node : std::exchange(issues_, {})) {
    const auto& info = node.as<MmaInfo>();
    const bool a_in_registers = node[1][0].is(Op::Register);
    const std::string a = a_in_registers ? registers(node[1], 4, inputs, "r")
                                         : operand(inputs, descriptor(node[1], info.a_transposed, info.a_panel));
    const std::string b = operand(inputs, descriptor(node[2], info.b_transposed, info.b_panel));
    const std::string accumulate = operand(inputs, input(name(node[3])));
    const std::string transposes = a_in_registers ? fmt::format("{:d}", info.b_transposed)
                                                  : fmt::format("{:d}, {:d}", info.a_transposed, info.b_transposed);
    instructions += fmt::format(
        " setp.ne.b32 add, {0}, 0; wgmma.mma_async.sync.aligned.m{1}n{2}k{3}.f32.{4}.{4} {5}, {6}, {7}, add, 1, 1, "
        "{8};",
        accumulate, info.m, info.n, info.k, ptx_type(node[2].dtype()), sums, a, b, transposes);
  }
  line(R"(asm volatile("{{ .reg .pred add;{} }}" : {} : {});)", instructions, joined(outputs), joined(inputs));
}

bool CudaGroupPrinter::print_groups(const Node& node) {
  const bool continues = node.is(Op::MmaIssue) && !issues_.empty() && node[0] == issues_[0][0] &&
                         node.as<MmaInfo>().n == issues_[0].as<MmaInfo>().n;
  if ((node.dtype() == DType::Void || node.is(Op::Range)) && !continues) print_issues();
  switch (node.op()) {
    case Op::MmaIssue: issues_.push_back(node); break;
    case Op::MmaCommit: effect("wgmma.commit_group.sync.aligned;"); break;
    case Op::MmaFence:
      pin(node.sources());
      effect("wgmma.fence.sync.aligned;");
      break;
    case Op::MmaWait:
      effect(fmt::format("wgmma.wait_group.sync.aligned {};", node.number()));
      pin(node.sources());
      break;
    case Op::Load:
      if (!reads_sum(node)) return false;
      define(node, "");
      line(R"(asm volatile("mov.f32 %0, {};" : "=f"({}));)", sum_name(node[0], 0), name(node));
      break;
    default: return false;
  }
  return true;
}

}  // namespace pellucid::render
