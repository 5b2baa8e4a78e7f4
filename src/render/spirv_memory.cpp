#include "render/spirv_memory.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "render/spirv.h"
#include "target/vulkan.h"

namespace pellucid::render::spirv {
namespace {

using namespace ir;

constexpr spv::StorageClass kGlobal = spv::StorageClassPhysicalStorageBuffer;

int bytes_of(Type type) { return size_of(type.dtype) * type.lanes; }
int words_of(Type type) { return type.lanes == 1 ? 1 : (bytes_of(type) + 3) / 4; }
int log2(int power) { return std::countr_zero(static_cast<unsigned>(power)); }

/// Vulkan lets a driver scale an array's index in 32 bits.
bool is_far(const Address& address) {
  return address.wide || (address.buffer.is(Op::Param) &&
                          address.buffer.shape()[0].max() > INT32_MAX / size_of(address.buffer.dtype()));
}

spv::Op atomic_instruction(Op op, bool sign) {
  switch (op) {
    case Op::Add: return spv::OpAtomicIAdd;
    case Op::Min: return sign ? spv::OpAtomicSMin : spv::OpAtomicUMin;
    case Op::Max: return sign ? spv::OpAtomicSMax : spv::OpAtomicUMax;
    case Op::And: return spv::OpAtomicAnd;
    case Op::Or: return spv::OpAtomicOr;
    case Op::Xor: return spv::OpAtomicXor;
    case Op::Store: return spv::OpAtomicExchange;
    default: fail<InternalError>("there is no atomic {}", name_of(op));
  }
}

}  // namespace

Memory::Memory(Module& module, Scalars& scalars, const Program& program, const Target& target)
    : module_(module), scalars_(scalars), program_(program), target_(target) {
  const Words slots(ArgumentBlock(program).slots, module_.vector_type(module_.integer_type(32), 2));
  arguments_ = module_.variable(spv::StorageClassUniform, module_.block_type(slots, ArgumentBlock::kSlotBytes));
  module_.decorate(arguments_, spv::DecorationDescriptorSet, {0});
  module_.decorate(arguments_, spv::DecorationBinding, {0});

  if (std::ranges::none_of(program.instructions, [](const Node& node) { return node.is(Op::Barrier); })) return;
  NodeSet read;
  NodeSet written;
  for (const Node& node : program.instructions) {
    if (node.is(Op::Load) || node.is(Op::Atomic)) read.insert(node[0][0]);
    if (node.is(Op::FragmentLoad)) read.insert(node[1][0]);
    if (node.is(Op::Store) || node.is(Op::FragmentStore) || node.is(Op::Atomic)) written.insert(node[0][0]);
  }
  for (const Node& buffer : written) {
    if (buffer.is(Op::Param) && read.contains(buffer)) exchanged_.insert(buffer);
  }
}

Words Memory::argument(std::size_t slot) {
  const Id pair = module_.vector_type(module_.integer_type(32), 2);
  const Id place = module_.value(spv::OpAccessChain, module_.pointer_type(spv::StorageClassUniform, pair),
                                 {arguments_, module_.word(static_cast<std::int64_t>(slot))});
  return scalars_.split(module_.value(spv::OpLoad, pair, {place}), 2);
}

void Memory::declare(const Node& buffer) {
  if (buffer.is(Op::Param)) {
    buffers_[buffer] = scalars_.join(argument(ArgumentBlock::kFirstBuffer + buffer.number()));
    return;
  }
  const Id element = scalars_.type(buffer.lanes() == 1 ? buffer.dtype() : DType::UInt32);
  const Id length = module_.word(buffer.as<StorageInfo>().size * words_of(buffer.type()));
  buffers_[buffer] = module_.variable(spv::StorageClassFunction, module_.type(spv::OpTypeArray, {element, length}));
}

int Memory::unit_for(const Node& buffer, int bytes) const {
  if (buffer.is(Op::Local) && !has_feature(target_, spirv_feature::kLocalViews)) return 4;
  return bytes >= 4 || has_feature(target_, bytes == 1 ? spirv_feature::kInt8 : spirv_feature::kInt16) ? bytes : 4;
}

Id Memory::unit_type(int unit) {
  return unit < 4 ? module_.integer_type(8 * unit) : module_.vector_type(module_.integer_type(32), unit / 4);
}

/// All of the block's Local memory, as one array.
Id Memory::local_view(Id element, int unit) {
  Id& view = local_views_[element];
  if (view != 0) return view;
  const auto length = static_cast<std::uint32_t>((program_.local_bytes + unit - 1) / unit);
  if (!has_feature(target_, spirv_feature::kLocalViews)) {
    const Id array = module_.type(spv::OpTypeArray, {element, module_.word(length)});
    return view = module_.variable(spv::StorageClassWorkgroup, array);
  }
  module_.require(spv::CapabilityWorkgroupMemoryExplicitLayoutKHR, "SPV_KHR_workgroup_memory_explicit_layout");
  if (unit == 1) module_.require(spv::CapabilityWorkgroupMemoryExplicitLayout8BitAccessKHR);
  if (unit == 2) module_.require(spv::CapabilityWorkgroupMemoryExplicitLayout16BitAccessKHR);
  view = module_.variable(spv::StorageClassWorkgroup, module_.array_block_type(element, unit, length));
  module_.decorate(view, spv::DecorationAliased);
  return view;
}

/// The number of the unit that holds the byte `skip` bytes after the address, as a word.
Id Memory::scaled_offset(const Address& address, int unit, std::int64_t skip) {
  const int size = size_of(address.buffer.dtype());
  const std::int64_t bytes = address.constant * size + skip;
  if (address.variable == 0) return module_.word(bytes >> log2(unit));
  const auto plus = [&](Id x, std::int64_t amount) {
    if (amount == 0) return x;
    const Id total = scalars_.on_words(spv::OpIAdd, {x, module_.word(amount)});
    module_.decorate(total, spv::DecorationNoSignedWrap);
    return total;
  };
  Id offset = address.wide ? scalars_.on_words(spv::OpUConvert, {address.variable}) : address.variable;
  if (size > unit) offset = scalars_.on_words(spv::OpIMul, {offset, module_.word(size / unit)});
  if (size < unit) {
    offset = scalars_.on_words(spv::OpShiftRightArithmetic,
                               {plus(offset, (bytes & (unit - 1)) / size), module_.word(log2(unit / size))});
  }
  return plus(offset, bytes >> log2(unit));
}

Id Memory::bit_in_word(const Address& address) {
  Address near = address;
  if (address.wide) near = {address.buffer, scalars_.on_words(spv::OpUConvert, {address.variable}), address.constant};
  if (near.variable != 0) near.variable = scalars_.on_words(spv::OpBitwiseAnd, {near.variable, module_.word(3)});
  near.constant &= 3;
  const Id byte = scalars_.on_words(spv::OpBitwiseAnd, {scaled_offset(near, 1, 0), module_.word(3)});
  return scalars_.on_words(spv::OpIMul, {byte, module_.word(8)});
}

Id Memory::scope_of(const Node& buffer) {
  return module_.word(buffer.is(Op::Local) ? spv::ScopeWorkgroup : spv::ScopeQueueFamily);
}

Memory::Pointer Memory::pointer(const Address& address, int bytes, bool writes, int skip, bool whole) {
  const Node& buffer = address.buffer;
  const int unit = unit_for(buffer, bytes);
  if (whole && unit != bytes) fail<DeviceError>("{} has no 64-bit atomics in shared memory", target_.name);
  const Id element = whole ? module_.integer_type(8 * unit) : unit_type(unit);
  Pointer place{.unit = unit, .operands = {spv::MemoryAccessMaskNone}};
  if (buffer.is(Op::Local)) {
    Words chain{local_view(element, unit), scaled_offset(address, unit, buffer.as<StorageInfo>().offset + skip)};
    if (has_feature(target_, spirv_feature::kLocalViews)) chain.insert(chain.begin() + 1, module_.word(0));
    place.id = module_.value(spv::OpAccessChain, module_.pointer_type(spv::StorageClassWorkgroup, element), chain);
  } else {
    if (unit < 4)
      module_.require(unit == 1 ? spv::CapabilityStorageBuffer8BitAccess : spv::CapabilityStorageBuffer16BitAccess);
    Id start = buffers_.at(buffer);
    if (is_far(address)) start = far_address(address, unit, skip);
    const Id view = module_.pointer_type(kGlobal, module_.array_block_type(element, unit, 0));
    const Words chain{module_.value(spv::OpBitcast, view, {start}), module_.word(0),
                      is_far(address) ? module_.word(0) : scaled_offset(address, unit, skip)};
    place.id = module_.value(spv::OpAccessChain, module_.pointer_type(kGlobal, element), chain);
    place.operands = {spv::MemoryAccessAlignedMask, static_cast<std::uint32_t>(unit)};
  }
  if (buffer.is(Op::Local) || exchanged_.contains(buffer)) {
    place.operands[0] |= spv::MemoryAccessNonPrivatePointerMask |
                         (writes ? spv::MemoryAccessMakePointerAvailableMask : spv::MemoryAccessMakePointerVisibleMask);
    place.operands.push_back(module_.word(spv::ScopeWorkgroup));
  }
  return place;
}

/// The unit's own address, added up in words so that it needs no 64-bit integers.
Id Memory::far_address(const Address& address, int unit, int skip) {
  const Id word = module_.integer_type(32);
  const auto add = [&](const Words& a, const Words& b) {
    const Id low = scalars_.on_words(spv::OpIAdd, {a[0], b[0]});
    const Id carry = module_.value(spv::OpSelect, word,
                                   {scalars_.test(spv::OpULessThan, {low, a[0]}), module_.word(1), module_.word(0)});
    return Words{low, scalars_.on_words(spv::OpIAdd, {scalars_.on_words(spv::OpIAdd, {a[1], b[1]}), carry})};
  };
  const int size = size_of(address.buffer.dtype());
  const std::int64_t bytes = address.constant * size + skip;
  Words total = add(scalars_.split(buffers_.at(address.buffer), 2), {module_.word(bytes), module_.word(bytes >> 32)});
  if (address.variable != 0) {
    Words offset = address.wide ? scalars_.to_words(address.variable, DType::Int64)
                                : Words{address.variable, scalars_.on_words(spv::OpShiftRightArithmetic,
                                                                            {address.variable, module_.word(31)})};
    if (size > 1) {
      const auto times_size = [&](Id x) { return scalars_.on_words(spv::OpIMul, {x, module_.word(size)}); };
      const Id over = scalars_.on_words(spv::OpShiftRightLogical, {offset[0], module_.word(32 - log2(size))});
      offset = {times_size(offset[0]), scalars_.on_words(spv::OpBitwiseOr, {times_size(offset[1]), over})};
    }
    total = add(total, offset);
  }
  return scalars_.join({scalars_.on_words(spv::OpBitwiseAnd, {total[0], module_.word(-unit)}), total[1]});
}

/// The words that hold the bytes, joined. Bits past the last byte may be anything.
Id Memory::load_bytes(const Address& address, int bytes) {
  const int unit = unit_for(address.buffer, bytes);
  Words units;
  for (int skip = 0; skip < bytes; skip += unit) {
    Pointer place = pointer(address, bytes, false, skip);
    place.operands.insert(place.operands.begin(), place.id);
    units.push_back(module_.value(spv::OpLoad, unit_type(unit), place.operands));
  }
  if (unit > bytes) return scalars_.on_words(spv::OpShiftRightLogical, {units[0], bit_in_word(address)});
  return unit < 4 ? scalars_.on_words(spv::OpUConvert, units) : scalars_.join(units);
}

void Memory::store_bytes(const Address& address, int bytes, const Words& words) {
  const int unit = unit_for(address.buffer, bytes);
  if (unit > bytes) {
    const Id place = pointer(address, bytes, true).id;
    const Id bit = bit_in_word(address);
    const Id mask = scalars_.on_words(spv::OpShiftLeftLogical, {module_.word((1 << 8 * bytes) - 1), bit});
    const auto update = [&](spv::Op op, Id value) {
      scalars_.on_words(op, {place, scope_of(address.buffer), module_.word(spv::MemorySemanticsMaskNone), value});
    };
    update(spv::OpAtomicAnd, scalars_.on_words(spv::OpNot, {mask}));
    update(spv::OpAtomicOr,
           scalars_.on_words(spv::OpBitwiseAnd, {scalars_.on_words(spv::OpShiftLeftLogical, {words[0], bit}), mask}));
    return;
  }
  for (int skip = 0; skip < bytes; skip += unit) {
    Pointer place = pointer(address, bytes, true, skip);
    const Id value = unit < 4    ? module_.value(spv::OpUConvert, unit_type(unit), words)
                     : unit == 4 ? words[skip / 4]
                                 : scalars_.join(words);
    place.operands.insert(place.operands.begin(), {place.id, value});
    module_.effect(spv::OpStore, place.operands);
  }
}

Id Memory::register_word(const Address& address, int word) {
  const Node& buffer = address.buffer;
  const int words = words_of(buffer.type());
  Id slot = module_.word(address.constant * words + word);
  if (address.variable != 0) {
    const Id offset = address.wide ? scalars_.on_words(spv::OpUConvert, {address.variable}) : address.variable;
    slot = scalars_.on_words(spv::OpIAdd, {scalars_.on_words(spv::OpIMul, {offset, module_.word(words)}), slot});
  }
  const Id element = scalars_.type(buffer.lanes() == 1 ? buffer.dtype() : DType::UInt32);
  return module_.value(spv::OpAccessChain, module_.pointer_type(spv::StorageClassFunction, element),
                       {buffers_.at(buffer), slot});
}

Words Memory::load(const Address& address, Type type, Id gate, const Words& otherwise) {
  const auto gated = [&](Id result_type, const std::function<Id()>& read, const std::function<Id()>& alternative) {
    return gate == 0 ? read() : module_.conditional(gate, result_type, read, alternative());
  };
  if (address.buffer.is(Op::Register)) {
    if (type != address.buffer.type()) fail<InternalError>("a register is read as another type than its own");
    const Id element = scalars_.type(type.lanes == 1 ? type.dtype : DType::UInt32);
    Words parts;
    for (int i = 0; i < words_of(type); ++i) {
      parts.push_back(gated(
          element, [&] { return module_.value(spv::OpLoad, element, {register_word(address, i)}); },
          [&] { return otherwise[i]; }));
    }
    return parts;
  }
  const int count = (bytes_of(type) + 3) / 4;
  const Id joined = gated(
      unit_type(4 * count), [&] { return load_bytes(address, bytes_of(type)); },
      [&] { return scalars_.join(type.lanes == 1 ? scalars_.to_words(otherwise[0], type.dtype) : otherwise); });
  const Words words = scalars_.split(joined, count);
  return type.lanes == 1 ? Words{scalars_.from_words(words, type.dtype)} : words;
}

void Memory::store(const Address& address, Type type, const Words& value) {
  if (!address.buffer.is(Op::Register)) {
    store_bytes(address, bytes_of(type), type.lanes == 1 ? scalars_.to_words(value[0], type.dtype) : value);
    return;
  }
  if (type != address.buffer.type()) fail<InternalError>("a register is written as another type than its own");
  for (int i = 0; i < words_of(type); ++i) module_.effect(spv::OpStore, {register_word(address, i), value[i]});
}

void Memory::barrier(Scope scope) {
  const Id threads = module_.word(scope == Scope::Subgroup ? spv::ScopeSubgroup : spv::ScopeWorkgroup);
  const std::uint32_t semantics = spv::MemorySemanticsAcquireReleaseMask | spv::MemorySemanticsWorkgroupMemoryMask |
                                  (exchanged_.empty() ? 0 : spv::MemorySemanticsUniformMemoryMask);
  module_.effect(spv::OpControlBarrier, {threads, threads, module_.word(semantics)});
}

void Memory::fence_locals() {
  const std::uint32_t semantics = spv::MemorySemanticsAcquireReleaseMask | spv::MemorySemanticsWorkgroupMemoryMask;
  module_.effect(spv::OpMemoryBarrier, {module_.word(spv::ScopeWorkgroup), module_.word(semantics)});
}

Id Memory::atomic(const Address& address, Op op, Id value, Id expected) {
  const DType dtype = address.buffer.dtype();
  if (size_of(dtype) == 8) module_.require(spv::CapabilityInt64Atomics);
  const Id place = pointer(address, size_of(dtype), true, 0, true).id;
  const Id scope = scope_of(address.buffer);
  const Id relaxed = module_.word(spv::MemorySemanticsMaskNone);
  if (is_float(dtype)) return add_float_atomically(place, scope, value);
  if (op == Op::Eq)
    return module_.value(spv::OpAtomicCompareExchange, scalars_.type(dtype),
                         {place, scope, relaxed, relaxed, value, expected});
  return module_.value(atomic_instruction(op, is_signed(dtype)), scalars_.type(dtype), {place, scope, relaxed, value});
}

Id Memory::add_float_atomically(Id place, Id scope, Id value) {
  const Id relaxed = module_.word(spv::MemorySemanticsMaskNone);
  const Id seen = module_.variable(spv::StorageClassFunction, module_.integer_type(32));
  const auto old_value = [&] { return scalars_.from_words({scalars_.on_words(spv::OpLoad, {seen})}, DType::Float32); };
  module_.effect(spv::OpStore, {seen, scalars_.on_words(spv::OpAtomicLoad, {place, scope, relaxed})});
  module_.open_loop([&] {
    const Id guess = scalars_.on_words(spv::OpLoad, {seen});
    const Id total = module_.value(spv::OpFAdd, scalars_.type(DType::Float32), {old_value(), value});
    const Id found =
        scalars_.on_words(spv::OpAtomicCompareExchange,
                          {place, scope, relaxed, relaxed, scalars_.to_words(total, DType::Float32)[0], guess});
    module_.effect(spv::OpStore, {seen, found});
    return scalars_.test(spv::OpINotEqual, {found, guess});
  });
  module_.close_loop();
  return old_value();
}

}  // namespace pellucid::render::spirv
