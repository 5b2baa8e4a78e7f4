#include "models/bpe.h"

#include <functional>
#include <queue>

#include "base/fail.h"
#include "formats/file.h"
#include "formats/utf8.h"

namespace pellucid::models {
namespace {

using formats::Json;

/// Printable Latin-1 bytes stand for themselves, and the other 68 for the code points from 256 on.
struct Alphabet {
  constexpr Alphabet() {
    bytes.fill(-1);
    int spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letters[byte] = printable ? byte : spare++;
      bytes[letters[byte]] = byte;
    }
  }

  std::array<int, 256> letters{};
  std::array<int, 256 + 68> bytes{};
};

constexpr Alphabet kAlphabet;

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) {
    const int letter = kAlphabet.letters[byte];
    if (letter >= 0x80) spelling += static_cast<char>(0xC0 | letter >> 6);
    spelling += static_cast<char>(letter >= 0x80 ? 0x80 | (letter & 0x3F) : letter);
  }
  return spelling;
}

std::uint64_t pair_key(int left, int right) { return static_cast<std::uint64_t>(left) * (kMaxTokenId + 1) + right; }

/// A merge is written as "left right" or as ["left", "right"].
std::pair<std::string_view, std::string_view> halves_of(const Json& merge) {
  if (merge.type() == Json::Type::String) {
    const std::string_view text = merge.string();
    const std::size_t space = text.find(' ');
    if (space != std::string_view::npos) return {text.substr(0, space), text.substr(space + 1)};
  } else if (const std::vector<Json> halves = merge.elements(); halves.size() == 2) {
    return {halves[0].string(), halves[1].string()};
  }
  merge.refuse("must be a pair of tokens");
}

Json checked_vocab(const Json& model) {
  // Old files leave the type out.
  if (const Json type = model["type"]; type.string_or(model["merges"].is_null() ? "" : "BPE") != "BPE") {
    type.refuse(
        fmt::format("is {}, and only byte-level BPE and WordPiece are supported", formats::quoted(type.string())));
  }
  for (const std::string_view affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].string_or("").empty()) model[affix].refuse("is set, and only byte-level BPE is supported");
  }
  if (model["byte_fallback"].boolean_or(false)) {
    model["byte_fallback"].refuse("marks a SentencePiece tokenizer, and only byte-level BPE is supported");
  }
  if (model["dropout"].number_or(0) != 0) model["dropout"].refuse("makes tokens random, which is not supported");
  return model["vocab"];
}

}  // namespace

Bpe::Bpe(const Json& model)
    : Vocabulary(checked_vocab(model)),
      fuse_unknown_(model["fuse_unk"].boolean_or(false)),
      whole_words_first_(model["ignore_merges"].boolean_or(false)) {
  for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = id_of(spell(std::string(1, static_cast<char>(byte))));
  if (const Json unknown = model["unk_token"]; !unknown.is_null()) unknown_ = id_of(unknown.string());
  read_merges(model["merges"]);
}

void Bpe::read_merges(const Json& merges) {
  const std::vector<Json> list = merges.elements();
  merges_.reserve(list.size());
  std::string joined;
  for (int rank = 0; rank < std::ssize(list); ++rank) {
    const auto known = [&](std::string_view token) {
      const auto found = ids_.find(token);
      if (found == ids_.end()) list[rank].refuse(fmt::format("needs the unknown token {}", formats::quoted(token)));
      return found->second;
    };
    const auto [left, right] = halves_of(list[rank]);
    const int left_id = known(left);
    const int right_id = known(right);
    merges_[pair_key(left_id, right_id)] = {rank, known(joined.assign(left).append(right))};
  }
}

const Bpe::Merge* Bpe::merge_of(int left, int right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

// A byte that the vocabulary lacks is dropped unless there is a token for the unknown, as in the tokenizers package.
std::vector<int> Bpe::ids_of_bytes(std::string_view word) const {
  std::vector<int> ids;
  bool after_unknown = false;
  for (const unsigned char byte : word) {
    const std::optional<int>& id = byte_ids_[byte];
    if (id) {
      ids.push_back(*id);
    } else if (unknown_ && !(fuse_unknown_ && after_unknown)) {
      ids.push_back(*unknown_);
    }
    after_unknown = !id;
  }
  return ids;
}

void Bpe::encode(std::string_view word, std::vector<std::int64_t>& ids) const {
  if (const auto whole = whole_words_first_ ? id_of(spell(word)) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }

  // A linked list and a queue keep a very long word from taking quadratic time.
  constexpr int kGone = -1;
  std::vector<int> symbols = ids_of_bytes(word);
  const std::ptrdiff_t count = std::ssize(symbols);
  std::vector<std::ptrdiff_t> previous(count);
  std::vector<std::ptrdiff_t> next(count);
  for (std::ptrdiff_t at = 0; at < count; ++at) {
    previous[at] = at - 1;
    next[at] = at + 1;
  }
  const auto merge_at = [&](std::ptrdiff_t at) {
    return at < 0 || symbols[at] == kGone || next[at] == count ? nullptr : merge_of(symbols[at], symbols[next[at]]);
  };

  using RankAndPlace = std::pair<int, std::ptrdiff_t>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> queue;
  const auto offer = [&](std::ptrdiff_t at) {
    if (const Merge* merge = merge_at(at)) queue.emplace(merge->rank, at);
  };
  for (std::ptrdiff_t at = 0; at < count; ++at) offer(at);

  while (!queue.empty()) {
    const auto [rank, at] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;
    symbols[at] = merge->id;
    symbols[next[at]] = kGone;
    next[at] = next[next[at]];
    if (next[at] != count) previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  for (std::ptrdiff_t at = 0; at != count; at = next[at]) ids.push_back(symbols[at]);
}

std::string Bpe::bytes_of(std::int64_t id) const {
  if (id >= size()) return {};
  std::string bytes;
  for (std::string_view rest = tokens_[id]; !rest.empty();) {
    const formats::Utf8Sequence letter = formats::first_sequence(rest);
    if (letter.code_point >= kAlphabet.bytes.size() || kAlphabet.bytes[letter.code_point] < 0) {
      return std::string(tokens_[id]);
    }
    bytes += static_cast<char>(kAlphabet.bytes[letter.code_point]);
    rest.remove_prefix(letter.length);
  }
  return bytes;
}

}  // namespace pellucid::models
