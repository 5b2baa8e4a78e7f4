#include <fmt/core.h>

#include <memory>
#include <random>

#include "command.h"
#include "model_options.h"
#include "output.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  ModelChoice model;
  std::string prompt;
  models::GenerateOptions generate;
};

int generate(Arguments arguments) {
  // Without a seed each run differs, and says which seed repeats it.
  models::GenerateOptions& options = arguments.generate;
  const bool samples = options.temperature ? *options.temperature > 0 : options.top_k > 0 || options.top_p < 1;
  if (samples && !options.seed) options.seed = std::random_device()();

  Stopwatch watch;
  const models::Model model = models::load(arguments.model.name, arguments.model.load);
  models::TextStream stream = model.stream(arguments.prompt, options);
  const models::TokenStream& tokens = stream.tokens();
  const double load_seconds = watch.lap();

  // The first token reads the prompt and the second compiles the decode step, so the rate counts from the third.
  std::string text;
  double first_seconds = 0;
  double steady_seconds = 0;
  std::int64_t steady_tokens = 0;
  for (std::int64_t before = 0; const std::optional<std::string> piece = stream.next();) {
    const double seconds = watch.lap();
    if (before == 0) first_seconds = seconds;
    if (before >= 2) {
      steady_seconds += seconds;
      steady_tokens += tokens.generated_tokens() - before;
    }
    before = tokens.generated_tokens();
    text += *piece;
    if (!arguments.model.json) print(*piece);
  }
  if (text.empty()) first_seconds = watch.lap();
  const double rate = static_cast<double>(steady_tokens) / steady_seconds;

  if (arguments.model.json) {
    JsonObject report;
    report.text("text", text)
        .integer("prompt_tokens", tokens.prompt_tokens())
        .integer("generated_tokens", tokens.generated_tokens())
        .text("stop_reason", name_of(*tokens.stop_reason()))
        .text("device", model.device())
        .text("dtype", name_of(model.dtype()))
        .number("load_seconds", load_seconds)
        .number("first_token_seconds", first_seconds)
        .number("tokens_per_second", rate);
    if (samples) report.text("seed", std::to_string(*options.seed));
    print(report.str() + "\n");
    return 0;
  }

  print("\n");
  if (tokens.stop_reason() == models::StopReason::ContextLength) {
    print_note(fmt::format("Stopped at the model's context length of {} tokens.", model.config().context_length));
  }
  print_note(fmt::format("[{} tokens on {} in {}{}: load {:.2f} s, first token {:.2f} s{}]", tokens.generated_tokens(),
                         model.device(), name_of(model.dtype()), samples ? fmt::format(", seed {}", *options.seed) : "",
                         load_seconds, first_seconds,
                         steady_tokens > 0 ? fmt::format(", then {:.1f} tokens/s", rate) : ""));
  return 0;
}

double top_p_in(const std::string& text) {
  const double top_p = number_in(text, 0, 1);
  if (top_p == 0) throw UsageError("must be above 0");
  return top_p;
}

}  // namespace

Command generate_command() {
  using Text = const std::string&;
  const auto arguments = std::make_shared<Arguments>();
  models::GenerateOptions& chosen = arguments->generate;
  Options options = {
      {"--prompt", "TEXT", "The text to continue", [arguments](Text text) { arguments->prompt = text; },
       Option::Use::Required},
      {"--max-tokens", "N", fmt::format("The most tokens to add (default: {})", chosen.max_tokens),
       [&](Text text) { chosen.max_tokens = integer_in(text, 0); }},
      {"--temperature", "T", "0 takes the likeliest token (default: 0, or 1 with --top-k or --top-p)",
       [&](Text text) { chosen.temperature = number_in(text, 0); }},
      {"--top-k", "K", "Sample from the K likeliest tokens", [&](Text text) { chosen.top_k = integer_in(text, 0); }},
      {"--top-p", "P", "Sample from the likeliest tokens whose probabilities add up to P",
       [&](Text text) { chosen.top_p = top_p_in(text); }},
      {"--seed", "S", "Makes sampling repeatable", [&](Text text) { chosen.seed = unsigned_in(text); }},
  };
  for (Option& option : model_options(arguments->model)) options.push_back(std::move(option));
  return {"generate", "Stream a language model's continuation of a prompt", std::move(options),
          [arguments] { return generate(*arguments); }};
}

}  // namespace pellucid::cli
