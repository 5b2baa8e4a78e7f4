#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace pellucid::formats {

struct Utf8Sequence {
  enum class State : std::uint8_t { Whole, Unfinished, Invalid };

  State state;
  /// If invalid, the "maximal subpart" that Unicode replaces with one U+FFFD. Never 0.
  std::size_t length;
  char32_t code_point;
};

/// The sequence that `bytes`, which are not empty, start with.
Utf8Sequence first_sequence(std::string_view bytes);

/// The offset of the first sequence that is not a whole character.
std::optional<std::size_t> find_invalid_utf8(std::string_view bytes);

}  // namespace pellucid::formats
