#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace pellucid {

inline constexpr std::size_t kDigestLength = 32;

/// A 128-bit hash of the parts and of where each ends, in hexadecimal. It guards against accidents, not attackers.
std::string digest(std::initializer_list<std::string_view> parts);

}  // namespace pellucid
