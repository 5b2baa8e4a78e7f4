#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/join.h"
#include "pellucid/base/decisions.h"
#include "runtime/wording.h"

namespace pellucid {
namespace {

// After the first line, each is a kind, a name and a value with tabs between them. The last is kEnd.
constexpr std::string_view kFormat = "pellucid explanation ";
constexpr std::string_view kVersion = "1";
constexpr std::string_view kEnd = "end";
constexpr double kNoise = 0.1;

using Values = std::map<std::string, std::string>;

struct Saved {
  std::map<std::string, Values> kinds;
  std::map<std::string, double> seconds;  ///< By kernel.

  [[nodiscard]] double total() const {
    double sum = 0;
    for (const auto& [kernel, each] : seconds) sum += each;
    return sum;
  }
};

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), part.size() + 1));
  return part.ends_with('\r') ? part.substr(0, part.size() - 1) : part;
}

Saved parse(std::string_view text, std::string_view which) {
  const std::string_view first = take_until(text, '\n');
  if (!first.starts_with(kFormat))
    fail<FileError>("the {} file is not a saved explanation. Make one with --save.", which);
  if (first.substr(kFormat.size()) != kVersion) {
    fail<FileError>("the {} file is not of version {} of the format. Save it again.", which, kVersion);
  }
  Saved saved;
  for (int number = 2; !text.empty(); ++number) {
    std::string_view line = take_until(text, '\n');
    if (line == kEnd) return saved;
    bool valid = std::ranges::count(line, '\t') == 2;
    const std::string kind(take_until(line, '\t'));
    const std::string name(take_until(line, '\t'));
    if (kind == "seconds") {
      double& seconds = saved.seconds[name];
      const auto [end, status] = std::from_chars(line.data(), line.data() + line.size(), seconds);
      valid =
          valid && status == std::errc{} && end == line.data() + line.size() && std::isfinite(seconds) && seconds >= 0;
    } else {
      saved.kinds[kind][name] = line;
    }
    if (!valid) fail<FileError>("line {} of the {} file is malformed", number, which);
  }
  fail<FileError>("the {} file is cut short", which);
}

template <class Map>
std::set<std::string> names_in(const Map& a, const Map& b) {
  std::set<std::string> names;
  for (const Map* each : {&a, &b}) {
    for (const auto& entry : *each) names.insert(entry.first);
  }
  return names;
}

std::string changed_values(const Values& before, const Values& after, std::string_view absent) {
  std::string text;
  for (const std::string& name : names_in(before, after)) {
    const auto value = [&](const Values& values) {
      return values.contains(name) ? values.at(name) : std::string(absent);
    };
    if (value(before) == value(after)) continue;
    text += wording::printable(fmt::format("  {}: {} -> {}", name, value(before), value(after))) + "\n";
  }
  return text;
}

/// A switch that one run had no need to read is as good as unset.
Values those_set(Values switches) {
  std::erase_if(switches, [](const auto& entry) { return entry.second == wording::switch_value({}); });
  return switches;
}

std::string changed_decisions(const Values& before, const Values& after) {
  std::string text;
  for (const std::string& name : names_in(before, after)) {
    if (before.contains(name) != after.contains(name))
      text += (after.contains(name) ? "  + " : "  - ") + wording::printable(name) + "\n";
  }
  return text;
}

std::string changed_kernels(Saved& before, Saved& after) {
  std::vector<std::pair<double, wording::Row>> changes;
  for (const std::string& name : names_in(before.seconds, after.seconds)) {
    const auto shown = [&](const Saved& run) {
      return run.seconds.contains(name) ? wording::time(run.seconds.at(name)) : "-";
    };
    const auto seconds = [&](const Saved& run) { return run.seconds.contains(name) ? run.seconds.at(name) : 0; };
    const std::string& was = before.kinds["plan"][name];
    const std::string& is = after.kinds["plan"][name];
    const double change = seconds(after) - seconds(before);
    if (was == is && std::abs(change) <= kNoise * seconds(before)) continue;
    const std::string plans = was.empty() || is.empty() ? was + is : was + " -> " + is;
    changes.push_back({std::abs(change),
                       {shown(before), shown(after), (change < 0 ? "-" : "+") + wording::time(std::abs(change)), name,
                        was == is ? "the same" : plans}});
  }
  if (changes.empty()) return "";
  std::ranges::sort(changes, std::greater());
  std::vector<wording::Row> rows = {{"before", "after", "change", "kernel", "plan"}};
  for (const auto& each : changes) rows.push_back(each.second);
  return wording::table(rows, 3);
}

}  // namespace

std::string to_saved(const Explanation& explanation) {
  std::string text = fmt::format("{}{}\n", kFormat, kVersion);
  const auto line = [&](std::string_view kind, const std::string& name, const std::string& value) {
    text += fmt::format("{}\t{}\t{}\n", kind, wording::printable(name), wording::printable(value));
  };
  for (const Fact& fact : explanation.versions) line("version", fact.name, fact.value);
  for (const Switch& entry : explanation.switches) line("switch", entry.name, wording::switch_value(entry));

  // A kernel's name changes with its source, so across runs it goes by what it computes.
  std::map<std::string, std::string> roles;
  std::map<std::string, int> uses;
  for (const KernelReport& kernel : explanation.kernels) {
    std::string role = joined(kernel.ops, " ") + " " + kernel.shapes;
    if (const int count = ++uses[role]; count > 1) role += fmt::format(" #{}", count);
    roles.try_emplace(kernel.name, role);
    line("seconds", role, fmt::format("{}", kernel.seconds));
    line("plan", role, kernel.plan);
  }
  for (Decision decision : explanation.decisions) {
    if (roles.contains(decision.kernel)) decision.kernel = roles.at(decision.kernel);
    line("decision", describe(decision), "");
  }
  return fmt::format("{}{}\n", text, kEnd);
}

std::string diff_explanations(std::string_view before_text, std::string_view after_text) {
  Saved before = parse(before_text, "first");
  Saved after = parse(after_text, "second");
  std::string text = fmt::format("Device time: {} -> {}", wording::time(before.total()), wording::time(after.total()));
  if (before.total() > 0) text += fmt::format(" ({:.2f} times)", after.total() / before.total());
  text += "\n";

  const auto section = [&](std::string_view heading, const std::string& lines) {
    text += fmt::format("\n{}\n{}", heading, lines.empty() ? "  no difference\n" : lines);
  };
  section("Switches", changed_values(those_set(before.kinds["switch"]), those_set(after.kinds["switch"]), "unset"));
  section("Versions", changed_values(before.kinds["version"], after.kinds["version"], "none"));
  section("Kernels with another plan, or a time that moved by over 10%", changed_kernels(before, after));
  section("Decisions", changed_decisions(before.kinds["decision"], after.kinds["decision"]));
  return text;
}

}  // namespace pellucid
