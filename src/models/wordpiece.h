#pragma once

#include "models/vocabulary.h"

namespace pellucid::models {

/// BERT's vocabulary: a word is its longest known beginning, and then the longest known pieces of the rest.
class WordPiece final : public Vocabulary {
 public:
  explicit WordPiece(const formats::Json& model);

  void encode(std::string_view word, std::vector<std::int64_t>& ids) const override;
  std::string bytes_of(std::int64_t id) const override { return std::string(id < size() ? tokens_[id] : ""); }

 private:
  std::string_view prefix_;  ///< Of the pieces that continue a word.
  std::int64_t longest_word_;
  std::size_t longest_token_ = 0;
  std::int64_t unknown_;
};

/// The "decoder" of such a vocabulary, which puts spaces between words. Without one, every token counts as a word.
class PieceJoiner {
 public:
  explicit PieceJoiner(const formats::Json& decoder);

  /// What a token adds to the text.
  std::string operator()(std::string token, bool is_first) const;

 private:
  std::optional<std::string_view> prefix_;
  bool cleans_up_ = false;
};

}  // namespace pellucid::models
