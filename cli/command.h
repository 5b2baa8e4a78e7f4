#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

namespace pellucid::cli {

/// A mistake on the command line, which ends in exit status 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Option {
  enum class Use : std::uint8_t { Optional, Required, Repeated };

  std::string name;   ///< Such as "--prompt", or "MODEL" for a positional argument.
  std::string value;  ///< What the help calls its value. Empty for a flag, which takes none.
  std::string help;
  /// Gets each value, and throws UsageError, without naming the option, for a bad one.
  std::function<void(const std::string&)> take;
  Use use = Use::Optional;
};

using Options = std::vector<Option>;

struct Command {
  std::string name;
  std::string summary;
  Options options;
  /// Runs once the options are taken, and gives the exit status. What it throws is printed as one line.
  std::function<int()> run;
};

/// Each is defined in a file of its name, and listed in main.cpp.
Command generate_command();
Command run_command();
Command bench_command();
Command explain_command();
Command verify_command();
Command tune_command();
Command compile_command();
Command export_command();
Command devices_command();
Command cache_command();

/// These throw UsageError unless the whole text is a number in the range.
std::int64_t integer_in(const std::string& text, std::int64_t min,
                        std::int64_t max = std::numeric_limits<std::int64_t>::max());
std::uint64_t unsigned_in(const std::string& text);
double number_in(const std::string& text, double min, double max = std::numeric_limits<double>::max());

}  // namespace pellucid::cli
