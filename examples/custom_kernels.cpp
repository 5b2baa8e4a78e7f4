// Two kernels, each written once for every device: a histogram and a tiled matmul.

#include <pellucid/tensor/array.h>
#include <pellucid/tensor/gradients.h>
#include <pellucid/tensor/jit.h>
#include <pellucid/tensor/kernel.h>

#include <cstdio>

namespace {

namespace pel = pellucid;
using pel::custom::Array;
using pel::custom::Builder;
using pel::custom::Combine;
using pel::custom::Value;

constexpr int kBins = 256;
constexpr int kTile = 16;

/// Each block counts its share in shared memory, and then adds its counts to the result. A thread owns a bin.
void count_bytes(const Builder& k) {
  const Array data = k.input(0);
  const Array own = k.shared({kBins}, pel::DType::Int32);
  own.store({k.thread()}, 0);
  k.barrier();
  k.loop(k.block() * kBins + k.thread(), data.shape(0), k.blocks()[0] * kBins,
         [&](const Value& i) { own.atomic(Combine::Add, {data(i)}, 1); });
  k.barrier();
  k.output().atomic(Combine::Add, {k.thread()}, own(k.thread()));
}

pel::Tensor histogram(const pel::Tensor& data) {
  const pel::Tensor zeros = pel::zeros({kBins}, {.dtype = pel::DType::Int32});
  return pel::kernel("histogram", count_bytes)({data}, {.out = {zeros}, .blocks = {8}, .threads = {kBins}})[0];
}

/// A thread owns one element of the result, and its block brings in one tile of each operand at a time.
void multiply_tiles(const Builder& k) {
  const Array a = k.input(0);
  const Array b = k.input(1);
  const Array c = k.output();
  const Value y = k.thread(0);
  const Value x = k.thread(1);
  const Value row = k.block(0) * kTile + y;
  const Value column = k.block(1) * kTile + x;
  const Array a_tile = k.shared({kTile, kTile}, pel::DType::Float32);
  const Array b_tile = k.shared({kTile, kTile}, pel::DType::Float32);
  const auto total = k.variable(0.0);
  k.loop(0, a.shape(1), kTile, [&](const Value& start) {
    a_tile.store({y, x}, a.load({row, start + x}, 0));
    b_tile.store({y, x}, b.load({start + y, column}, 0));
    k.barrier();
    k.loop(kTile, [&](const Value& i) { total.set(fma(a_tile(y, i), b_tile(i, x), total.get())); });
    k.barrier();
  });
  k.when((row < c.shape(0)) & (column < c.shape(1)), [&] { c.store({row, column}, total.get()); });
}

pel::Tensor product(const pel::Tensor& a, const pel::Tensor& b) {
  const pel::Size m = a.shape(0);
  const pel::Size n = b.shape(1);
  return pel::kernel("matmul", multiply_tiles)({a, b}, {.out = {pel::zeros({m, n})},
                                                        .blocks = {(m + kTile - 1) / kTile, (n + kTile - 1) / kTile},
                                                        .threads = {kTile, kTile}})[0];
}

/// The same product with a gradient, which is two more of them.
pel::Tensor matmul(const pel::Tensor& a, const pel::Tensor& b) {
  const auto rule = [](const pel::Tensors& x, const pel::Tensor& /*output*/, const pel::Tensor& seed) {
    return pel::Tensors{product(seed, x[1].T()), product(x[0].T(), seed)};
  };
  return pel::custom_gradient([](const pel::Tensors& x) { return product(x[0], x[1]); }, rule)({a, b});
}

}  // namespace

int main() {
  std::vector<std::uint8_t> bytes(100000);
  std::vector<int> counts(kBins);
  for (std::size_t i = 0; i < bytes.size(); ++i) ++counts[bytes[i] = static_cast<std::uint8_t>(i * i / 7)];
  const bool counted = histogram(pel::asarray(bytes, {std::ssize(bytes)})).to_vector<int>() == counts;
  std::printf("the histogram is %s\n", counted ? "right" : "wrong");

  const pel::Tensor a = pel::random::normal({70, 50});
  const pel::Tensor b = pel::random::normal({50, 90});
  const auto error = pel::max(pel::abs(product(a, b) - pel::matmul(a, b))).item<double>();
  std::printf("the product's largest error is %.1e\n", error);

  const auto gap = pel::jit([&](const pel::Tensor& x) {
    const auto ours = pel::grad([&](const pel::Tensor& y) { return pel::sum(pel::tanh(::matmul(y, b))); });
    const auto built_in = pel::grad([&](const pel::Tensor& y) { return pel::sum(pel::tanh(pel::matmul(y, b))); });
    return pel::max(pel::abs(ours(x) - built_in(x)));
  });
  const auto gradient_error = gap(a).item<double>();
  std::printf("its gradient's largest error is %.1e\n", gradient_error);
  return counted && error < 1e-4 && gradient_error < 1e-3 ? 0 : 1;
}
