#include "pellucid/target/target.h"

#include "base/fail.h"
#include "base/lasting.h"
#include "target/overlap.h"
#include "target/vulkan.h"

namespace pellucid {
namespace {

constexpr std::int64_t kKiB = 1024;

/// A block of `rows` by `vectors` accumulators, which with one operand's vectors fills the register file.
std::vector<MatrixRow> fma_rows(int rows, int vectors, int vector_bytes) {
  std::vector<MatrixRow> table;
  for (const DType type : {DType::Float32, DType::Float64, DType::Int32}) {
    const int lanes = vector_bytes / size_of(type);
    table.push_back(
        {.name = "fma", .operand = type, .accumulator = type, .m = rows, .n = lanes, .max_n = vectors * lanes});
  }
  return table;
}

Target processor(std::string name, int vector_bytes, int registers, std::int64_t l2_bytes) {
  return {.name = std::move(name),
          .language = Language::C,
          .processors = 8,
          .local_bytes = 8192 * kKiB,
          .vector_bytes = vector_bytes,
          .vector_arithmetic = true,
          .registers = registers,
          .l1_bytes = 32 * kKiB,
          .l2_bytes = l2_bytes,
          .matrix = fma_rows(6, registers / 8, vector_bytes)};
}

/// x86 multiplies pairs of 16-bit integers and adds each pair's products, and widens float16.
Target x86(std::string name, int vector_bytes, int registers, std::int64_t l2_bytes) {
  Target target = processor(std::move(name), vector_bytes, registers, l2_bytes);
  MatrixRow pairs = target.matrix.back();
  pairs.name = "pmaddwd";
  pairs.operand = DType::Int16;
  pairs.k = 2;
  target.matrix.push_back(pairs);
  target.features = {"f16c"};
  return target;
}

/// PTX's mma.sync, whose k is 32 bytes of each operand.
std::vector<MatrixRow> warp_rows() {
  using enum DType;
  const auto row = [](DType operand, DType accumulator) {
    return MatrixRow{.name = "mma.sync",
                     .scope = MatrixScope::Subgroup,
                     .operand = operand,
                     .accumulator = accumulator,
                     .m = 16,
                     .n = 8,
                     .max_n = 8,
                     .k = 32 / size_of(operand),
                     .threads = 32,
                     .fixed_order = !is_float(accumulator),
                     .tf32 = operand == Float32,
                     .since = 80};
  };
  return {row(Float16, Float16), row(Float16, Float32), row(BFloat16, Float32), row(Float32, Float32),
          row(Int8, Int32),      row(UInt8, Int32),     row(UInt8, UInt32)};
}

std::vector<MatrixRow> operator+(std::vector<MatrixRow> better, const std::vector<MatrixRow>& worse) {
  better.insert(better.end(), worse.begin(), worse.end());
  return better;
}

Target nvidia(std::string name, int processors, std::int64_t local_bytes, std::int64_t l2_bytes) {
  return {.name = std::move(name),
          .language = Language::Cuda,
          .processors = processors,
          .max_threads = 1024,
          .subgroup = 32,
          .local_bytes = local_bytes,
          .vector_bytes = 16,
          .registers = 255,
          .index_bits = 32,
          .math_library = true,
          .half_conversions = true,
          .l1_bytes = 128 * kKiB,
          .l2_bytes = l2_bytes,
          .matrix = warp_rows() + fma_rows(8, 2, 16),
          .architecture = 80,
          .async_copies = true,
          .matrix_loads = true};
}

Target hopper() {
  Target target = nvidia("sm_90a", 132, 227 * kKiB, 51200 * kKiB);
  target.architecture = 90;
  target.max_cluster = 2;
  target.features = {std::string(kOverlappedLaunches)};
  target.copy_engine = {.alignment = 16, .max_rank = 5, .max_box = 256, .swizzle = 128};
  for (const DType operand : {DType::Float16, DType::BFloat16}) {
    target.matrix.insert(target.matrix.begin(), {.name = "wgmma",
                                                 .scope = MatrixScope::Group,
                                                 .operand = operand,
                                                 .m = 64,
                                                 .n = 8,
                                                 .max_n = 256,
                                                 .k = 16,
                                                 .threads = 128,
                                                 .fixed_order = false,
                                                 .since = 90});
  }
  return target;
}

/// Apple's GPUs from the Apple7 family on, which is the first with simdgroup_matrix.
Target apple() {
  using enum DType;
  const auto row = [](DType operand, DType accumulator) {
    return MatrixRow{.name = "simdgroup_matrix",
                     .scope = MatrixScope::Subgroup,
                     .operand = operand,
                     .accumulator = accumulator,
                     .m = 8,
                     .n = 8,
                     .max_n = 8,
                     .k = 8,
                     .threads = 32,
                     .fixed_order = false,
                     .opaque = true,
                     .converts = false};
  };
  return {.name = "metal",
          .language = Language::Metal,
          .processors = 16,
          .max_threads = 1024,
          .subgroup = 32,
          .local_bytes = 32 * kKiB,
          .vector_bytes = 16,
          .registers = 128,
          .index_bits = 32,
          .half_conversions = true,
          .l1_bytes = 8 * kKiB,
          .l2_bytes = 8192 * kKiB,
          .matrix = {row(Float16, Float16), row(BFloat16, BFloat16), row(Float16, Float32), row(BFloat16, Float32),
                     row(Float32, Float32), fma_rows(8, 2, 16).front()},
          .architecture = 7,
          .max_buffers = 30,  // Of Metal's 31, one holds the scalars.
          .missing_types = {Float64}};
}

const std::vector<Target>& targets() {
  return lasting([] {
    return std::vector<Target>{
        x86("x86-avx512", 64, 32, 1024 * kKiB),
        x86("x86-avx2", 32, 16, 512 * kKiB),
        processor("generic", 16, 16, 256 * kKiB),
        hopper(),
        processor("arm-neon", 16, 32, 1024 * kKiB),
        apple(),
        nvidia("sm_80", 108, 99 * kKiB, 40960 * kKiB),
        typical_vulkan_target(),
        minimum_vulkan_target(),
    };
  });
}

}  // namespace

Target target_named(std::string_view name) {
  std::string known;
  for (const Target& target : targets()) {
    if (target.name == name) return target;
    known += (known.empty() ? "" : ", ") + target.name;
  }
  fail<ValueError>("unknown target '{}'. The targets are: {}", name, known);
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Target& target : targets()) names.push_back(target.name);
  return names;
}

}  // namespace pellucid
