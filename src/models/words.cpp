#include "models/words.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/fail.h"
#include "formats/file.h"
#include "formats/utf8.h"

namespace pellucid::models {
namespace {

using formats::Json;

constexpr std::size_t kMaxSteps = 64;
constexpr std::uint32_t kMatchingKiB = 256 << 10;

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// BERT counts the symbols of ASCII too.
constexpr std::string_view kPunctuation = R"([\p{P}!-/:-@\[-`{-~])";

enum class Behavior : std::uint8_t { Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior behavior_of(const Json& name) {
  constexpr std::array<std::string_view, 5> kNames = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                                      "Contiguous"};
  const auto* found = std::find(kNames.begin(), kNames.end(), name.string());
  if (found == kNames.end()) name.refuse(fmt::format("is {}, which is unknown", formats::quoted(name.string())));
  return static_cast<Behavior>(found - kNames.begin());
}

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// The patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's also takes U+180E.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string result;
  for (std::size_t at = 0; at < pattern.size();) {
    const std::string_view item = pattern.substr(at, pattern[at] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    at += item.size();
  }
  return result;
}

struct Piece {
  std::string_view text;
  bool matched;
};

class Pattern {
 public:
  static Pattern regex(std::string_view pattern, const Json& place) {
    return {with_unicode_spaces(pattern), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, place};
  }
  static Pattern literal(std::string_view text, const Json& place) { return {text, PCRE2_LITERAL, place}; }

  /// The matches and what lies between them, none of them empty.
  std::vector<Piece> pieces(std::string_view text) const {
    const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                               pcre2_match_data_free);
    if (!match) throw std::bad_alloc();
    std::vector<Piece> result;
    std::size_t done = 0;
    for (std::size_t from = 0; from < text.size() && find(text, from, match.get());) {
      const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get());
      if (span[0] > done) result.push_back({text.substr(done, span[0] - done), false});
      if (span[1] > span[0]) result.push_back({text.substr(span[0], span[1] - span[0]), true});
      from = done = span[1];
      if (span[1] == span[0] && from < text.size()) from += formats::first_sequence(text.substr(from)).length;
    }
    if (done < text.size()) result.push_back({text.substr(done), false});
    return result;
  }

 private:
  Pattern(std::string_view pattern, std::uint32_t options, const Json& place) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), options | PCRE2_UTF, &error,
                              &offset, nullptr));
    if (!code_) place.refuse(fmt::format("is not a pattern that PCRE2 takes: {}", pcre2_message(error)));
    if (!limits_) throw std::bad_alloc();
    pcre2_set_heap_limit(limits_.get(), kMatchingKiB);
    // Where memory may not be executable this fails, and pcre2_match interprets the pattern.
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  }

  bool find(std::string_view text, std::size_t from, pcre2_match_data* match) const {
    const auto attempt = [&](std::uint32_t options) {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                         options | PCRE2_NO_UTF_CHECK, match, limits_.get());
    };
    int status = attempt(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = attempt(PCRE2_NO_JIT);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH) {
      fail<ValueError>("the tokenizer's pattern gave up on this text: {}", pcre2_message(status));
    }
    return status >= 0;
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits_{pcre2_match_context_create(nullptr),
                                                                               pcre2_match_context_free};
};

Pattern pattern_of(const Json& pattern) {
  if (const Json text = pattern["String"]; !text.is_null()) return Pattern::literal(text.string(), text);
  return Pattern::regex(pattern["Regex"].string(), pattern["Regex"]);
}

}  // namespace

std::vector<Json> steps_of(const Json& stage, std::string_view list) {
  std::vector<Json> steps;
  for (std::vector<Json> pending = {stage}; !pending.empty();) {
    const Json step = pending.back();
    pending.pop_back();
    if (step.is_null()) continue;
    if (step["type"].string() == "Sequence") {
      const std::vector<Json> inner = step[list].elements();
      pending.insert(pending.end(), inner.rbegin(), inner.rend());
    } else {
      steps.push_back(step);
    }
    if (steps.size() > kMaxSteps) stage.refuse(fmt::format("has more than the limit of {} steps", kMaxSteps));
  }
  return steps;
}

void refuse_step(const Json& step, std::string_view supported) {
  step.refuse(fmt::format("has the type {}. Supported are {}.", formats::quoted(step["type"].string()), supported));
}

struct WordSplitter::Cut {
  Pattern pattern;
  Behavior behavior = Behavior::Isolated;
  bool inverted = false;

  void apply(std::string_view text, std::vector<std::string_view>& words) const {
    const std::vector<Piece> pieces = pattern.pieces(text);
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const bool delimiter = pieces[i].matched != inverted;
      if (behavior == Behavior::Removed && delimiter) continue;
      if (i > 0 && joins(pieces[i - 1].matched != inverted, delimiter)) {
        words.back() = {words.back().data(), words.back().size() + pieces[i].text.size()};
      } else {
        words.push_back(pieces[i].text);
      }
    }
  }

  bool joins(bool left_is_delimiter, bool right_is_delimiter) const {
    switch (behavior) {
      case Behavior::MergedWithPrevious: return !left_is_delimiter && right_is_delimiter;
      case Behavior::MergedWithNext: return left_is_delimiter && !right_is_delimiter;
      case Behavior::Contiguous: return left_is_delimiter == right_is_delimiter;
      default: return false;
    }
  }
};

WordSplitter::WordSplitter(const Json& stage, bool of_bytes) {
  bool byte_level = false;
  for (const Json& step : steps_of(stage, "pretokenizers")) {
    if (byte_level) step.refuse("comes after ByteLevel, which is supported only as the last step");
    const std::string_view type = step["type"].string();
    if (type == "Split") {
      cuts_.push_back({pattern_of(step["pattern"]), behavior_of(step["behavior"]), step["invert"].boolean_or(false)});
    } else if (type == "Digits") {
      cuts_.push_back({Pattern::regex(step["individual_digits"].boolean_or(false) ? "\\p{N}" : "\\p{N}+", step)});
    } else if (type == "BertPreTokenizer") {
      cuts_.push_back({Pattern::regex("\\s+", step), Behavior::Removed});
      cuts_.push_back({Pattern::regex(kPunctuation, step)});
    } else if (type == "ByteLevel" && of_bytes) {
      byte_level = true;
      add_prefix_space_ = step["add_prefix_space"].boolean_or(true);
      if (step["use_regex"].boolean_or(true)) last_cut_ = std::make_unique<Cut>(Cut{Pattern::regex(kGpt2Words, step)});
    } else {
      refuse_step(step, "Split, Digits, BertPreTokenizer and, for BPE, ByteLevel");
    }
  }
  if (of_bytes && !byte_level) stage.refuse("has no ByteLevel step, and only byte-level BPE is supported");
}

WordSplitter::~WordSplitter() = default;

void WordSplitter::split(std::string_view text, const std::function<void(std::string_view)>& take) const {
  std::vector<std::string_view> pieces = {text};
  for (const Cut& cut : cuts_) {
    std::vector<std::string_view> finer;
    for (const std::string_view piece : pieces) cut.apply(piece, finer);
    pieces = std::move(finer);
  }
  std::string spaced;
  for (std::string_view piece : pieces) {
    if (add_prefix_space_ && !piece.starts_with(' ')) piece = spaced.assign(1, ' ').append(piece);
    if (!last_cut_) {
      take(piece);
      continue;
    }
    for (const Piece& word : last_cut_->pattern.pieces(piece)) take(word.text);
  }
}

}  // namespace pellucid::models
