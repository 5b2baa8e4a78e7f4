#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/models/sampler.h"
#include "pellucid/models/tokenizer.h"
#include "pellucid/nn/module.h"

namespace pellucid::models {

class Runner;

struct LoadOptions {
  std::string device;
  std::optional<DType> dtype;  ///< By default, the one that the weights are stored in.
  bool mmap = true;            ///< As for pellucid::load.
  std::string revision = "main";
};

struct Config {
  std::string architecture;  ///< The `model_type` of config.json.
  std::int64_t vocabulary_size = 0;
  std::int64_t context_length = 0;
  std::int64_t layers = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t head_size = 0;
  std::optional<std::int64_t> begin_token;
  std::vector<std::int64_t> end_tokens;
};

/// The keys and values of the tokens that a model has seen. A copy is independent. One thread may use it at a time.
class Cache {
 public:
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] std::int64_t max_length() const { return layers_.front().shape(3).value(); }
  [[nodiscard]] std::int64_t batch() const { return layers_.front().shape(1).value(); }

  /// Forgets all but the first `length` tokens.
  void truncate(std::int64_t length);

 private:
  friend class Runner;
  explicit Cache(Tensors layers) : layers_(std::move(layers)) {}

  Tensors layers_;  ///< Each is [2, batch, key-value heads, max_length, head size].
  std::int64_t length_ = 0;
};

struct CallOptions {
  /// The ids follow the tokens that it holds, and are added to it.
  Cache* cache = nullptr;
  /// [batch, cached and new tokens], with 0 or false for padding that no token attends to.
  Tensor mask;
  /// [batch, tokens] or [tokens]. By default each token's place in the sequence, padding included.
  Tensor positions;
  /// How many of the cache's tokens the ids follow, if not all. A jitted function must give it, and leaves the
  /// cache's length as it is, since a replay runs no host code.
  std::optional<Size> start;
};

struct GenerateOptions {
  std::int64_t max_tokens = 128;
  /// As in Sampling.
  std::optional<double> temperature;
  std::int64_t top_k = 0;
  double top_p = 1;
  std::optional<std::uint64_t> seed;
  bool stop_at_end_token = true;
};

enum class StopReason : std::uint8_t { EndToken, MaxTokens, ContextLength };

/// Such as "end_token".
std::string_view name_of(StopReason reason);

/// Computes the tokens that follow a prompt, one for each call. It keeps the model's weights alive.
class TokenStream {
 public:
  /// The next id, the end-of-sequence token included, and then nothing.
  std::optional<std::int64_t> next();

  /// Nothing while more tokens are to come.
  [[nodiscard]] std::optional<StopReason> stop_reason() const;
  [[nodiscard]] std::int64_t prompt_tokens() const { return std::ssize(prompt_); }
  [[nodiscard]] std::int64_t generated_tokens() const { return generated_; }

 private:
  friend class Model;
  TokenStream(std::shared_ptr<const Runner> runner, std::span<const std::int64_t> prompt,
              const GenerateOptions& options);
  Tensor read_prompt();
  [[nodiscard]] bool allows(std::int64_t number) const;
  Tensor follow(const Tensor& token, std::int64_t number);

  std::shared_ptr<const Runner> runner_;
  std::vector<std::int64_t> prompt_;
  GenerateOptions options_;
  Sampler sampler_;
  std::optional<Cache> cache_;
  Tensor last_;
  Tensor ahead_;  ///< The token after that, if a GPU is computing it already.
  std::int64_t generated_ = 0;
  bool ended_ = false;
};

/// The text of a TokenStream, without special tokens.
class TextStream {
 public:
  /// The next piece, which is one or more whole UTF-8 characters, and then nothing.
  std::optional<std::string> next();

  [[nodiscard]] const TokenStream& tokens() const { return tokens_; }

 private:
  friend class Model;
  TextStream(TokenStream tokens, TextDecoder decoder) : tokens_(std::move(tokens)), decoder_(std::move(decoder)) {}

  TokenStream tokens_;
  TextDecoder decoder_;
};

/// A causal language model, with the parameter names of transformers. Any number of threads may call it at once.
/// For each batch size, one set of kernels serves single tokens and another every other length.
class Model : public nn::Module {
 public:
  Model(const std::string& name_or_folder, const LoadOptions& options);

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] std::string device() const;
  [[nodiscard]] DType dtype() const;
  /// Read on first use, so a model works on ids without one. Throws FileError if there is none.
  [[nodiscard]] Tokenizer tokenizer() const;

  /// The logits [batch, tokens, vocabulary] of integer ids [batch, tokens]. The batch axis may be left out.
  Tensor operator()(const Tensor& ids, const CallOptions& options = {}) const;
  /// The sampler's choice of an id to follow, as [batch, 1]. Computes the logits of the last position alone.
  Tensor next_token(const Tensor& ids, Sampler& sampler, const CallOptions& options = {}) const;

  [[nodiscard]] Cache new_cache(std::int64_t batch, std::int64_t max_length) const;

  /// What follows the prompt. Throws ValueError at once if the prompt is longer than the context.
  [[nodiscard]] std::string generate(std::string_view prompt, const GenerateOptions& options = {}) const;
  [[nodiscard]] std::vector<std::int64_t> generate(std::span<const std::int64_t> prompt,
                                                   const GenerateOptions& options = {}) const;
  [[nodiscard]] TextStream stream(std::string_view prompt, const GenerateOptions& options = {}) const;
  [[nodiscard]] TokenStream stream(std::span<const std::int64_t> prompt, const GenerateOptions& options = {}) const;

  /// Writes the weights, the configuration and the tokenizer as transformers reads them, each file atomically.
  void save(const std::string& folder) const;

 private:
  struct Source;

  std::shared_ptr<Source> source_;
  std::shared_ptr<Runner> runner_;
};

/// Takes a folder, or the name of a model on the Hugging Face hub.
inline Model load(const std::string& name_or_folder, const LoadOptions& options = {}) {
  return {name_or_folder, options};
}

}  // namespace pellucid::models
