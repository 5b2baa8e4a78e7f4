// The source of targets that have no device here, compiled, run, and held against the oracle.

#include <gtest/gtest.h>

#include <cmath>

#include "base/posix.h"
#include "emulated/backend.h"
#include "formats/file.h"
#include "pellucid/pellucid.h"
#include "pellucid/runtime/profile.h"

namespace pellucid::testing {
namespace {

using enum DType;

class Emulated : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      std::ignore = device(on_).renderer();
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Seeded values from -scale to scale.
  Tensor draw(const Shape& shape, DType dtype = Float32, float scale = 1) {
    std::vector<float> values(zeros(shape, {.device = "interp"}).size().value());
    for (float& value : values) {
      state_ = state_ * 6364136223846793005U + 1442695040888963407U;
      value = scale * (static_cast<float>(state_ >> 40) / (1 << 23) - 1);
    }
    return astype(asarray(values, shape, {.device = "interp"}), dtype).to(on_);
  }

  /// Computes the tensors together, and returns the source of their kernels.
  static std::string check(const Tensors& tensors) {
    const VerifyReport report = verify([&] {
      const Profiling profiling;
      eval(tensors);
    });
    EXPECT_TRUE(report.ok()) << to_text(report);
    EXPECT_FALSE(report.kernels.empty());
    for (const KernelCheck& kernel : report.kernels)
      EXPECT_EQ(kernel.status, KernelCheck::Status::Right) << kernel.kernel;
    std::string source;
    for (const ProfiledCall& call : last_profile().calls) {
      for (const CompiledKernel& kernel : call.executable->compiled()->kernels) source += kernel.source;
    }
    return source;
  }

  [[nodiscard]] static bool on_metal() { return GetParam() == "metal"; }

  std::string on_ = emulated(GetParam());
  std::uint64_t state_ = 1;
};

INSTANTIATE_TEST_SUITE_P(, Emulated, ::testing::Values("metal", "arm-neon"),
                         [](const auto& info) { return info.param == "metal" ? "Metal" : "Neon"; });

TEST_P(Emulated, ProductsInEveryLayoutAndType) {
  Tensors products{matmul(draw({37, 45}), draw({45, 70})), matmul(draw({2, 40, 24}).mT(), draw({2, 33, 40}).mT()),
                   nn::relu(nn::linear(draw({70, 72}, Float16), draw({40, 72}, Float16), draw({40}, Float16))),
                   matmul(draw({21, 35}, BFloat16).T(), draw({21, 19}, BFloat16))};
  const std::string source = check(products);
  EXPECT_NE(source.find(on_metal() ? "simdgroup_multiply_accumulate" : "fma_f32x4"), std::string::npos);
}

TEST_P(Emulated, NarrowAccumulatorsSumSmallIntegersExactly) {
  const auto scope = numerics({.fp16_accumulate = Accumulate::Narrow, .bf16_accumulate = Accumulate::Narrow});
  for (const DType dtype : {Float16, BFloat16}) {
    const Tensor a = astype(draw({16, 24}, Int8, 3), dtype);
    const Tensor b = astype(draw({24, 16}, Int8, 3), dtype);
    EXPECT_EQ(matmul(a, b).to_vector<float>(), matmul(a.to("interp"), b.to("interp")).to_vector<float>());
  }
}

TEST_P(Emulated, EachFamilyAgreesWithTheOracle) {
  const Tensor x = draw({5, 300}, Float32, 4);
  const Tensor keys = draw({1, 2, 37, 16});
  check({nn::softmax(x), nn::rms_norm(draw({3, 264}, BFloat16)), sum(x, {.axis = 0}), argmax(x, {.axis = 1}),
         draw({33, 40}, Float16).T(), cumulative_sum(draw({2, 70}, Int64, 1e12F), {.axis = 1}),
         argsort(draw({2, 50}, Int32, 9)), take(x, draw({7}, Int32, 4)),
         nn::attention(draw({1, 2, 21, 16}), keys, keys, {.causal = true})});
}

TEST_P(Emulated, ArithmeticKeepsItsMeaning) {
  const Tensor x = draw({19}, Float32, 3);
  const Tensor i = draw({19}, Int64, 1e15F);
  const Tensor j = draw({19}, Int8, 5);
  const Tensor nan = asarray({2.0F, NAN, -1.0F}, {3}, {.device = on_});
  check({exp(x) + tanh(x) + erf(x) + sin(x) * cos(x), log(x * x + 1) + sqrt(abs(x)) + pow(abs(x), x),
         floor(x) + remainder(x, 0.75), floor_divide(i, astype(j, Int64)) + remainder(i, 7),
         where(x < 0, j * j, astype(x * 100, Int8)), any(j == 3), astype(i, BFloat16), max(nan)});
}

TEST_P(Emulated, FortyTensorsMeetInOneResult) {
  Tensors parts;
  std::vector<float> expected;
  Tensor total = 0;
  for (int i = 0; i < 40; ++i) {
    expected.push_back(static_cast<float>(i));
    parts.push_back(asarray({expected.back()}, {1}, {.device = on_}));
    total = total + parts.back();
  }
  EXPECT_EQ(concat(parts).to_vector<float>(), expected);
  EXPECT_EQ(total.item<float>(), 780);
}

TEST_P(Emulated, ADeepProductAndTheKernelsOfTraining) {
  const auto loss = [](const Tensors& x) {
    const Tensor mixed = nn::attention(x[0], x[1], x[1], {.causal = true});
    return Tensors{sum(nn::gelu(nn::layer_norm(mixed)) * x[0])};
  };
  // Only 16-bit attention runs on a matrix unit.
  const DType dtype = on_metal() ? BFloat16 : Float32;
  const Tensors inputs{draw({1, 2, 19, 8}, dtype), draw({1, 2, 19, 8}, dtype)};
  const Tensor a = draw({12, 2048}, Float16);
  const Tensor b = draw({2048, 10}, Float16);
  const VerifyReport report = verify([&] {
    differentiate(loss, inputs);
    eval(matmul(a, b));
  });
  EXPECT_TRUE(report.ok()) << to_text(report);
  EXPECT_GE(report.kernels.size(), 4);
}

TEST_P(Emulated, ACustomKernelUsesAtomicsSubgroupsAndMatrices) {
  using custom::Combine;
  const auto body = [](const custom::Builder& k) {
    const custom::Array words = k.shared({3}, Int32);
    k.when(k.thread() < 3, [&] { words.store({k.thread()}, 0); });
    k.barrier();
    const custom::Value total = k.subgroup_scan(Combine::Add, k.thread());
    k.when(k.lane() == k.subgroup_size() - 1, [&] { words.atomic(Combine::Add, {0}, total); });
    words.atomic(Combine::Max, {1}, k.thread());
    k.when(words.compare_exchange({2}, 0, 7) == 0, [&] { k.output(0).atomic(Combine::Add, {3}, 0.5); });
    k.barrier();
    k.when(k.thread() < 3, [&] { k.output(0).atomic(Combine::Add, {k.thread()}, words(k.thread()).astype(Float32)); });

    const custom::MatrixProduct product{16, 8, 16, Float16, Float32};
    const custom::Matrix a = k.matrix_a(product);
    const custom::Matrix b = k.matrix_b(product);
    const custom::Matrix sums = k.accumulator(product);
    k.when(k.subgroup() == 0, [&] {
      a.load(k.input(0), {k.block() * 16, 0});
      b.load(k.input(1), {0, 0}, true);
      sums.add_product(a, b);
      sums.store(k.output(1), {k.block() * 16, 0});
    });
  };
  const Tensor a = astype(draw({32, 16}, Int8, 9), Float16);
  const Tensor b = astype(draw({8, 16}, Int8, 9), Float16);
  const Tensors results =
      kernel("everything", body)({a, b}, {.out = {zeros({4}), zeros({32, 8})}, .blocks = {2}, .threads = {64}});
  EXPECT_EQ(results[0].to_vector<float>(), (std::vector<float>{2 * 63 * 32, 2 * 63, 2 * 7, 1}));
  EXPECT_EQ(results[1].to_vector<float>(), matmul(a.to("interp"), b.to("interp").T()).to_vector<float>());
}

class RegisterTile : public Emulated {};

INSTANTIATE_TEST_SUITE_P(Neon, RegisterTile, ::testing::Values("arm-neon"));

TEST_P(RegisterTile, RoundsOnceForEachTerm) {
  // The second term is 1 + 2^-11 + 2^-24, whose last bit only a fused multiply-add keeps.
  constexpr float kX = 1 + 0x1p-12F;
  const Tensor a = broadcast_to(asarray({-1.0F, kX}, {1, 2}, {.device = on_}), {12, 2});
  const Tensor b = broadcast_to(asarray({1.0F, kX}, {2, 1}, {.device = on_}), {2, 16});
  eval(Tensors{a, b});
  EXPECT_EQ(matmul(a, b).to_vector<float>(), std::vector<float>(12 * 16, 0x1p-11F + 0x1p-24F));
}

TEST_P(Emulated, ASmallGpt2GivesTheInterpretersLogitsAndTokens) {
  constexpr int kWidth = 32;
  std::map<std::string, Tensor> weights{{"wte.weight", draw({50, kWidth})}, {"wpe.weight", draw({32, kWidth})}};
  const auto add = [&](const std::string& name, const Shape& shape, float scale) {
    weights[name + ".weight"] = draw(shape, Float32, scale);
    weights[name + ".bias"] = draw({shape.back()}, Float32, 0.1F);
  };
  add("ln_f", {kWidth}, 1);
  for (const std::string layer : {"h.0.", "h.1."}) {
    add(layer + "ln_1", {kWidth}, 1);
    add(layer + "ln_2", {kWidth}, 1);
    add(layer + "attn.c_attn", {kWidth, 3 * kWidth}, 0.5F);
    add(layer + "attn.c_proj", {kWidth, kWidth}, 0.3F);
    add(layer + "mlp.c_fc", {kWidth, 4 * kWidth}, 0.3F);
    add(layer + "mlp.c_proj", {4 * kWidth, kWidth}, 0.3F);
  }
  const posix::TemporaryFolder folder;
  save(folder.path() + "/model.safetensors", weights);
  formats::write_file(
      folder.path() + "/config.json",
      R"({"model_type": "gpt2", "vocab_size": 50, "n_positions": 32, "n_embd": 32, "n_head": 2, "n_layer": 2})");

  const models::Model ours = models::load(folder.path(), {.device = on_});
  const models::Model oracle = models::load(folder.path(), {.device = "interp"});
  const std::vector<std::int64_t> prompt{3, 41, 7, 7, 19, 0, 49, 22, 5, 13, 30};
  const auto logits = [&](const models::Model& model) {
    return model(asarray(prompt, {1, std::ssize(prompt)}, {.device = model.device()})).to_vector<float>();
  };
  const std::vector<float> actual = logits(ours);
  const std::vector<float> expected = logits(oracle);
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 1e-4) << i;
  EXPECT_EQ(ours.generate(prompt, {.max_tokens = 3}), oracle.generate(prompt, {.max_tokens = 3}));
}

TEST(Metal, RefusesFloat64AndSaysWhatToDo) {
  const Tensor x = asarray({1.0, 2.0}, {2}, {.device = emulated("metal")});
  try {
    eval(x * x);
    ADD_FAILURE() << "it ran";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("Cast to float32"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace pellucid::testing
