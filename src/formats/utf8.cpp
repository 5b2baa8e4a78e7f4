#include "formats/utf8.h"

namespace pellucid::formats {

// The ranges are those of "Well-Formed UTF-8 Byte Sequences", table 3-7 of the Unicode standard.
Utf8Sequence first_sequence(std::string_view bytes) {
  using State = Utf8Sequence::State;
  const unsigned char lead = bytes[0];
  if (lead < 0x80) return {State::Whole, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {State::Invalid, 1, 0};

  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code_point = lead & (0x7F >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {State::Unfinished, i, 0};
    const unsigned char next = bytes[i];
    if (next < low || next > high) return {State::Invalid, i, 0};
    code_point = code_point << 6 | (next & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {State::Whole, length, code_point};
}

std::optional<std::size_t> find_invalid_utf8(std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size();) {
    const Utf8Sequence sequence = first_sequence(bytes.substr(at));
    if (sequence.state != Utf8Sequence::State::Whole) return at;
    at += sequence.length;
  }
  return std::nullopt;
}

}  // namespace pellucid::formats
