// Trains a convolutional net on Fashion-MNIST. Debian's package dataset-fashion-mnist has the data.
//
//     fashion_mnist [FOLDER [EPOCHS [BATCH]]]
//
// Under mpirun each process takes BATCH images a step, and the gradients are averaged.

#include <pellucid/pellucid.h>
#include <zlib.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>

namespace {

namespace pel = pellucid;
namespace distributed = pellucid::distributed;
namespace nn = pellucid::nn;
using pel::Tensor;

constexpr std::int64_t kBatch = 100;

struct Net : nn::Module {
  nn::Conv2d first{1, 16, 3, {.padding = 1}};
  nn::Conv2d second{16, 32, 3, {.padding = 1}};
  nn::Linear hidden{32 * 7 * 7, 128};
  nn::Linear head{128, 10};

  Net() {
    register_module("convolutions.0", first);
    register_module("convolutions.1", second);
    register_module("hidden", hidden);
    register_module("head", head);
  }

  Tensor operator()(const Tensor& pixels) const {
    Tensor x = pixels / 64 - 1;
    for (const nn::Conv2d* convolution : {&first, &second}) x = nn::relu(nn::max_pool2d((*convolution)(x), 2));
    return head(nn::relu(hidden(pel::reshape(x, {x.shape(0), -1}))));
  }
};

/// What follows the header of a compressed IDX file.
Tensor read(const std::string& path, std::size_t header) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  std::vector<std::uint8_t> bytes;
  for (int byte = 0; file && (byte = gzgetc(file.get())) >= 0;) bytes.push_back(static_cast<std::uint8_t>(byte));
  if (bytes.size() <= header) throw pel::FileError("cannot read " + path);
  bytes.erase(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(header));
  return pel::asarray(bytes, {std::ssize(bytes)}, {.device = distributed::local_device()});
}

struct Part {
  Tensor images;
  Tensor labels;

  explicit Part(const std::string& prefix)
      : images(pel::reshape(read(prefix + "-images-idx3-ubyte.gz", 16), {-1, 1, 28, 28})),
        labels(read(prefix + "-labels-idx1-ubyte.gz", 8)) {}
};

void train(const std::string& folder, int epochs, std::int64_t batch) {
  const Part data(folder + "/train");
  const Part test(folder + "/t10k");
  const int rank = distributed::rank();
  const int processes = distributed::world_size();
  const std::string device = distributed::local_device();
  if (batch < 1) throw pel::ValueError("a batch needs at least one image");
  const std::int64_t steps = data.labels.size().value() / (batch * processes);

  pel::random::seed(0);
  Net model;
  model.to(device);
  pel::optim::AdamW optimizer(model);
  const pel::optim::Schedule schedule = pel::optim::cosine_decay(3e-3, epochs * steps);
  const auto step = pel::jit([&](const Tensor& x, const Tensor& y) {
    const auto found = nn::value_and_grad(model, [&] { return nn::cross_entropy(model(x), y); });
    optimizer.step(distributed::average_gradients(model, found.gradients));
    return distributed::all_reduce(found.loss, distributed::Combine::Mean);
  });
  const auto count_right = pel::jit([&](const Tensor& rows) {
    return pel::sum(pel::equal(pel::argmax(model(test.images[rows]), {.axis = -1}), test.labels[rows]));
  });

  std::vector<std::int64_t> order(steps * processes * batch);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(0);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    std::shuffle(order.begin(), order.end(), random);
    for (std::int64_t i = 0; i < steps; ++i) {
      const auto own = std::span(order).subspan((i * processes + rank) * batch, batch);
      const Tensor rows = pel::asarray<std::int64_t>(own, {batch}, {.device = device});
      optimizer.lr = schedule(epoch * steps + i);
      const Tensor loss = step(data.images[rows], data.labels[rows]);
      if (i % 100 == 0 && rank == 0)
        std::printf("epoch %d, step %d: loss %.5f\n", epoch + 1, static_cast<int>(i), loss.item<double>());
    }
    if (rank != 0) continue;
    double right = 0;
    double seen = 0;
    for (std::int64_t first = 0; first + kBatch <= test.labels.size().value(); first += kBatch, seen += kBatch)
      right += count_right(pel::arange(kBatch) + first).item<double>();
    std::printf("epoch %d: test accuracy %.2f%%\n", epoch + 1, 100 * right / seen);
  }
}

}  // namespace

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    train(count > 1 ? arguments[1] : "/usr/share/datasets/fashion-mnist", count > 2 ? std::stoi(arguments[2]) : 3,
          count > 3 ? std::stoi(arguments[3]) : kBatch);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
    return 1;
  }
}
