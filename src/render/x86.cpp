#include "render/x86.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>
#include "base/lasting.h"

namespace pellucid::render {
namespace {

struct Builtin {
  std::string_view operation;
  std::vector<DType> from;
  std::vector<DType> to;
  int lanes;
  std::string_view extension;
  std::string_view name;       ///< After __builtin_ia32_.
  std::string_view arguments;  ///< V(type, bytes) is a vector type.
};

/// GCC and Clang do not have the same builtins, so an instruction may have two rows.
const std::vector<Builtin>& builtins() {
  using enum DType;
  const std::vector<DType> words{Int32, UInt32};
  constexpr std::string_view kBytes512 = "(V(char, 16))a, (V(int, 64)){0}, -1";
  constexpr std::string_view kShorts512 = "(V(short, 32))a, (V(int, 64)){0}, -1";
  constexpr std::string_view kBytes256 = "(V(char, 16))(V(long long, 16)){(long long)a}";
  // clang-format off
  return lasting([&] { return std::vector<Builtin>{
      {"convert", {Int8}, words, 16, "AVX512F", "pmovsxbd512_mask", kBytes512},
      {"convert", {UInt8}, words, 16, "AVX512F", "pmovzxbd512_mask", kBytes512},
      {"convert", {Int16}, words, 16, "AVX512F", "pmovsxwd512_mask", kShorts512},
      {"convert", {UInt16}, words, 16, "AVX512F", "pmovzxwd512_mask", kShorts512},
      {"convert", {Int8}, words, 8, "AVX2", "pmovsxbd256", kBytes256},
      {"convert", {UInt8}, words, 8, "AVX2", "pmovzxbd256", kBytes256},
      {"convert", {Int16}, words, 8, "AVX2", "pmovsxwd256", "(V(short, 16))a"},
      {"convert", {UInt16}, words, 8, "AVX2", "pmovzxwd256", "(V(short, 16))a"},
      {"convert", words, {Int8, UInt8}, 16, "AVX512F", "pmovdb512_mask", "(V(int, 64))a, (V(char, 16)){0}, -1"},
      {"convert", words, {Int16, UInt16}, 16, "AVX512F", "pmovdw512_mask", "(V(int, 64))a, (V(short, 32)){0}, -1"},
      {"convert", {Float16}, {Float32}, 16, "AVX512F", "vcvtph2ps512_mask", "(V(short, 32))a, (V(float, 64)){0}, -1, 4"},
      {"convert", {Float16}, {Float32}, 8, "F16C", "vcvtph2ps256", "(V(short, 16))a"},
      {"floor", {Float32}, {Float32}, 16, "AVX512F", "rndscaleps_mask", "a, 9, a, -1, 4"},
      {"floor", {Float32}, {Float32}, 8, "AVX", "roundps256", "a, 9"},
      {"sqrt", {Float32}, {Float32}, 16, "AVX512F", "sqrtps512_mask", "a, a, -1, 4"},
      {"sqrt", {Float32}, {Float32}, 8, "AVX", "sqrtps256", "a"},
      {"max", {Float32}, {Float32}, 16, "AVX512F", "maxps512_mask", "a, b, a, -1, 4"},
      {"max", {Float32}, {Float32}, 16, "AVX512F", "maxps512", "a, b, 4"},
      {"max", {Float32}, {Float32}, 8, "AVX", "maxps256", "a, b"},
      {"min", {Float32}, {Float32}, 16, "AVX512F", "minps512_mask", "a, b, a, -1, 4"},
      {"min", {Float32}, {Float32}, 16, "AVX512F", "minps512", "a, b, 4"},
      {"min", {Float32}, {Float32}, 8, "AVX", "minps256", "a, b"},
      {"pair_products", {Int32}, {Int32}, 16, "AVX512BW", "pmaddwd512_mask", "(V(short, 64))a, (V(short, 64))b, a, -1"},
      {"pair_products", {Int32}, {Int32}, 16, "AVX512BW", "pmaddwd512", "(V(short, 64))a, (V(short, 64))b"},
      {"pair_products", {Int32}, {Int32}, 8, "AVX2", "pmaddwd256", "(V(short, 32))a, (V(short, 32))b"},
      {"pair_products", {Int32}, {Int32}, 4, "SSE2", "pmaddwd128", "(V(short, 16))a, (V(short, 16))b"},
      {"add_pair_products", {Int32}, {Int32}, 16, "AVX512VNNI", "vpdpwssd_v16si", "c, a, b"},
  }; });
  // clang-format on
}

bool holds(const std::vector<DType>& types, DType type) { return std::ranges::find(types, type) != types.end(); }

}  // namespace

std::string x86_body(std::string_view operation, ir::Type from, DType to, std::string_view result,
                     std::string_view portable) {
  std::string body;
  for (const Builtin& row : builtins()) {
    if (row.operation != operation || row.lanes != from.lanes || !holds(row.from, from.dtype) || !holds(row.to, to))
      continue;
    body += fmt::format(
        "#{0} defined(__{1}__) && __has_builtin(__builtin_ia32_{2})\n  return ({3})__builtin_ia32_{2}({4});\n",
        body.empty() ? "if" : "elif", row.extension, row.name, result, row.arguments);
  }
  return body.empty() ? body : fmt::format("{}#else\n  {}\n#endif", body, portable);
}

}  // namespace pellucid::render
