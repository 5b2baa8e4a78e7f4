#include "target/vulkan.h"

#include <algorithm>
#include <tuple>

namespace pellucid {
namespace {

constexpr std::int64_t kKiB = 1024;

MatrixRow fma_row(DType type) {
  const int lanes = 16 / size_of(type);
  return {.name = "fma", .operand = type, .accumulator = type, .m = 8, .n = lanes, .max_n = 2 * lanes};
}

/// A narrow accumulator comes before a wide one, since only the numerics policy that asks for it can take it.
auto rank(const MatrixRow& row) {
  return std::tuple(row.scope == MatrixScope::Thread, size_of(row.accumulator), -row.m * row.n * row.k, -row.m,
                    row.operand, row.b_operand(), row.accumulator);
}

}  // namespace

Target minimum_vulkan_target() {
  return {.name = "vulkan-minimum",
          .language = Language::SpirV,
          .processors = 4,
          .max_threads = 128,
          .subgroup = 1,
          .local_bytes = 16 * kKiB,
          .vector_bytes = 16,
          .registers = 128,
          .index_bits = 32,
          .math_library = true,
          .half_conversions = true,
          .l1_bytes = 16 * kKiB,
          .l2_bytes = 512 * kKiB,
          .matrix = {fma_row(DType::Float32), fma_row(DType::Float64)}};
}

Target typical_vulkan_target() {
  using namespace spirv_feature;
  using enum DType;
  Target target = minimum_vulkan_target();
  target.name = "vulkan";
  target.processors = 64;
  target.max_threads = 1024;
  target.subgroup = 32;
  target.local_bytes = 48 * kKiB;
  target.registers = 255;
  target.l1_bytes = 128 * kKiB;
  target.l2_bytes = 32768 * kKiB;
  for (const std::string_view feature : {kInt8, kInt16, kFloat16, kLocalViews, kUnrolling})
    target.features.emplace_back(feature);
  for (const char* width : {"16", "32", "64"}) {
    target.features.push_back(std::string(kSpecialValues) + width);
    target.features.push_back(std::string(kNearestEven) + width);
  }
  target.features.push_back(std::string(kSubnormals) + "16");
  add_cooperative_matrix(target, 16, 16, 16, Float16, Float16, Float16);
  add_cooperative_matrix(target, 16, 16, 16, Float16, Float16, Float32);
  add_cooperative_matrix(target, 16, 16, 32, Int8, Int8, Int32);
  add_cooperative_matrix(target, 16, 16, 32, UInt8, UInt8, UInt32);
  return target;
}

void add_cooperative_matrix(Target& target, int m, int n, int k, DType a, DType b, DType accumulator) {
  const MatrixRow row{.name = std::string(kCooperativeMatrix),
                      .scope = MatrixScope::Subgroup,
                      .operand = a,
                      .accumulator = accumulator,
                      .m = m,
                      .n = n,
                      .max_n = n,
                      .k = k,
                      .threads = target.subgroup,
                      .fixed_order = !is_float(accumulator),
                      .opaque = true,
                      .second_operand = a == b ? DType::Void : b};
  const auto later =
      std::ranges::find_if(target.matrix, [&](const MatrixRow& other) { return rank(row) < rank(other); });
  target.matrix.insert(later, row);
}

}  // namespace pellucid
