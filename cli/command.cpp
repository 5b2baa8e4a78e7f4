#include "command.h"

#include <fmt/core.h>

#include <charconv>
#include <type_traits>

namespace pellucid::cli {
namespace {

template <class Number>
Number parse(const std::string& text, Number min, Number max) {
  Number number{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, number);
  if (result.ec == std::errc() && result.ptr == end && number >= min && number <= max) return number;
  throw UsageError(fmt::format("takes {} {}, not \"{}\"", std::is_integral_v<Number> ? "a whole number" : "a number",
                               max == std::numeric_limits<Number>::max() ? fmt::format("of at least {}", min)
                                                                         : fmt::format("from {} to {}", min, max),
                               text));
}

}  // namespace

std::int64_t integer_in(const std::string& text, std::int64_t min, std::int64_t max) { return parse(text, min, max); }

std::uint64_t unsigned_in(const std::string& text) { return parse<std::uint64_t>(text, 0, UINT64_MAX); }

double number_in(const std::string& text, double min, double max) { return parse(text, min, max); }

}  // namespace pellucid::cli
