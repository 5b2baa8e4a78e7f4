#include "models/wordpiece.h"

#include <algorithm>
#include <array>

#include "models/words.h"

namespace pellucid::models {
namespace {

using formats::Json;

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

/// The spaces that English does without, in the order of the tokenizers package.
constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kCleanUps{{{" .", "."},
                                                                                   {" ?", "?"},
                                                                                   {" !", "!"},
                                                                                   {" ,", ","},
                                                                                   {" ' ", "'"},
                                                                                   {" n't", "n't"},
                                                                                   {" 'm", "'m"},
                                                                                   {" do not", " don't"},
                                                                                   {" 's", "'s"},
                                                                                   {" 've", "'ve"},
                                                                                   {" 're", "'re"}}};

}  // namespace

WordPiece::WordPiece(const Json& model)
    : Vocabulary(model["vocab"]),
      prefix_(model["continuing_subword_prefix"].string_or("##")),
      longest_word_(model["max_input_chars_per_word"].integer(0, INT32_MAX)),
      unknown_(id_of(model["unk_token"].string()).value_or(-1)) {
  if (unknown_ < 0) model["unk_token"].refuse("is not in the vocabulary");
  for (const std::string_view token : tokens_) longest_token_ = std::max(longest_token_, token.size());
}

void WordPiece::encode(std::string_view word, std::vector<std::int64_t>& ids) const {
  const std::size_t before = ids.size();
  bool is_known = std::ranges::count_if(word, starts_character) <= longest_word_;
  std::string piece;
  for (std::size_t start = 0; is_known && start < word.size();) {
    const std::string_view prefix = start > 0 ? prefix_ : "";
    piece.assign(prefix).append(word.substr(start, longest_token_));
    // Tokens are UTF-8, so no piece that ends inside a character is found.
    while (piece.size() > prefix.size() && !ids_.contains(piece)) piece.pop_back();
    is_known = piece.size() > prefix.size();
    if (is_known) ids.push_back(ids_.at(piece));
    start += piece.size() - prefix.size();
  }
  if (is_known) return;
  ids.resize(before);
  ids.push_back(unknown_);
}

PieceJoiner::PieceJoiner(const Json& decoder) {
  if (decoder.is_null()) return;
  if (decoder["type"].string() != "WordPiece") refuse_step(decoder, "WordPiece decoders");
  prefix_ = decoder["prefix"].string_or("##");
  cleans_up_ = decoder["cleanup"].boolean_or(true);
}

std::string PieceJoiner::operator()(std::string token, bool is_first) const {
  if (!is_first) token = prefix_ && token.starts_with(*prefix_) ? token.substr(prefix_->size()) : " " + token;
  for (const auto& [loose, tight] : kCleanUps) {
    for (std::size_t at = 0; cleans_up_ && (at = token.find(loose, at)) != std::string::npos; at += tight.size()) {
      token.replace(at, loose.size(), tight);
    }
  }
  return token;
}

}  // namespace pellucid::models
