#include "schedule/carried_sums.h"

#include <gtest/gtest.h>

#include <bit>

#include "device/support.h"
#include "interp/graphs.h"
#include "pellucid/runtime/executable.h"

namespace pellucid::graphs {
namespace {

constexpr int kRows = 9000;
constexpr int kWide = 256;
constexpr int kSummed = 2048;
const Node kInputs = input(0, {kRows, kWide}, DType::BFloat16);
const Node kSlopes = input(1, {kRows, kSummed}, DType::BFloat16);

Node carried(const Nodes& outputs) {
  return schedule::carry_sums({ir::tuple(outputs)}, target_named("sm_90a")).outputs;
}

/// The ones must lengthen that axis of the one product that is left.
void expect_values_kept(int wide, int summed, int axis) {
  const Node inputs = input(0, {kRows, wide}, DType::BFloat16);
  const Node slopes = input(1, {kRows, summed}, DType::BFloat16);
  const auto x = [](int row, int column) { return (row * 7 + column) % 5 - 1; };
  const auto y = [](int row, int column) { return (row * row + column) % 7 - 2; };
  Device& cpu = device("cpu");
  const auto filled = [&](int width, const auto& value) {
    std::vector<std::uint16_t> bits(static_cast<std::size_t>(kRows) * width);
    for (int i = 0; i < kRows * width; ++i)
      bits[i] = std::bit_cast<std::uint32_t>(static_cast<float>(value(i / width, i % width))) >> 16;
    return testing::upload(cpu, DType::BFloat16, bits);
  };
  const std::vector buffers{filled(wide, x), filled(summed, y)};
  for (const bool wide_first : {true, false}) {
    const Nodes outputs{wide_first ? matmul(transposed(inputs), slopes) : matmul(transposed(slopes), inputs),
                        reduce(Op::Add, widen(slopes), 0)};
    const Node rewritten = carried(outputs);
    ASSERT_EQ(find_all(rewritten, Op::Reduce).size(), 1);
    EXPECT_EQ(find_all(rewritten, Op::Reduce)[0].shape()[axis].number(), wide + 8);
    const std::vector<BufferPtr> results = make_executable(rewritten, cpu)->run(buffers, {});
    const std::vector<float> product = testing::download(results[0]);
    const std::vector<float> sums = testing::download(results[1]);
    for (int column = 0; column < summed; column += 3) {
      const int other = column % wide;
      int wanted_product = 0;
      int wanted_sum = 0;
      for (int row = 0; row < kRows; ++row) {
        wanted_product += x(row, other) * y(row, column);
        wanted_sum += y(row, column);
      }
      ASSERT_EQ(product[wide_first ? other * summed + column : column * wide + other], wanted_product) << column;
      ASSERT_EQ(sums[column], wanted_sum) << column;
    }
  }
}

TEST(CarriedSums, KeepTheValuesOfTheProductAndTheSum) {
  expect_values_kept(kWide, kSummed, 2);
  expect_values_kept(768, 2304, 1);
}

TEST(CarriedSums, LeaveOtherSumsAlone) {
  const Node product = matmul(transposed(kInputs), kSlopes);
  const Node sum = reduce(Op::Add, widen(kSlopes), 0);
  const Node scaled = narrow(widen(kInputs) * expand(reduce(Op::Max, sum, 1), kInputs.shape()), DType::BFloat16);
  const Node regrouped = reshape(kSlopes, shape({2 * kRows, kSummed / 2}));
  for (const Nodes& outputs :
       {Nodes{product, reduce(Op::Max, widen(kSlopes), 0)}, Nodes{product, reduce(Op::Add, widen(kSlopes), 1)},
        Nodes{product, reduce(Op::Add, widen(regrouped), 0)}, Nodes{matmul(transposed(scaled), kSlopes), sum}}) {
    EXPECT_EQ(carried(outputs), ir::tuple(outputs));
  }
}

}  // namespace
}  // namespace pellucid::graphs
