#include "pellucid/nn/training.h"

#include <gtest/gtest.h>

#include "pellucid/nn/convolution.h"
#include "pellucid/nn/optim.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/gradients.h"

namespace pellucid {
namespace {

TEST(Gradients, Nest) {
  const auto cube = [](const Tensor& x) { return x * x * x; };
  EXPECT_EQ(grad(grad(cube))(2.0).item<float>(), 12);
  const auto [value, slope] = value_and_grad(cube)(2.0);
  EXPECT_EQ(value.item<float>(), 8);
  EXPECT_EQ(slope.item<float>(), 12);
}

TEST(Training, AJittedStepFitsAConvolution) {
  random::seed(0);
  nn::Conv1d model(1, 1, 2, {.bias = false});
  optim::SGD optimizer(model, {.lr = 0.2, .momentum = 0.5});
  const auto step = jit([&](const Tensor& x, const Tensor& y) {
    const auto found = nn::value_and_grad(model, [&] { return nn::mse_loss(model(x), y); });
    optimizer.step(optim::clip_grad_norm(found.gradients, 10.0).gradients);
    return found.loss;
  });
  for (int i = 0; i < 60; ++i) step(asarray({1.0F, 0.0F, 1.0F}, {1, 3}), asarray({2.0F, -3.0F}, {1, 2}));
  const std::vector<float> weight = model.weight.to_vector<float>();
  EXPECT_NEAR(weight[0], 2, 1e-4);
  EXPECT_NEAR(weight[1], -3, 1e-4);
}

TEST(Gradients, PassThroughACheckpointAndPools) {
  const nn::MaxPool2d largest(2);
  const nn::AvgPool2d average(2);
  const auto both = checkpoint([&](const Tensors& in) { return Tensors{largest(in[0]) * average(in[0])}; });
  const Tensor x = asarray({1.0F, 7.0F, 3.0F, 5.0F}, {1, 2, 2});
  EXPECT_EQ(grad([&](const Tensor& in) { return sum(both({in})[0]); })(x).to_vector<float>(),
            (std::vector{1.75F, 5.75F, 1.75F, 1.75F}));
}

TEST(Training, BatchNormTracksTheUnbiasedVariance) {
  nn::BatchNorm norm(1);
  norm(asarray({1.0F, 5.0F}, {2, 1}));
  EXPECT_FLOAT_EQ(norm.running_mean.item<float>(), 0.3F);
  EXPECT_FLOAT_EQ(norm.running_var.item<float>(), 1.7F);
  EXPECT_EQ(norm.num_batches_tracked.item<int>(), 1);
}

}  // namespace
}  // namespace pellucid
