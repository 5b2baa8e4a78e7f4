#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "formats/json.h"

namespace pellucid::models {

inline constexpr std::int64_t kMaxTokenId = (1 << 22) - 1;

/// Byte pair encoding over GPT-2's alphabet, which spells each byte as a printable character.
class Bpe {
 public:
  /// Reads the "model" of a tokenizer.json, whose document must outlive this.
  explicit Bpe(const formats::Json& model);

  /// Appends the tokens of one word.
  void encode(std::string_view word, std::vector<std::int64_t>& ids) const;

  /// The bytes that a token stands for: none if no token has this id.
  std::string bytes_of(std::int64_t id) const;

  std::optional<std::int64_t> id_of(std::string_view token) const;
  std::int64_t size() const { return std::ssize(tokens_); }

 private:
  struct Merge {
    int rank;
    int id;
  };

  void read_merges(const formats::Json& merges);
  const Merge* merge_of(int left, int right) const;
  std::vector<int> ids_of_bytes(std::string_view word) const;

  std::vector<std::string_view> tokens_;
  std::unordered_map<std::string_view, int> ids_;
  std::unordered_map<std::uint64_t, Merge> merges_;
  std::array<std::optional<int>, 256> byte_ids_;
  std::optional<int> unknown_;
  bool fuse_unknown_;
  bool whole_words_first_;
};

}  // namespace pellucid::models
