#include "render/spirv_fragments.h"

#include <algorithm>

#include "pellucid/ir/build.h"

namespace pellucid::render::spirv {
namespace {

using namespace ir;

constexpr std::uint32_t kBFloat16Encoding = 0;
constexpr std::uint32_t kSignedA = 0x1;
constexpr std::uint32_t kSignedB = 0x2;
constexpr std::uint32_t kSignedSums = 0x4 | 0x8;

}  // namespace

Id Fragments::element_type(DType dtype) {
  if (dtype == DType::BFloat16) {
    module_.require(kCapabilityBFloat16Type, "SPV_KHR_bfloat16");
    module_.require(kCapabilityBFloat16Matrix);
    return module_.type(spv::OpTypeFloat, {16, kBFloat16Encoding});
  }
  const int bits = 8 * size_of(dtype);
  return is_float(dtype) ? module_.float_type(bits) : module_.integer_type(bits, is_signed(dtype));
}

Id Fragments::type_of(const Node& fragment) {
  module_.require(kCapabilityCooperativeMatrix, "SPV_KHR_cooperative_matrix");
  const auto& info = fragment.as<FragmentInfo>();
  const int use = info.use == FragmentUse::A ? 0 : info.use == FragmentUse::B ? 1 : 2;
  return module_.type(kOpTypeCooperativeMatrix,
                      {element_type(fragment.dtype()), module_.word(spv::ScopeSubgroup), module_.word(info.rows),
                       module_.word(info.columns), module_.word(use)});
}

void Fragments::declare(const Node& fragment) {
  variables_[fragment] = module_.variable(spv::StorageClassFunction, type_of(fragment));
}

Id Fragments::read(const Node& fragment) {
  return module_.value(spv::OpLoad, type_of(fragment), {variables_.at(fragment)});
}

void Fragments::fill(const Node& fragment, Id scalar) {
  const DType dtype = fragment.dtype();
  if (size_of(dtype) < 4) scalar = module_.value(spv::OpUConvert, module_.integer_type(8 * size_of(dtype)), {scalar});
  if (is_half(dtype) || is_signed(dtype)) scalar = module_.value(spv::OpBitcast, element_type(dtype), {scalar});
  const Id matrix = module_.value(spv::OpCompositeConstruct, type_of(fragment), {scalar});
  module_.effect(spv::OpStore, {variables_.at(fragment), matrix});
}

void Fragments::move(const Node& access, const Address& address, Id pitch) {
  const bool stores = access.is(Op::FragmentStore);
  const Node& fragment = access[stores ? 1 : 0];
  const auto& info = fragment.as<FragmentInfo>();
  const int size = size_of(fragment.dtype());
  const bool transposed = access.number() != 0;
  // The widest view tells the driver how the rows are aligned. A stride counts the view's elements.
  const Memory::Pointer place =
      memory_.pointer(address, std::min((transposed ? info.rows : info.columns) * size, 16), stores);
  Id stride = 0;
  if (const auto elements = integer_of(access[2])) {
    stride = module_.word(*elements * size / place.unit);
  } else {
    if (size_of(access[2].dtype()) == 8) pitch = scalars_.on_words(spv::OpUConvert, {pitch});
    stride = scalars_.on_words(spv::OpUDiv, {pitch, module_.word(place.unit / size)});
  }
  Words operands{place.id, module_.word(transposed ? 1 : 0), stride};
  operands.insert(operands.end(), place.operands.begin(), place.operands.end());
  if (stores) {
    operands.insert(operands.begin() + 1, read(fragment));
    module_.effect(kOpCooperativeMatrixStore, operands);
  } else {
    const Id matrix = module_.value(kOpCooperativeMatrixLoad, type_of(fragment), operands);
    module_.effect(spv::OpStore, {variables_.at(fragment), matrix});
  }
}

void Fragments::multiply(const Node& product) {
  const auto flag = [&](int source, std::uint32_t bits) { return is_signed(product[source].dtype()) ? bits : 0; };
  const Words operands{read(product[1]), read(product[2]), read(product[0]),
                       flag(1, kSignedA) | flag(2, kSignedB) | flag(0, kSignedSums)};
  const Id sums = module_.value(kOpCooperativeMatrixMulAdd, type_of(product[0]), operands);
  module_.effect(spv::OpStore, {variables_.at(product[0]), sums});
}

}  // namespace pellucid::render::spirv
