#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "formats/json.h"

namespace pellucid::models {

inline constexpr std::int64_t kMaxTokenId = (1 << 22) - 1;

/// The "model" of a tokenizer.json: its tokens, and a way to cut a word into them. The document must outlive it.
class Vocabulary {
 public:
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;
  virtual ~Vocabulary() = default;

  /// Appends the tokens of one word.
  virtual void encode(std::string_view word, std::vector<std::int64_t>& ids) const = 0;

  /// The bytes that a token stands for: none if no token has this id.
  virtual std::string bytes_of(std::int64_t id) const = 0;

  std::optional<std::int64_t> id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional<std::int64_t>(found->second);
  }
  std::int64_t size() const { return std::ssize(tokens_); }

 protected:
  explicit Vocabulary(const formats::Json& vocab) {
    const std::vector<formats::Json> entries = vocab.members();
    if (entries.empty()) vocab.refuse("holds no tokens");
    ids_.reserve(entries.size());
    for (const formats::Json& entry : entries) {
      const auto id = static_cast<int>(entry.integer(0, kMaxTokenId));
      if (id >= size()) tokens_.resize(id + 1);
      tokens_[id] = entry.key();
      ids_[entry.key()] = id;
    }
  }

  std::vector<std::string_view> tokens_;
  std::unordered_map<std::string_view, int> ids_;
};

}  // namespace pellucid::models
