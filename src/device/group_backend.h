#pragma once

#include "pellucid/device/backend.h"

namespace pellucid {

/// Whether what follows the colon in a device's name is its number, in the one spelling that it has.
inline bool is_ordinal(std::string_view which) {
  return which.find_first_not_of("0123456789") == std::string_view::npos && !which.starts_with('0');
}

/// The names between the commas.
std::vector<std::string_view> members_in(std::string_view name);

/// The back end of a group: it has its members' memory, and loads no kernel of its own.
std::unique_ptr<Backend> open_group(std::string_view name);

}  // namespace pellucid
