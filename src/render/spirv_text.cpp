#include <cstring>
#include <span>

#include "base/fail.h"
#include "base/lasting.h"
#include "render/spirv.h"
#include "render/spirv_module.h"

// The opcodes that the renderer uses: those without a result, with an id alone, and with a type and an id.
// clang-format off
#define PELLUCID_STATEMENTS(X) \
  X(Capability) X(Extension) X(MemoryModel) X(EntryPoint) X(ExecutionMode) X(Decorate) X(MemberDecorate) X(Store) \
  X(Branch) X(BranchConditional) X(SelectionMerge) X(LoopMerge) X(ControlBarrier) X(Return) X(FunctionEnd)
#define PELLUCID_NAMES(X) \
  X(TypeArray) X(TypeFloat) X(TypeFunction) X(TypeInt) X(TypeRuntimeArray) X(TypeStruct) X(TypeVector) X(TypeVoid) \
  X(Label) X(ExtInstImport)
#define PELLUCID_VALUES(X) \
  X(AccessChain) X(AtomicAnd) X(AtomicCompareExchange) X(AtomicExchange) X(AtomicIAdd) X(AtomicLoad) X(AtomicOr) \
  X(AtomicSMax) X(AtomicSMin) X(AtomicUMax) X(AtomicUMin) X(AtomicXor) X(BitFieldSExtract) X(Bitcast) X(BitwiseAnd) \
  X(BitwiseOr) X(BitwiseXor) X(CompositeConstruct) X(CompositeExtract) X(Constant) X(ConstantFalse) X(ConstantTrue) \
  X(ConvertFToS) X(ConvertFToU) X(ConvertSToF) X(ConvertUToF) X(ExtInst) X(FAdd) X(FConvert) X(FDiv) X(FMul) \
  X(FNegate) X(FOrdEqual) X(FOrdGreaterThan) X(FOrdGreaterThanEqual) X(FOrdLessThan) X(FOrdLessThanEqual) X(FSub) \
  X(FUnordNotEqual) X(Function) X(GroupNonUniformShuffle) X(GroupNonUniformShuffleXor) X(IAdd) X(IEqual) X(IMul) \
  X(INotEqual) X(ISub) X(IsNan) X(Load) X(LogicalAnd) X(LogicalEqual) X(LogicalNot) X(LogicalNotEqual) X(LogicalOr) \
  X(Not) X(Phi) X(SConvert) X(SLessThan) X(SLessThanEqual) X(SNegate) X(Select) X(ShiftLeftLogical) \
  X(ShiftRightArithmetic) X(ShiftRightLogical) X(UConvert) X(UDiv) X(ULessThan) X(ULessThanEqual) X(UMod) \
  X(Variable)
// clang-format on

namespace pellucid::render::spirv {
namespace {

constexpr std::size_t kHeaderWords = 5;
using Operands = std::span<const std::uint32_t>;

struct Opcode {
  std::string_view name;
  std::size_t results = 0;
};

const std::map<std::uint32_t, Opcode>& opcodes() {
#define PELLUCID_STATEMENT(name) {spv::Op##name, {#name, 0}},
#define PELLUCID_NAME(name) {spv::Op##name, {#name, 1}},
#define PELLUCID_VALUE(name) {spv::Op##name, {#name, 2}},
  return lasting([] {
    return std::map<std::uint32_t, Opcode>{{kOpTypeCooperativeMatrix, {"TypeCooperativeMatrixKHR", 1}},
                                           {kOpCooperativeMatrixLoad, {"CooperativeMatrixLoadKHR", 2}},
                                           {kOpCooperativeMatrixStore, {"CooperativeMatrixStoreKHR", 0}},
                                           {kOpCooperativeMatrixMulAdd, {"CooperativeMatrixMulAddKHR", 2}},
                                           PELLUCID_STATEMENTS(PELLUCID_STATEMENT) PELLUCID_NAMES(PELLUCID_NAME)
                                               PELLUCID_VALUES(PELLUCID_VALUE)};
  });
}

void for_each_instruction(std::string_view module, const std::function<void(std::uint32_t, Operands)>& visit) {
  if (!is_module(module)) fail<ValueError>("the source is not a SPIR-V module");
  Words words(module.size() / sizeof(std::uint32_t));
  std::memcpy(words.data(), module.data(), words.size() * sizeof(std::uint32_t));
  for (std::size_t at = kHeaderWords; at < words.size();) {
    const std::size_t count = words[at] >> spv::WordCountShift;
    if (count == 0 || count > words.size() - at) fail<ValueError>("the SPIR-V module is cut off at word {}", at);
    visit(words[at] & spv::OpCodeMask, Operands(words).subspan(at + 1, count - 1));
    at += count;
  }
}

/// Takes a string from the front of the operands.
std::string take_text(Operands& operands) {
  const auto* letters = reinterpret_cast<const char*>(operands.data());
  std::string text(letters, strnlen(letters, operands.size_bytes()));
  operands = operands.subspan(std::min(text.size() / 4 + 1, operands.size()));
  return text;
}

}  // namespace

bool is_module(std::string_view source) {
  return source.size() >= kHeaderWords * sizeof(std::uint32_t) &&
         std::memcmp(source.data(), &spv::MagicNumber, sizeof spv::MagicNumber) == 0;
}

Summary summary_of(std::string_view module) {
  Summary summary;
  for_each_instruction(module, [&](std::uint32_t op, Operands operands) {
    if (op == spv::OpCapability && operands.size() == 1) summary.capabilities.push_back(operands[0]);
    if (operands.size() < 3) return;
    if (op == spv::OpExecutionMode && operands[1] == spv::ExecutionModeLocalSize) summary.threads = operands[2];
    operands = operands.subspan(2);
    if (op == spv::OpEntryPoint) summary.entry = take_text(operands);
  });
  return summary;
}

std::string listing_of(std::string_view module) {
  std::string text = "; SPIR-V. Operands are ids or literals, as numbers: spirv-dis tells them apart.\n";
  for_each_instruction(module, [&](std::uint32_t op, Operands operands) {
    const auto found = opcodes().find(op);
    const bool known = found != opcodes().end() && found->second.results <= operands.size();
    const std::size_t results = known ? found->second.results : 0;
    text += results == 0 ? std::string(10, ' ') : fmt::format("{:>7} = ", fmt::format("%{}", operands[results - 1]));
    text += known ? fmt::format("Op{}", found->second.name) : fmt::format("Op{}", op);
    if (results == 2) text += fmt::format(" %{}", operands[0]);
    operands = operands.subspan(results);
    for (std::size_t i = 0; !operands.empty(); ++i) {
      if (op == spv::OpExtension || op == spv::OpExtInstImport || (op == spv::OpEntryPoint && i == 2)) {
        text += fmt::format(" \"{}\"", take_text(operands));
      } else {
        text += fmt::format(" {}", operands[0]);
        operands = operands.subspan(1);
      }
    }
    text += '\n';
  });
  return text;
}

}  // namespace pellucid::render::spirv
