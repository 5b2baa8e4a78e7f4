#include <gtest/gtest.h>

#include "compile/packing.h"
#include "interp/graphs.h"
#include "pellucid/base/error.h"

namespace pellucid::graphs {
namespace {

Node layer() {
  const Node x = input(0, {2, ir::symbol("n", 1, 512), 64}, DType::Float16);
  const Node mixed = narrow(matmul(attention(x, x, x, true), input(1, {2, 64, 64}, DType::Float16)), DType::Float16);
  return ir::tuple({softmax(widen(mixed))});
}

TEST(StoredSchedules, ComeBackWholeForEveryTarget) {
  for (const std::string& name : target_names()) {
    SCOPED_TRACE(name);
    const Compiled made = compile(layer(), target_named(name));
    const std::string bytes = pack(layer(), made);
    const Compiled read = unpack(layer(), bytes).value();
    EXPECT_EQ(pack(layer(), read), bytes);
    EXPECT_EQ(read.scratch_bytes, made.scratch_bytes);
    EXPECT_EQ(read.launches.back().tensors, made.launches.back().tensors);
    for (std::size_t i = 0; i < made.kernels.size(); ++i) {
      EXPECT_EQ(read.kernels.at(i).tile, made.kernels[i].tile);
      EXPECT_EQ(read.kernels[i].program.instructions, made.kernels[i].program.instructions);
      EXPECT_EQ(read.kernels[i].source, made.kernels[i].source);
    }
    EXPECT_FALSE(unpack(ir::tuple({input(0, {3})}), bytes));
    EXPECT_THROW(unpack(layer(), bytes.substr(0, bytes.size() - 1)), FileError);
  }
}

TEST(StoredSchedules, AreKeyedByAllThatTheCompilerIsTold) {
  const Target target = target_named("x86-avx2");
  Target wider = target;
  ++wider.processors;
  const std::string usual = pack(target, {});
  EXPECT_EQ(pack(target, {.threads = 8}), usual);
  EXPECT_NE(pack(wider, {}), usual);
  EXPECT_NE(pack(target, {.numerics = {.tf32 = true}}), usual);
  EXPECT_NE(pack(target, {.donated = {0}}), usual);
  EXPECT_NE(pack(target, {.plans = {{"key", "plan"}}}), usual);
}

}  // namespace
}  // namespace pellucid::graphs
