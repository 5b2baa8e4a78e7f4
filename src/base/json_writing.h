#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace pellucid {

/// `text` as a JSON string, with its quotes.
inline std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) < ' ') {
      result += fmt::format("\\u{:04x}", int{c});
    } else {
      if (c == '"' || c == '\\') result += '\\';
      result += c;
    }
  }
  return result + '"';
}

}  // namespace pellucid
