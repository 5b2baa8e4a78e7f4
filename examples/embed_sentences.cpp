// Turns sentences into embeddings with an ONNX encoder such as all-MiniLM-L6-v2, from several threads.
//
//     embed_sentences model.onnx tokenizer.json < sentences.txt
//
// Prints a line of numbers for each line of text.
#include <pellucid/pellucid.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <iostream>
#include <string>
#include <vector>

namespace pel = pellucid;

namespace {

constexpr int kThreads = 4;
constexpr std::size_t kMostTokens = 256;

/// The mean of the tokens' hidden states, scaled to length 1.
pel::Tensor pooled(const pel::onnx::Model& model, const pel::Tensor& ids) {
  const pel::onnx::NamedTensors inputs{
      {"input_ids", ids}, {"attention_mask", pel::ones_like(ids)}, {"token_type_ids", pel::zeros_like(ids)}};
  const pel::Tensor mean = pel::mean(model(inputs).at("last_hidden_state"), {.axis = 1});
  return mean * pel::rsqrt(pel::sum(pel::square(mean)));
}

std::vector<std::vector<float>> embed(const std::vector<std::string>& sentences, const pel::onnx::Model& model,
                                      const pel::Tokenizer& tokenizer) {
  // One set of kernels serves every length and every thread.
  const auto encode =
      pel::jit([&](const pel::Tensor& ids) { return pooled(model, ids); },
               {.dynamic = {{.argument = 0, .axis = 1, .dim = {.name = "length", .max = kMostTokens}}}});
  std::vector<std::vector<float>> embeddings(sentences.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < sentences.size(); i = next++) {
      std::vector<std::int64_t> tokens = tokenizer.encode(sentences[i]);
      if (tokens.size() > kMostTokens) tokens.erase(tokens.begin() + kMostTokens - 1, tokens.end() - 1);
      const pel::Tensor ids = pel::asarray<std::int64_t>(tokens, {1, tokens.size()}, {.device = model.device()});
      embeddings[i] = encode(ids).to_vector<float>();
    }
  };
  std::vector<std::future<void>> workers(kThreads);
  std::ranges::generate(workers, [&] { return std::async(std::launch::async, work); });
  for (std::future<void>& worker : workers) worker.get();
  return embeddings;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: embed_sentences MODEL.onnx TOKENIZER < SENTENCES\n";
    return 2;
  }
  const pel::onnx::Model model = pel::onnx::load(argv[1]);
  const pel::Tokenizer tokenizer = pel::Tokenizer::load(argv[2]);
  std::vector<std::string> sentences;
  for (std::string line; std::getline(std::cin, line);) sentences.push_back(line);
  for (const std::vector<float>& embedding : embed(sentences, model, tokenizer)) {
    for (const float& x : embedding) std::cout << x << (&x == &embedding.back() ? '\n' : ' ');
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
