#include <algorithm>

#include "base/fail.h"
#include "models/runner.h"
#include "pellucid/device/streams.h"
#include "pellucid/models/model.h"
#include "pellucid/tensor/creation.h"
#include "pellucid/tensor/graph.h"

namespace pellucid::models {
namespace {

/// A longer prompt is read in pieces, which bounds the memory that its activations take.
constexpr std::size_t kPromptPiece = 1024;

std::vector<std::int64_t> checked_prompt(std::span<const std::int64_t> prompt, const Config& config) {
  if (prompt.empty()) {
    if (!config.begin_token) fail<ValueError>("the prompt is empty, and the model has no token to begin a text with");
    return {*config.begin_token};
  }
  if (std::ssize(prompt) > config.context_length) {
    fail<ValueError>("the prompt has {} tokens, past the model's context length of {}. Shorten it.", prompt.size(),
                     config.context_length);
  }
  for (const std::int64_t id : prompt) {
    if (id < 0 || id >= config.vocabulary_size) {
      fail<IndexError>("the prompt holds the id {}, outside the model's vocabulary of {}", id, config.vocabulary_size);
    }
  }
  return {prompt.begin(), prompt.end()};
}

}  // namespace

std::string_view name_of(StopReason reason) {
  switch (reason) {
    case StopReason::EndToken: return "end_token";
    case StopReason::MaxTokens: return "max_tokens";
    case StopReason::ContextLength: break;
  }
  return "context_length";
}

TokenStream::TokenStream(std::shared_ptr<const Runner> runner, std::span<const std::int64_t> prompt,
                         const GenerateOptions& options)
    : runner_(std::move(runner)),
      prompt_(checked_prompt(prompt, runner_->config())),
      options_(options),
      sampler_(
          {.temperature = options.temperature, .top_k = options.top_k, .top_p = options.top_p, .seed = options.seed},
          runner_->device()) {
  if (options.max_tokens < 0) fail<ValueError>("max_tokens must be at least 0, not {}", options.max_tokens);
}

std::optional<StopReason> TokenStream::stop_reason() const {
  if (ended_) return StopReason::EndToken;
  if (generated_ == options_.max_tokens) return StopReason::MaxTokens;
  if (prompt_tokens() + generated_ > runner_->config().context_length) return StopReason::ContextLength;
  return std::nullopt;
}

Tensor TokenStream::read_prompt() {
  // The last token is never fed back, so it needs no place.
  const std::int64_t room = runner_->config().context_length - prompt_tokens();
  cache_ = runner_->new_cache(1, prompt_tokens() + std::min(options_.max_tokens - 1, room));
  Tensor token;
  for (std::span<const std::int64_t> rest = prompt_; !rest.empty();) {
    const std::span<const std::int64_t> piece = rest.first(std::min(rest.size(), kPromptPiece));
    token =
        runner_->run(asarray(piece, {1, piece.size()}, {.device = runner_->device()}), &sampler_, {.cache = &*cache_});
    rest = rest.subspan(piece.size());
  }
  return token;
}

/// Whether the limits leave room for that token, counting from 0.
bool TokenStream::allows(std::int64_t number) const {
  return number < options_.max_tokens && prompt_tokens() + number <= runner_->config().context_length;
}

/// Saying where the token goes makes it safe to try again after an error.
Tensor TokenStream::follow(const Tensor& token, std::int64_t number) {
  return runner_->run(token, &sampler_, {.cache = &*cache_, .start = prompt_tokens() + number - 1});
}

std::optional<std::int64_t> TokenStream::next() {
  if (stop_reason()) return std::nullopt;
  Tensor token = std::exchange(ahead_, {});
  if (!token.defined()) token = generated_ == 0 ? read_prompt() : follow(last_, generated_);
  std::int64_t id = 0;
  if (allows(generated_ + 1) && reads_in_background(pellucid::device(runner_->device()))) {
    const auto read = start_reading(share_buffer(token));
    Tensor ahead = follow(token, generated_ + 1);
    read(&id);
    ahead_ = std::move(ahead);
  } else {
    id = token.item<std::int64_t>();
  }
  last_ = std::move(token);
  ++generated_;
  const std::vector<std::int64_t>& ends = runner_->config().end_tokens;
  ended_ = options_.stop_at_end_token && std::find(ends.begin(), ends.end(), id) != ends.end();
  return id;
}

std::optional<std::string> TextStream::next() {
  std::string text;
  while (text.empty() && !tokens_.stop_reason()) {
    const std::int64_t id = *tokens_.next();
    if (tokens_.stop_reason() != StopReason::EndToken) text = decoder_.push(id);
  }
  // The bytes of a character that the last token left unfinished are dropped.
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

TokenStream Model::stream(std::span<const std::int64_t> prompt, const GenerateOptions& options) const {
  return {runner_, prompt, options};
}

TextStream Model::stream(std::string_view prompt, const GenerateOptions& options) const {
  const Tokenizer codec = tokenizer();
  return {stream(codec.encode(prompt), options), TextDecoder(codec, {.skip_special_tokens = true})};
}

std::vector<std::int64_t> Model::generate(std::span<const std::int64_t> prompt, const GenerateOptions& options) const {
  std::vector<std::int64_t> ids;
  TokenStream tokens = stream(prompt, options);
  while (const std::optional<std::int64_t> id = tokens.next()) ids.push_back(*id);
  return ids;
}

std::string Model::generate(std::string_view prompt, const GenerateOptions& options) const {
  std::string text;
  TextStream pieces = stream(prompt, options);
  while (const std::optional<std::string> piece = pieces.next()) text += *piece;
  return text;
}

}  // namespace pellucid::models
