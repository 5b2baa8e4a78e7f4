#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace pellucid {

/// One coarse choice that the compiler or the runtime made, with its reason.
struct Decision {
  std::string site;  ///< The kind of choice, such as "fusion", "matrix" or "tile".
  std::string op;    ///< What the choice was about.
  std::string chose;
  std::string instead_of;
  std::string because;
  std::optional<std::int64_t> required;  ///< With `available`, the numbers that forced the choice.
  std::optional<std::int64_t> available;
  std::string kernel;          ///< The kernel concerned, if any.
  bool slow_path = false;      ///< The choice is a fallback that costs time.
  std::uint64_t sequence = 0;  ///< Set when the decision is published.
};

}  // namespace pellucid
