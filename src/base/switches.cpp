#include "pellucid/base/switches.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>

#include "base/fail.h"
#include "base/lasting.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

struct Reads {
  ForkSafeMutex mutex;
  std::map<std::string, Switch> by_name;
};

Reads& reads() {
  return lasting([] { return Reads(); });
}

std::optional<std::string> read(std::string_view name, const char* shown_instead) {
  const std::string key(name);
  const char* text =
      std::getenv(key.c_str());  // NOLINT(concurrency-mt-unsafe): Pellucid never changes the environment.
  std::optional<std::string> value;
  if (text != nullptr) value = text;

  Switch entry{.name = key, .value = value.value_or(""), .set = value.has_value()};
  if (shown_instead != nullptr && !entry.value.empty()) entry.value = shown_instead;
  const std::lock_guard lock(reads().mutex);
  reads().by_name[key] = std::move(entry);
  return value;
}

std::optional<std::string> unless_empty(std::optional<std::string> value) {
  return value && !value->empty() ? std::move(value) : std::nullopt;
}

}  // namespace

std::optional<std::string> read_switch(std::string_view name) { return read(name, nullptr); }

std::optional<std::string> text_switch(std::string_view name) { return unless_empty(read(name, nullptr)); }

std::optional<std::string> secret_switch(std::string_view name) { return unless_empty(read(name, "(hidden)")); }

std::optional<std::int64_t> integer_switch(std::string_view name, std::int64_t min, std::int64_t max) {
  const auto text = text_switch(name);
  if (!text) return std::nullopt;
  std::int64_t value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, status] = std::from_chars(text->data(), end, value);
  if (status != std::errc{} || stop != end || value < min || value > max) {
    fail<ValueError>("{}={}: expected a whole number from {} to {}", name, *text, min, max);
  }
  return value;
}

bool flag_switch(std::string_view name, bool otherwise) {
  const auto text = text_switch(name);
  if (!text) return otherwise;
  std::string word = *text;
  std::ranges::transform(word, word.begin(), [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; });
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  fail<ValueError>("{}={}: expected 1 or 0", name, *text);
}

std::vector<Switch> configuration() {
  const std::lock_guard lock(reads().mutex);
  std::vector<Switch> result;
  result.reserve(reads().by_name.size());
  for (const auto& [name, entry] : reads().by_name) result.push_back(entry);
  return result;
}

}  // namespace pellucid
