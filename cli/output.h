#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pellucid::cli {

/// Writes to standard output at once. Throws FileError if that fails, as on a full disk.
void print(std::string_view text);

/// One line on standard error, for progress and timings.
void print_note(std::string_view line);

/// Builds what `--json` prints.
class JsonObject {
 public:
  JsonObject& text(std::string_view name, std::string_view value);
  JsonObject& integer(std::string_view name, std::int64_t value);
  JsonObject& boolean(std::string_view name, bool value) { return add(name, value ? "true" : "false"); }
  /// Null if it is not finite.
  JsonObject& number(std::string_view name, double value);
  JsonObject& objects(std::string_view name, const std::vector<JsonObject>& values);

  [[nodiscard]] std::string str() const { return "{" + members_ + "}"; }

 private:
  JsonObject& add(std::string_view name, std::string_view json);

  std::string members_;
};

class Stopwatch {
 public:
  /// The seconds since the last lap, or since it was made.
  double lap();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace pellucid::cli
