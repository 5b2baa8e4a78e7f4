#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "models/vocabulary.h"

namespace pellucid::models {

/// Byte pair encoding over GPT-2's alphabet, which spells each byte as a printable character.
class Bpe final : public Vocabulary {
 public:
  explicit Bpe(const formats::Json& model);

  void encode(std::string_view word, std::vector<std::int64_t>& ids) const override;
  std::string bytes_of(std::int64_t id) const override;

 private:
  struct Merge {
    int rank;
    int id;
  };

  void read_merges(const formats::Json& merges);
  const Merge* merge_of(int left, int right) const;
  std::vector<int> ids_of_bytes(std::string_view word) const;

  std::unordered_map<std::uint64_t, Merge> merges_;
  std::array<std::optional<int>, 256> byte_ids_;
  std::optional<int> unknown_;
  bool fuse_unknown_;
  bool whole_words_first_;
};

}  // namespace pellucid::models
