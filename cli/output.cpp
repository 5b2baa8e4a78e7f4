#include "output.h"

#include <fmt/core.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <system_error>
#include <utility>

#include "pellucid/base/error.h"

namespace pellucid::cli {
namespace {

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') result += '\\';
    result += static_cast<unsigned char>(c) < ' ' ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return result + '"';
}

}  // namespace

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw FileError("cannot write to standard output: " + std::generic_category().message(errno));
  }
}

void print_note(std::string_view line) { std::fputs((std::string(line) + "\n").c_str(), stderr); }

JsonObject& JsonObject::add(std::string_view name, std::string_view json) {
  members_ += fmt::format("{}{}: {}", members_.empty() ? "" : ", ", json_string(name), json);
  return *this;
}

JsonObject& JsonObject::text(std::string_view name, std::string_view value) { return add(name, json_string(value)); }

JsonObject& JsonObject::integer(std::string_view name, std::int64_t value) { return add(name, std::to_string(value)); }

JsonObject& JsonObject::number(std::string_view name, double value) {
  return add(name, std::isfinite(value) ? fmt::format("{:.6g}", value) : "null");
}

JsonObject& JsonObject::objects(std::string_view name, const std::vector<JsonObject>& values) {
  std::string items;
  for (const JsonObject& value : values) items += (items.empty() ? "" : ", ") + value.str();
  return add(name, "[" + items + "]");
}

double Stopwatch::lap() {
  const auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
}

}  // namespace pellucid::cli
