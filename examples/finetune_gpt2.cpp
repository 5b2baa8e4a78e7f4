// Fine-tunes GPT-2 on a text file, and writes a folder that Pellucid and transformers load.

#include <pellucid/pellucid.h>

#include <cstdio>
#include <fstream>
#include <random>
#include <sstream>

namespace {

namespace pel = pellucid;
using pel::Tensor;

constexpr std::int64_t kBatch = 4;
constexpr std::int64_t kLength = 64;

void finetune(const std::string& path, const std::string& output, const std::string& name, int steps, double rate) {
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) throw pel::FileError("cannot read any text from " + path);
  pel::models::Model model(name, {.dtype = pel::DType::Float32});
  const std::vector<std::int64_t> tokens = model.tokenizer().encode(text.str());
  if (std::ssize(tokens) <= kLength)
    throw pel::ValueError("the text needs more than " + std::to_string(kLength) + " tokens");

  pel::optim::AdamW optimizer(model);
  const pel::optim::Schedule schedule = pel::optim::cosine_decay(rate, steps);
  const auto step = pel::jit([&](const Tensor& ids) {
    const Tensor inputs = ids[{pel::Slice{}, pel::Slice{0, kLength}}];
    const Tensor targets = ids[{pel::Slice{}, pel::Slice{1, kLength + 1}}];
    const auto found = pel::nn::value_and_grad(model, [&] { return pel::nn::cross_entropy(model(inputs), targets); });
    optimizer.step(pel::optim::clip_grad_norm(found.gradients, 1.0).gradients);
    return found.loss;
  });

  std::mt19937 random(0);
  std::uniform_int_distribution<std::int64_t> starts(0, std::ssize(tokens) - kLength - 1);
  for (int i = 0; i < steps; ++i) {
    std::vector<std::int64_t> ids;
    for (std::int64_t row = 0; row < kBatch; ++row) {
      const auto first = tokens.begin() + starts(random);
      ids.insert(ids.end(), first, first + kLength + 1);
    }
    optimizer.lr = schedule(i);
    std::printf("step %d: loss %.3f\n", i + 1, step(pel::asarray(ids, {kBatch, kLength + 1})).item<double>());
  }
  model.save(output);
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3 || count > 6) {
    std::fputs("usage: finetune_gpt2 TEXT FOLDER [MODEL [STEPS [RATE]]]\n", stderr);
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    finetune(arguments[1], arguments[2], count > 3 ? arguments[3] : "openai-community/gpt2",
             count > 4 ? std::stoi(arguments[4]) : 100, count > 5 ? std::stod(arguments[5]) : 1e-4);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "finetune_gpt2: %s\n", error.what());
    return 1;
  }
}
