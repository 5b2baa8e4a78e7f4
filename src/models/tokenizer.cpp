#include "pellucid/models/tokenizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/fail.h"
#include "formats/file.h"
#include "formats/json.h"
#include "formats/utf8.h"
#include "models/bpe.h"
#include "models/normalizer.h"
#include "models/wordpiece.h"
#include "models/words.h"
#include "pellucid/models/hub.h"

namespace pellucid {
namespace {

using formats::Json;
using models::is_space;
using Ids = std::vector<std::int64_t>;

constexpr std::size_t kLongestFrame = 1024;
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool is_word_character(char32_t c) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(c));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         c == 0x200C || c == 0x200D;
}

/// The length of the character at one end of `text`, or 0 if there is none or it fails the test.
std::size_t leading(std::string_view text, bool (*test)(char32_t)) {
  if (text.empty()) return 0;
  const formats::Utf8Sequence first = formats::first_sequence(text);
  return test(first.code_point) ? first.length : 0;
}

std::size_t trailing(std::string_view text, bool (*test)(char32_t)) {
  std::size_t start = text.size();
  while (start > 0 && (text[--start] & 0xC0) == 0x80) continue;
  return leading(text.substr(start), test);
}

struct AddedToken {
  std::string text;
  std::int64_t id;
  bool special;
  bool single_word;
  bool strips_left;
  bool strips_right;
};

/// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  void add(AddedToken token) {
    if (token.text.empty()) return;
    std::vector<std::size_t>& lengths = lengths_[static_cast<unsigned char>(token.text[0])];
    const auto place = std::lower_bound(lengths.begin(), lengths.end(), token.text.size(), std::greater<>());
    if (place == lengths.end() || *place != token.text.size()) lengths.insert(place, token.text.size());
    tokens_.emplace(token.text, token);
  }

  /// Appends the added tokens' ids, and has `encode` append those of the text between them.
  void encode(std::string_view text, Ids& ids, const std::function<void(std::string_view)>& encode_plain) const {
    std::size_t done = 0;
    for (std::size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_at(text.substr(at));
      const std::size_t start = at;
      at += token != nullptr ? token->text.size() : 1;
      if (token == nullptr) continue;
      if (token->single_word &&
          (trailing(text.substr(0, start), is_word_character) > 0 || leading(text.substr(at), is_word_character) > 0)) {
        continue;
      }
      std::string_view before = start > done ? text.substr(done, start - done) : "";
      while (const std::size_t space = token->strips_left ? trailing(before, is_space) : 0) before.remove_suffix(space);
      if (!before.empty()) encode_plain(before);
      ids.push_back(token->id);
      done = at;
      while (const std::size_t space = token->strips_right ? leading(text.substr(done), is_space) : 0) done += space;
    }
    if (done < text.size()) encode_plain(text.substr(done));
  }

 private:
  const AddedToken* longest_at(std::string_view text) const {
    for (const std::size_t length : lengths_[static_cast<unsigned char>(text[0])]) {
      if (const auto found = tokens_.find(text.substr(0, length)); found != tokens_.end()) return &found->second;
    }
    return nullptr;
  }

  std::map<std::string, AddedToken, std::less<>> tokens_;
  std::array<std::vector<std::size_t>, 256> lengths_;  ///< By first byte, the longest first.
};

/// The tokens that the "post_processor" puts around a text.
struct Frame {
  Ids before;
  Ids after;
};

Frame frame_of_template(const Json& step) {
  Frame frame;
  int texts = 0;
  const auto check_length = [&](std::size_t length) {
    if (length > kLongestFrame) step.refuse(fmt::format("adds more than the limit of {} tokens", kLongestFrame));
  };
  const std::vector<Json> items = step["single"].elements();
  check_length(items.size());
  for (const Json& item : items) {
    if (item["SpecialToken"].is_null()) {
      ++texts;
      continue;
    }
    const Json name = item["SpecialToken"]["id"];
    const std::vector<Json> ids = step["special_tokens"][name.string()]["ids"].elements();
    if (ids.empty()) name.refuse("names a special token that has no ids");
    for (const Json& id : ids) (texts == 0 ? frame.before : frame.after).push_back(id.integer(0, models::kMaxTokenId));
    check_length(frame.before.size() + frame.after.size());
  }
  if (texts != 1) step["single"].refuse("must hold the text exactly once");
  return frame;
}

std::int64_t id_in(const Json& token) {
  const std::vector<Json> pair = token.elements();
  if (pair.size() != 2) token.refuse("must be a token and its id");
  return pair[1].integer(0, models::kMaxTokenId);
}

/// Old files leave the type out.
bool is_wordpiece(const Json& model) {
  return model["type"].string_or(model["max_input_chars_per_word"].is_null() ? "" : "WordPiece") == "WordPiece";
}

std::unique_ptr<models::Vocabulary> vocabulary_of(const Json& model) {
  if (is_wordpiece(model)) return std::make_unique<models::WordPiece>(model);
  return std::make_unique<models::Bpe>(model);
}

Frame frame_of(const Json& stage) {
  Frame frame;
  for (const Json& step : models::steps_of(stage, "processors")) {
    const std::string_view type = step["type"].string();
    if (type == "ByteLevel") continue;
    if (type != "TemplateProcessing" && type != "BertProcessing") {
      models::refuse_step(step, "ByteLevel, BertProcessing and TemplateProcessing");
    }
    const Frame outer =
        type == "BertProcessing" ? Frame{{id_in(step["cls"])}, {id_in(step["sep"])}} : frame_of_template(step);
    frame.before.insert(frame.before.begin(), outer.before.begin(), outer.before.end());
    frame.after.insert(frame.after.end(), outer.after.begin(), outer.after.end());
  }
  return frame;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const std::string& path)
      : document(formats::JsonDocument::read(path)),
        vocabulary(vocabulary_of(document.root()["model"])),
        normalizer(document.root()["normalizer"]),
        splitter(document.root()["pre_tokenizer"], !is_wordpiece(document.root()["model"])),
        frame(frame_of(document.root()["post_processor"])) {
    if (is_wordpiece(document.root()["model"])) joiner.emplace(document.root()["decoder"]);
    for (const Json& step : models::steps_of(document.root()["decoder"], "decoders")) {
      if (!joiner && step["type"].string() != "ByteLevel") models::refuse_step(step, "ByteLevel decoders");
    }
    for (const Json& entry : document.root()["added_tokens"].elements()) {
      AddedToken token = {.text = std::string(entry["content"].string()),
                          .id = entry["id"].integer(0, models::kMaxTokenId),
                          .special = entry["special"].boolean_or(false),
                          .single_word = entry["single_word"].boolean_or(false),
                          .strips_left = entry["lstrip"].boolean_or(false),
                          .strips_right = entry["rstrip"].boolean_or(false)};
      added.emplace(token.id, token);
      const bool normalized = entry["normalized"].boolean_or(!token.special);
      if (normalized) token.text = normalizer(token.text);
      (normalized ? in_normalized_text : in_raw_text).add(std::move(token));
    }
  }

  formats::JsonDocument document;
  std::unique_ptr<models::Vocabulary> vocabulary;
  std::optional<models::PieceJoiner> joiner;
  models::Normalizer normalizer;
  models::WordSplitter splitter;
  Frame frame;
  std::map<std::int64_t, AddedToken> added;
  AddedTokenFinder in_raw_text;
  AddedTokenFinder in_normalized_text;
};

Tokenizer Tokenizer::load(const std::string& name_or_path) {
  const bool is_file = formats::is_file(name_or_path) || name_or_path.ends_with(".json");
  return Tokenizer(
      std::make_shared<const Parts>(is_file ? name_or_path : models::Repository(name_or_path).fetch("tokenizer.json")));
}

Ids Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (const auto at = formats::find_invalid_utf8(text)) {
    fail<ValueError>("the text is not UTF-8: byte {} is 0x{:02x}", *at, static_cast<unsigned char>(text[*at]));
  }
  const Parts& parts = *parts_;
  Ids ids = options.add_special_tokens ? parts.frame.before : Ids();
  parts.in_raw_text.encode(text, ids, [&](std::string_view raw) {
    parts.in_normalized_text.encode(parts.normalizer(raw), ids, [&](std::string_view plain) {
      parts.splitter.split(plain, [&](std::string_view word) { parts.vocabulary->encode(word, ids); });
    });
  });
  if (options.add_special_tokens) ids.insert(ids.end(), parts.frame.after.begin(), parts.frame.after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const std::int64_t> ids, const DecodeOptions& options) const {
  TextDecoder decoder(*this, options);
  std::string text;
  for (const std::int64_t id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

std::int64_t Tokenizer::size() const {
  return std::max(parts_->vocabulary->size(), parts_->added.empty() ? 0 : parts_->added.rbegin()->first + 1);
}

std::optional<std::int64_t> Tokenizer::id_of(std::string_view token) const {
  for (const auto& [id, added] : parts_->added) {
    if (added.text == token) return id;
  }
  return parts_->vocabulary->id_of(token);
}

std::string TextDecoder::push(std::int64_t id) {
  if (id < 0) fail<IndexError>("decode: {} is not a token id", id);
  const Tokenizer::Parts& parts = *tokenizer_.parts_;
  const auto added = parts.added.find(id);
  if (added != parts.added.end() && added->second.special && options_.skip_special_tokens) return {};
  const std::string token = added != parts.added.end() ? added->second.text : parts.vocabulary->bytes_of(id);
  if (token.empty()) return {};
  unfinished_ += parts.joiner ? (*parts.joiner)(token, !std::exchange(started_, true)) : token;

  using State = formats::Utf8Sequence::State;
  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const formats::Utf8Sequence sequence = formats::first_sequence(rest);
    if (sequence.state == State::Unfinished) break;
    text += sequence.state == State::Whole ? rest.substr(0, sequence.length) : kReplacement;
    rest.remove_prefix(sequence.length);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string TextDecoder::finish() {
  started_ = false;
  return std::exchange(unfinished_, {}).empty() ? "" : std::string(kReplacement);
}

}  // namespace pellucid
