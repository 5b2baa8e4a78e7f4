#include "models/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/fail.h"
#include "formats/utf8.h"
#include "models/words.h"

namespace pellucid::models {
namespace {

using formats::Json;

utf8proc_category_t category_of(char32_t c) { return utf8proc_category(static_cast<utf8proc_int32_t>(c)); }

std::string in_form(std::string_view text, int form) {
  utf8proc_uint8_t* mapped = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                                             &mapped, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | form));
  const std::unique_ptr<void, void (*)(void*)> owner(mapped, std::free);
  if (size < 0) fail<ValueError>("cannot normalise the text: {}", utf8proc_errmsg(size));
  return {reinterpret_cast<const char*>(mapped), static_cast<std::size_t>(size)};
}

/// Replaces each character by those that `kReplace` gives for it.
template <std::u32string (*kReplace)(char32_t)>
std::string by_character(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const formats::Utf8Sequence first = formats::first_sequence(text);
    for (const char32_t c : kReplace(first.code_point)) {
      std::array<utf8proc_uint8_t, 4> bytes{};
      result.append(bytes.begin(),
                    bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes.data()));
    }
    text.remove_prefix(first.length);
  }
  return result;
}

std::u32string cleaned(char32_t c) {
  if (c == '\t' || c == '\n' || c == '\r') return U" ";
  const utf8proc_category_t category = category_of(c);
  if (c == 0xFFFD || (category >= UTF8PROC_CATEGORY_CC && category <= UTF8PROC_CATEGORY_CO)) return {};
  return {is_space(c) ? U' ' : c};
}

/// Each ideograph is a word. The blocks are those of the tokenizers package.
std::u32string spaced_if_ideograph(char32_t c) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> kBlocks{{{0x3400, 0x4DBF},
                                                                  {0x4E00, 0x9FFF},
                                                                  {0xF900, 0xFAFF},
                                                                  {0x20000, 0x2A6DF},
                                                                  {0x2A700, 0x2B81F},
                                                                  {0x2B920, 0x2CEAF},
                                                                  {0x2F800, 0x2FA1F}}};
  const auto holds = [c](const auto& block) { return c >= block.first && c <= block.second; };
  return std::ranges::any_of(kBlocks, holds) ? std::u32string{' ', c, ' '} : std::u32string{c};
}

std::u32string without_accent(char32_t c) {
  return category_of(c) == UTF8PROC_CATEGORY_MN ? std::u32string() : std::u32string{c};
}

std::u32string lowered(char32_t c) {
  // The dotted capital I is the only letter whose small form is two characters.
  if (c == 0x130) return {'i', 0x307};
  return {static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(c)))};
}

}  // namespace

bool is_space(char32_t c) {
  const utf8proc_category_t category = category_of(c);
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

Normalizer::Normalizer(const Json& stage) {
  const auto add_form = [&](int form) {
    steps_.emplace_back([form](std::string_view text) { return in_form(text, form); });
  };
  for (const Json& step : steps_of(stage, "normalizers")) {
    const std::string_view type = step["type"].string();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      add_form((type.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
               (type.starts_with("NFK") ? UTF8PROC_COMPAT : 0));
      continue;
    }
    if (type != "BertNormalizer") refuse_step(step, "NFC, NFD, NFKC, NFKD and BertNormalizer");
    const bool lowers = step["lowercase"].boolean_or(true);
    if (step["clean_text"].boolean_or(true)) steps_.emplace_back(by_character<cleaned>);
    if (step["handle_chinese_chars"].boolean_or(true)) steps_.emplace_back(by_character<spaced_if_ideograph>);
    if (step["strip_accents"].boolean_or(lowers)) {
      add_form(UTF8PROC_DECOMPOSE);
      steps_.emplace_back(by_character<without_accent>);
    }
    if (lowers) steps_.emplace_back(by_character<lowered>);
  }
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const auto& step : steps_) result = step(result);
  return result;
}

}  // namespace pellucid::models
