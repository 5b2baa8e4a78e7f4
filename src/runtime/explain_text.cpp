#include <algorithm>
#include <map>
#include <numeric>

#include "base/join.h"
#include "base/json_writing.h"
#include "pellucid/base/decisions.h"
#include "runtime/wording.h"

namespace pellucid {
namespace wording {
namespace {

// A longer cell pushes its own row out, and leaves the others as they are.
constexpr std::size_t kWidestColumn = 56;

std::string bound_of(const KernelReport& kernel) {
  const double arithmetic = kernel.arithmetic_share();
  const double bandwidth = kernel.bandwidth_share();
  if (arithmetic == 0 && bandwidth == 0) return "-";
  return fmt::format("{:.0f}% {}", 100 * std::max(arithmetic, bandwidth),
                     arithmetic > bandwidth ? "arithmetic" : " bandwidth");
}

}  // namespace

std::string time(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

std::string bytes(double count) {
  if (count < 1e3) return fmt::format("{:.0f} B", count);
  if (count < 1e6) return fmt::format("{:.1f} kB", count / 1e3);
  return count < 1e9 ? fmt::format("{:.1f} MB", count / 1e6) : fmt::format("{:.1f} GB", count / 1e9);
}

std::string summary(const Explanation& explanation) {
  if (explanation.launches.empty()) return "No kernel was launched.";
  std::string text = fmt::format("Kernels: {}. Launches: {}. Device time: {}.", explanation.kernels.size(),
                                 explanation.launches.size(), time(explanation.seconds()));
  const KernelReport& fastest = *std::ranges::max_element(explanation.kernels, {}, &KernelReport::peak_operations);
  if (fastest.peak_operations > 0) {
    text +=
        fmt::format(" Measured peaks: {}/s, {:.1f} GFLOP/s.", bytes(fastest.peak_bytes), fastest.peak_operations / 1e9);
  }
  return text;
}

std::string switch_value(const Switch& entry) { return entry.set ? "\"" + entry.value + "\"" : "unset"; }

std::vector<std::size_t> slowest_first(const Explanation& explanation) {
  std::vector<std::size_t> order(explanation.kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-explanation.kernels[i].seconds, i); });
  return order;
}

Row kernel_heading() { return {"time", "share", "launches", "of peak", "kernel", "ops", "shapes", "plan"}; }

Row kernel_row(const KernelReport& kernel, double total_seconds) {
  return {time(kernel.seconds),
          fmt::format("{:.1f}%", total_seconds > 0 ? 100 * kernel.seconds / total_seconds : 0),
          std::to_string(kernel.launches),
          bound_of(kernel),
          kernel.name + (kernel.contradictions.empty() ? "" : " (!)"),
          joined(kernel.ops, " "),
          kernel.shapes,
          kernel.plan};
}

std::vector<Decision> merged_decisions(const Explanation& explanation) {
  std::vector<Decision> merged;
  std::map<std::string, std::pair<std::size_t, int>> seen;
  for (const Decision& decision : explanation.decisions) {
    Decision general = decision;
    general.kernel.clear();
    auto& [place, count] = seen.try_emplace(describe(general), merged.size(), 0).first->second;
    if (++count == 1) {
      merged.push_back(decision);
    } else {
      std::string& kernels = merged[place].kernel;
      kernels = count == 2 ? kernels + " and " + decision.kernel : fmt::format("{} kernels", count);
    }
  }
  return merged;
}

std::string table(const std::vector<Row>& rows, std::size_t right) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(row[i].size(), kWidestColumn));
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += i < right ? fmt::format("  {:>{}}", row[i], widths[i]) : fmt::format("  {:<{}}", row[i], widths[i]);
    }
    text += printable(line.substr(0, line.find_last_not_of(' ') + 1)) + "\n";
  }
  return text;
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

}  // namespace wording

namespace {

template <class Item, class Format>
std::string json_list(const std::vector<Item>& items, const Format& format) {
  std::vector<std::string> parts;
  parts.reserve(items.size());
  for (const Item& item : items) parts.push_back(format(item));
  return "[" + joined(parts, ",") + "]";
}

std::string json_number(std::optional<std::int64_t> number) { return number ? std::to_string(*number) : "null"; }

std::string kernel_json(const KernelReport& k) {
  return fmt::format(
      R"({{"name":{},"ops":{},"shapes":{},"plan":{},"launches":{},"blocks":{},"threads":{},"seconds":{},"operations":{},)"
      R"("bytes":{},"arithmetic_share":{},"bandwidth_share":{},"registers":{},"spill_bytes":{},"shared_bytes":{},)"
      R"("contradictions":{}}})",
      json_string(k.name), json_list(k.ops, json_string), json_string(k.shapes), json_string(k.plan), k.launches,
      k.blocks, k.threads, k.seconds, k.operations, k.bytes, k.arithmetic_share(), k.bandwidth_share(),
      json_number(k.stats.registers), json_number(k.stats.spill_bytes), json_number(k.stats.shared_bytes),
      json_list(k.contradictions, json_string));
}

std::string decision_json(const Decision& d) {
  return fmt::format(
      R"({{"site":{},"op":{},"chose":{},"instead_of":{},"because":{},"required":{},"available":{},"kernel":{},"slow_path":{}}})",
      json_string(d.site), json_string(d.op), json_string(d.chose), json_string(d.instead_of), json_string(d.because),
      json_number(d.required), json_number(d.available), json_string(d.kernel), d.slow_path);
}

}  // namespace

std::string to_text(const Explanation& explanation) {
  using wording::printable;
  std::string text = explanation.title.empty() ? "" : printable(explanation.title) + "\n";
  for (const Fact& fact : explanation.versions) {
    if (fact.name.ends_with("device")) text += printable(fact.value) + "\n";
  }
  text += wording::summary(explanation) + "\n";

  std::vector<wording::Row> rows = {wording::kernel_heading()};
  std::string contradicted;
  for (const std::string& line : explanation.contradictions) contradicted += printable("  " + line) + "\n";
  const double total = explanation.seconds();
  for (const std::size_t i : wording::slowest_first(explanation)) {
    const KernelReport& kernel = explanation.kernels[i];
    rows.push_back(wording::kernel_row(kernel, total));
    for (const std::string& line : kernel.contradictions)
      contradicted += printable("  " + kernel.name + ": " + line) + "\n";
  }
  if (rows.size() > 1) text += "\n" + wording::table(rows, wording::kNumberColumns);
  if (!contradicted.empty()) text += "\nContradictions\n" + contradicted;
  if (!explanation.decisions.empty()) text += "\nDecisions\n";
  for (const Decision& decision : wording::merged_decisions(explanation))
    text += "  " + printable(describe(decision)) + "\n";
  return text;
}

std::string to_json(const Explanation& explanation) {
  const auto fact = [](const Fact& each) {
    return fmt::format(R"({{"name":{},"value":{}}})", json_string(each.name), json_string(each.value));
  };
  const auto switch_json = [](const Switch& each) {
    return fmt::format(R"({{"name":{},"value":{},"set":{}}})", json_string(each.name), json_string(each.value),
                       each.set);
  };
  return fmt::format(R"({{"title":{},"seconds":{},"versions":{},"switches":{},"kernels":{},"decisions":{},)"
                     R"("contradictions":{}}})",
                     json_string(explanation.title), explanation.seconds(), json_list(explanation.versions, fact),
                     json_list(explanation.switches, switch_json), json_list(explanation.kernels, kernel_json),
                     json_list(explanation.decisions, decision_json),
                     json_list(explanation.contradictions, json_string));
}

}  // namespace pellucid
