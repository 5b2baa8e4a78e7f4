#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

/// Pieces of C source.
namespace pellucid::exporting {

/// With its quotes. It takes any bytes.
std::string c_string(std::string_view text);

/// Defines a constant array, and gives its name. Gives "NULL" for no items, since C has no empty arrays.
std::string define_array(std::string& source, std::string_view type, const std::string& name,
                         const std::vector<std::string>& items);

std::string upper_case(std::string text);

/// Makes distinct identifiers, also in upper case, of any texts.
class Identifiers {
 public:
  std::string add(std::string_view text);

 private:
  std::set<std::string> taken_;
};

/// The text of a file in runtime/, which is compiled in.
std::string_view runtime_file(std::string_view name);

/// The same with each "@key@" replaced.
std::string filled(std::string_view name, const std::vector<std::pair<std::string, std::string>>& values);

}  // namespace pellucid::exporting
