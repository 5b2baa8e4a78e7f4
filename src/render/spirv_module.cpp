#include "render/spirv_module.h"

#include <cstring>
#include <utility>

#include "base/fail.h"

namespace pellucid::render::spirv {
namespace {

constexpr std::uint32_t kVersion = 0x00010600;

Words operator+(Words head, const Words& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

void append(Words& section, spv::Op op, const Words& operands) {
  if (operands.size() >= spv::OpCodeMask)
    fail<InternalError>("a SPIR-V instruction cannot have {} operands", operands.size());
  section.push_back(static_cast<std::uint32_t>(operands.size() + 1) << spv::WordCountShift | op);
  section.insert(section.end(), operands.begin(), operands.end());
}

Words text(const std::string& letters) {
  Words words(letters.size() / 4 + 1);
  std::memcpy(words.data(), letters.c_str(), letters.size() + 1);
  return words;
}

}  // namespace

Module::Module() : glsl_(next_++), entry_(next_++), block_(next_++), first_block_(block_) {
  for (const spv::Capability capability :
       {spv::CapabilityShader, spv::CapabilityVulkanMemoryModel, spv::CapabilityPhysicalStorageBufferAddresses})
    require(capability);
}

void Module::require(spv::Capability capability, const std::string& extension) {
  capabilities_.insert(capability);
  if (!extension.empty()) extensions_.insert(extension);
}

void Module::execution_mode(spv::ExecutionMode mode, const Words& operands) {
  append(modes_, spv::OpExecutionMode, Words{entry_, mode} + operands);
}

void Module::decorate(Id target, spv::Decoration decoration, const Words& operands) {
  append(decorations_, spv::OpDecorate, Words{target, decoration} + operands);
}

Id Module::declare(spv::Op op, Words operands, bool typed) {
  const auto [known, fresh] = declared_.try_emplace(Words{op} + operands, next_);
  if (fresh) {
    operands.insert(operands.begin() + (typed ? 1 : 0), next_++);
    append(declarations_, op, operands);
  }
  return known->second;
}

Id Module::type(spv::Op op, Words operands) { return declare(op, std::move(operands), false); }

Id Module::integer_type(int bits, bool is_signed) {
  if (bits != 32) require(bits == 8 ? spv::CapabilityInt8 : bits == 16 ? spv::CapabilityInt16 : spv::CapabilityInt64);
  return type(spv::OpTypeInt, {static_cast<std::uint32_t>(bits), is_signed ? 1U : 0U});
}

Id Module::float_type(int bits) {
  if (bits != 32) require(bits == 16 ? spv::CapabilityFloat16 : spv::CapabilityFloat64);
  return type(spv::OpTypeFloat, {static_cast<std::uint32_t>(bits)});
}

Id Module::vector_type(Id scalar, int lanes) {
  return lanes == 1 ? scalar : type(spv::OpTypeVector, {scalar, static_cast<std::uint32_t>(lanes)});
}

Id Module::block_type(const Words& members, std::uint32_t step) {
  const Id block = next_++;
  append(declarations_, spv::OpTypeStruct, Words{block} + members);
  decorate(block, spv::DecorationBlock);
  for (std::uint32_t i = 0; i < members.size(); ++i)
    append(decorations_, spv::OpMemberDecorate, {block, i, spv::DecorationOffset, i * step});
  return block;
}

Id Module::array_block_type(Id element, std::uint32_t stride, std::uint32_t length) {
  // The array is not interned with the others, since one in a function's memory may not have a stride.
  Id& block = declared_[{spv::OpTypeStruct, element, stride, length}];
  if (block != 0) return block;
  const Words operands = length == 0 ? Words{element} : Words{element, word(length)};
  const Id array = next_++;
  append(declarations_, length == 0 ? spv::OpTypeRuntimeArray : spv::OpTypeArray, Words{array} + operands);
  decorate(array, spv::DecorationArrayStride, {stride});
  return block = block_type({array}, 0);
}

Id Module::constant(Id type, const Words& bits) { return declare(spv::OpConstant, Words{type} + bits, true); }

Id Module::truth(bool value) {
  return declare(value ? spv::OpConstantTrue : spv::OpConstantFalse, {bool_type()}, true);
}

Id Module::variable(spv::StorageClass storage, Id pointee) {
  const Id pointer = pointer_type(storage, pointee);
  const bool own = storage == spv::StorageClassFunction;
  append(own ? variables_ : declarations_, spv::OpVariable, {pointer, next_, storage});
  if (!own) interface_.push_back(next_);
  return next_++;
}

Id Module::value(spv::Op op, Id type, Words operands) {
  operands.insert(operands.begin(), {type, next_});
  append(code_, op, operands);
  return next_++;
}

Id Module::extended(std::uint32_t instruction, Id type, Words operands) {
  operands.insert(operands.begin(), {glsl_, instruction});
  return value(spv::OpExtInst, type, std::move(operands));
}

void Module::effect(spv::Op op, const Words& operands) { append(code_, op, operands); }

void Module::begin_block(Id label) {
  effect(spv::OpLabel, {label});
  block_ = label;
}

void Module::open_if(Id condition) {
  const Id then = next_++;
  const Construct& branch = open_.emplace_back(Construct{block_, next_++, next_++});
  effect(spv::OpSelectionMerge, {branch.merge, spv::SelectionControlMaskNone});
  effect(spv::OpBranchConditional, {condition, then, branch.pending});
  begin_block(then);
}

void Module::open_else() {
  effect(spv::OpBranch, {open_.back().merge});
  begin_block(std::exchange(open_.back().pending, 0));
}

void Module::close_if() {
  if (open_.back().pending != 0) open_else();
  effect(spv::OpBranch, {open_.back().merge});
  begin_block(open_.back().merge);
  open_.pop_back();
}

Id Module::conditional(Id condition, Id type, const std::function<Id()>& compute, Id otherwise) {
  open_if(condition);
  const Id computed = compute();
  const Words edges{computed, block_, otherwise, open_.back().pending};
  close_if();
  return value(spv::OpPhi, type, edges);
}

void Module::open_loop(const std::function<Id()>& condition, spv::LoopControlMask control) {
  const Construct loop{next_++, next_++, next_++};
  const Id test = next_++;
  const Id body = next_++;
  effect(spv::OpBranch, {loop.header});
  begin_block(loop.header);
  effect(spv::OpLoopMerge, {loop.merge, loop.pending, control});
  effect(spv::OpBranch, {test});
  begin_block(test);
  effect(spv::OpBranchConditional, {condition(), body, loop.merge});
  begin_block(body);
  open_.push_back(loop);
}

void Module::close_loop() {
  const Construct loop = open_.back();
  open_.pop_back();
  effect(spv::OpBranch, {loop.pending});
  begin_block(loop.pending);
  effect(spv::OpBranch, {loop.header});
  begin_block(loop.merge);
}

std::string Module::finish(const std::string& entry_name) {
  const Id nothing = type(spv::OpTypeVoid);
  const Id signature = type(spv::OpTypeFunction, {nothing});
  Words words{spv::MagicNumber, kVersion, 0, next_, 0};
  for (const spv::Capability capability : capabilities_) append(words, spv::OpCapability, {capability});
  for (const std::string& extension : extensions_) append(words, spv::OpExtension, text(extension));
  append(words, spv::OpExtInstImport, Words{glsl_} + text("GLSL.std.450"));
  append(words, spv::OpMemoryModel, {spv::AddressingModelPhysicalStorageBuffer64, spv::MemoryModelVulkan});
  append(words, spv::OpEntryPoint, Words{spv::ExecutionModelGLCompute, entry_} + text(entry_name) + interface_);
  words = std::move(words) + modes_ + decorations_ + declarations_;
  append(words, spv::OpFunction, {nothing, entry_, spv::FunctionControlMaskNone, signature});
  append(words, spv::OpLabel, {first_block_});
  words = std::move(words) + variables_ + code_;
  append(words, spv::OpReturn, {});
  append(words, spv::OpFunctionEnd, {});
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(std::uint32_t)};
}

}  // namespace pellucid::render::spirv
