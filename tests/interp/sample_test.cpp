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
      reversed,
      Node(Op::Concat, x.type(), {ir::tuple(shape({40, 150})), product, x}, std::int64_t{1}),
      Node(Op::Update, x.type(), {product, x, ir::tuple(shape({0, 7}))}, Ints{1, 1}),
      Node(Op::Scan, x.type(), {product}, ir::ReduceInfo{}),
      Node(Op::Gather, x.type(), {product, iota(shape({33, 120}), 1) % 40}, std::int64_t{0}),
  };
  Data a(DType::Float32, small_integers(1200, 3, 1));
  Data b(DType::Float32, small_integers(3600, 3, 2));
  for (const Node& tensor : tensors) {
    const Sample sample = sample_of(tensor, {}, {}, 1);
    type_verify(ir::tensor_spec(), sample.tensor);
    const Array whole = run_tensor(tensor, Buffers{a, b}, {})[0];
    const Array part = run_tensor(sample.tensor, Buffers{a, b}, {})[0];
    EXPECT_LT(part.size(), whole.size());
    for (std::int64_t i = 0; i < part.size(); ++i) {
      std::int64_t at = 0;
      for (std::int64_t axis = tensor.rank() - 1, rest = i, stride = 1; axis >= 0; stride *= whole.shape[axis--]) {
        at += sample.picks[axis][rest % part.shape[axis]] * stride;
        rest /= part.shape[axis];
      }
      ASSERT_EQ(part.at(i).real(), whole.at(at).real()) << name_of(tensor.op()) << ", element " << i;
    }
  }
}

TEST(Sample, TakesCornersAndTileEdgesAndComputesLittleElse) {
  const Sample sample = sample_of(matmul(input(0, {1000, 500}), input(1, {500, 3000})), {}, {128, 48}, 1e6);
  for (const std::int64_t row : {0, 47, 48, 127, 128, 895, 896, 959, 960, 999}) {
    EXPECT_TRUE(std::ranges::binary_search(sample.picks[0], row)) << row;
  }
  EXPECT_LE(ir::product(find_all(sample.tensor, Op::Mul).at(0).shape()).number(), 1000000);
}

}  // namespace
}  // namespace pellucid::interp
