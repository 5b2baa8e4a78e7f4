#include "export/c_text.h"

#include <algorithm>

#include "base/fail.h"
#include "base/join.h"

namespace pellucid::exporting {
namespace {

// Of C and C++, and macros of the headers that the sources include, as far as someone might name a size so.
constexpr std::string_view kReserved =
    " alignas alignof and asm auto bool break case catch char class concept const continue default delete do double "
    "else"
    " enum errno explicit export extern false float for friend goto if inline int linux long mutable namespace new not"
    " operator or private protected public register requires restrict return short signed sizeof static struct switch"
    " template this throw true try typedef typename typeof union unix unsigned using virtual void volatile while xor ";

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

const std::initializer_list<EmbeddedFile> kRuntimeFiles = {
#include "export_runtime.inc"
};

}  // namespace

std::string c_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\' && c != '?';
    quoted += plain ? std::string(1, c) : fmt::format("\\{:03o}", static_cast<unsigned char>(c));
  }
  return quoted + '"';
}

std::string define_array(std::string& source, std::string_view type, const std::string& name,
                         const std::vector<std::string>& items) {
  constexpr std::size_t kLongestLine = 80;
  if (items.empty()) return "NULL";
  std::string list = joined(items);
  if (list.size() > kLongestLine) list = "\n    " + joined(items, ",\n    ");
  source += fmt::format("static const {} {}[] = {{{}}};\n", type, name, list);
  return name;
}

std::string upper_case(std::string text) {
  for (char& c : text) c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  return text;
}

std::string Identifiers::add(std::string_view text) {
  std::string name(text);
  std::ranges::replace_if(name, [](char c) { return !is_letter(c) && !is_digit(c); }, '_');
  if (name.empty() || !is_letter(name.front())) name.insert(0, "x");
  if (kReserved.find(" " + name + " ") != std::string_view::npos) name += '_';
  std::string distinct = name;
  for (int i = 2; !taken_.insert(upper_case(distinct)).second; ++i) distinct = fmt::format("{}_{}", name, i);
  return distinct;
}

std::string_view runtime_file(std::string_view name) {
  const auto* found = std::ranges::find(kRuntimeFiles, name, &EmbeddedFile::name);
  if (found == kRuntimeFiles.end()) fail<InternalError>("export: the runtime has no file {}", name);
  return found->text;
}

std::string filled(std::string_view name, const std::vector<std::pair<std::string, std::string>>& values) {
  std::string text;
  std::string_view rest = runtime_file(name);
  for (std::size_t start = rest.find('@'); start != std::string_view::npos; start = rest.find('@')) {
    const std::string_view key = rest.substr(start + 1, rest.find('@', start + 1) - start - 1);
    const auto value = std::ranges::find_if(values, [&](const auto& entry) { return entry.first == key; });
    if (value == values.end()) fail<InternalError>("export: {} asks for {}", name, key);
    text.append(rest.substr(0, start)).append(value->second);
    rest.remove_prefix(start + key.size() + 2);
  }
  return text.append(rest);
}

}  // namespace pellucid::exporting
