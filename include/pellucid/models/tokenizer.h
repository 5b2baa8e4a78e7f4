#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pellucid {

struct EncodeOptions {
  /// Whether to add the tokens that the tokenizer puts around every text, such as Llama 3's <|begin_of_text|>.
  bool add_special_tokens = true;
};

struct DecodeOptions {
  bool skip_special_tokens = false;
};

/// Byte-level BPE or WordPiece, read from a `tokenizer.json`. Copies are cheap, and any number of threads may use one.
class Tokenizer {
 public:
  /// Takes a `tokenizer.json`, a folder that holds one, or the name of a model on the Hugging Face hub.
  static Tokenizer load(const std::string& name_or_path);

  /// Throws ValueError if `text` is not UTF-8. An added token that is spelled out in it becomes that token.
  std::vector<std::int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const;

  /// Bytes that are not UTF-8 become U+FFFD. Ids past the vocabulary, with which models pad theirs, give nothing.
  std::string decode(std::span<const std::int64_t> ids, const DecodeOptions& options = {}) const;

  /// One more than the largest id.
  std::int64_t size() const;

  /// The id of a token as `tokenizer.json` spells it, such as "<|endoftext|>".
  std::optional<std::int64_t> id_of(std::string_view token) const;

 private:
  friend class TextDecoder;
  struct Parts;

  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

/// Decodes one token at a time. The pieces are whole UTF-8 characters, and add up to what `decode` gives.
class TextDecoder {
 public:
  explicit TextDecoder(Tokenizer tokenizer, const DecodeOptions& options = {})
      : tokenizer_(std::move(tokenizer)), options_(options) {}

  /// The characters that this token completes.
  std::string push(std::int64_t id);

  /// U+FFFD if the tokens ended inside a character, otherwise nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  DecodeOptions options_;
  std::string unfinished_;
  bool started_ = false;
};

}  // namespace pellucid
