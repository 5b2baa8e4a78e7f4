#include "interp/sample.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "interp/graphs.h"
#include "interp/support.h"
#include "pellucid/ir/graph.h"
#include "pellucid/spec/stages.h"

namespace pellucid::interp {
namespace {

using namespace graphs;

TEST(Sample, HasTheValuesOfTheWholeTensorAtItsPicks) {
  const Node x = input(0, {40, 30});
  const Node product = matmul(x, input(1, {30, 120}));
  const Node heads(Op::Permute, x.type(), {reshape(product, shape({40, 3, 20, 2}))}, Ints{2, 1, 0, 3});
  const Node reversed(Op::Slice, x.type(), {product, ir::tuple(shape({39, 3})), ir::tuple(shape({35, 50}))},
                      Ints{-1, 2});
  const Nodes tensors{
      softmax(product),
      reshape(heads, shape({60, 80})),
      heads,
      reshape(softmax(reshape(product, shape({4, 10, 120}))), shape({40, 120})),
      reshape(product, shape({4800})),
      Node(Op::Scatter, x.type(), {product, iota(shape({40}), 0) % 7, product}, ir::ReduceInfo{}),
      reversed,
      Node(Op::Concat, x.type(), {ir::tuple(shape({40, 150})), product, x}, std::int64_t{1}),
      Node(Op::Update, x.type(), {product, x, ir::tuple(shape({0, 7}))}, Ints{1, 1}),
      Node(Op::Scan, x.type(), {product}, ir::ReduceInfo{}),
      Node(Op::Gather, x.type(), {product, iota(shape({33, 120}), 1) % 40}, std::int64_t{0}),
  };
  const Reals first = small_integers(1200, 3, 1);
  const Reals second = small_integers(3600, 3, 2);
  Data a(DType::Float32, first);
  Data b(DType::Float32, second);
  for (const Node& tensor : tensors) {
    const Sample sample = sample_of(tensor, {}, {}, 1);
    type_verify(ir::tensor_spec(), sample.tensor);
    const Array whole = run_tensor(tensor, Buffers{a, b}, {})[0];
    std::vector<Data> parts;
    for (const auto& [slot, input] : sample.inputs) {
      Reals values;
      for (const std::int64_t at : input.positions()) values.push_back((slot == 0 ? first : second)[at]);
      parts.emplace_back(DType::Float32, values);
    }
    const Array part = run_tensor(sample.tensor, Buffers(parts.begin(), parts.end()), {})[0];
    const Ints positions = sample.part.positions();
    EXPECT_LT(part.size(), whole.size());
    ASSERT_EQ(part.size(), std::ssize(positions));
    for (std::int64_t i = 0; i < part.size(); ++i)
      ASSERT_EQ(part.at(i).real(), whole.at(positions[i]).real()) << name_of(tensor.op()) << ", element " << i;
  }
}

TEST(Sample, OfASumOfNoTermsIsZero) {
  const Node nothing = reshape(input(0, {10, 100, 0}), shape({0, 1000}));
  const Node sum(Op::Reduce, nothing.type(), {nothing, ir::tuple(shape({1, 1000}))}, ir::ReduceInfo{Op::Add, {0}});
  const Sample sample = sample_of(sum, {}, {}, 1);
  ASSERT_LT(sample.part.size(), 1000);
  Data none(DType::Float32, {});
  EXPECT_EQ(Data(run_tensor(sample.tensor, Buffers{none}, {})[0]).reals(), Reals(sample.part.size(), 0));
}

TEST(Sample, ReadsLittleOfAHugeInput) {
  const Node logits = input(0, {16, 1024, 50257}, DType::BFloat16);
  const Node rows = reshape(logits, shape({16384, 50257}));
  const Nodes tensors{rows, transposed(rows), reshape(softmax(widen(logits)), rows.shape()),
                      matmul(transposed(rows), input(1, {16384, 768}, DType::BFloat16)),
                      matmul(rows, input(1, {50257, 768}, DType::BFloat16))};
  for (const Node& tensor : tensors) {
    const Sample sample = sample_of(tensor, {}, {256, 128, 64}, 4e6);
    EXPECT_LE(sample.cost, 5e7);
    for (const auto& [slot, input] : sample.inputs) EXPECT_LE(input.size(), 2000000);
  }
}

TEST(Sample, TakesCornersAndTileEdgesAndComputesLittleElse) {
  const Sample sample = sample_of(matmul(input(0, {1000, 500}), input(1, {500, 3000})), {}, {128, 48}, 1e6);
  for (const std::int64_t row : {0, 47, 48, 127, 128, 895, 896, 959, 960, 999}) {
    EXPECT_TRUE(std::ranges::binary_search(sample.part.picks[0], row)) << row;
  }
  EXPECT_LE(ir::product(find_all(sample.tensor, Op::Mul).at(0).shape()).number(), 1000000);
}

}  // namespace
}  // namespace pellucid::interp
