#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <new>

#include "command.h"
#include "output.h"

namespace pellucid::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

std::vector<Command> all_commands() {
  return {generate_command(), run_command(),     bench_command(),  explain_command(), verify_command(),
          tune_command(),     compile_command(), export_command(), devices_command(), cache_command()};
}

void declare(CLI::App& parser, const Option& option) {
  if (option.value.empty()) {
    parser.add_flag_callback(option.name, [&option] { option.take(""); }, option.help);
    return;
  }
  const auto take_all = [&option](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) option.take(value);
    } catch (const UsageError& error) {
      throw UsageError(option.name + " " + error.what());
    }
    return true;
  };
  parser.add_option(option.name, CLI::callback_t(take_all), option.help)
      ->type_name(option.value)
      ->required(option.use == Option::Use::Required)
      ->multi_option_policy(option.use == Option::Use::Repeated ? CLI::MultiOptionPolicy::TakeAll
                                                                : CLI::MultiOptionPolicy::TakeLast);
}

int run(int count, char** arguments) {
  const std::vector<Command> commands = all_commands();
  CLI::App parser("A tensor compiler and runtime that shows its work.", "pellucid");
  parser.set_version_flag("--version", "pellucid " PELLUCID_VERSION);
  parser.require_subcommand(0, 1);
  for (const Command& command : commands) {
    CLI::App& subcommand = *parser.add_subcommand(command.name, command.summary);
    for (const Option& option : command.options) declare(subcommand, option);
  }

  try {
    parser.parse(count, arguments);
  } catch (const CLI::Success& request) {
    return parser.exit(request);
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  for (const Command& command : commands) {
    if (parser.got_subcommand(command.name)) return command.run();
  }
  std::fputs(parser.help().c_str(), stderr);
  return kWrongUsage;
}

int report(std::string message, int status) {
  std::replace(message.begin(), message.end(), '\n', ' ');
  print_note("pellucid: " + message);
  return status;
}

}  // namespace
}  // namespace pellucid::cli

int main(int count, char** arguments) {
  namespace cli = pellucid::cli;
  try {
    return cli::run(count, arguments);
  } catch (const cli::UsageError& error) {
    return cli::report(std::string(error.what()) + " (see --help)", cli::kWrongUsage);
  } catch (const std::bad_alloc&) {
    return cli::report("out of memory", cli::kFailed);
  } catch (const std::exception& error) {
    return cli::report(error.what(), cli::kFailed);
  }
}
