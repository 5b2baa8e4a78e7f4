#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pellucid {

/// An environment variable as this process last read it.
struct Switch {
  std::string name;
  std::string value;
  bool set = false;  ///< Tells unset from empty.

  bool operator==(const Switch&) const = default;
};

/// Reads an environment variable, and notes the read for configuration(). Nothing else in Pellucid reads one.
std::optional<std::string> read_switch(std::string_view name);

/// The same, but an empty value counts as unset.
std::optional<std::string> text_switch(std::string_view name);

/// For an access token or a password: configuration() shows that it is set, and not its value.
std::optional<std::string> secret_switch(std::string_view name);

/// Unset or empty gives nothing. Throws ValueError, naming the switch, unless it is a whole number in the range.
std::optional<std::int64_t> integer_switch(std::string_view name, std::int64_t min, std::int64_t max);

/// 1, true, yes and on against 0, false, no and off, in any case. Unset or empty gives `otherwise`.
bool flag_switch(std::string_view name, bool otherwise = false);

/// Each switch that this process has read, by name.
std::vector<Switch> configuration();

}  // namespace pellucid
